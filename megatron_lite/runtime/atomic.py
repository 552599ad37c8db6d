"""Atomic writes of files, and scratch folders that a kill does not leave behind."""

import itertools
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from megatron_lite.runtime.errors import UserError, naming
from megatron_lite.runtime.locks import held, is_held

logger = logging.getLogger(__name__)

PARTIAL_SUFFIX = ".partial"
_STAGING_SUFFIX = ".staging"


def sync(path: Path) -> None:
    """Force a file's content, or a folder's list of names, to disk."""
    if os.name == "nt":  # Windows cannot sync through a read-only handle.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def hidden_name(path: Path) -> Path:
    """Beside `path`. The random part keeps out any process of a killed job that still writes."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


def unused_name(path: Path, suffix: str) -> Path:
    paths = (path.with_name(f"{path.name}{suffix}{number or ''}") for number in itertools.count())
    return next(each for each in paths if not os.path.lexists(each))


def set_aside(path: Path, suffix: str = ".previous") -> None:
    logger.warning("Kept %s aside as %s.", path, path.rename(unused_name(path, suffix)).name)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """A binary file that replaces `path` when the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = hidden_name(path)
    try:
        with naming(path), scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
        sync(path.parent)
    finally:
        with suppress(OSError):  # A read-only disk would hide the first error behind this one.
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode(errors="surrogateescape"))  # A path keeps its own bytes.


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


@contextmanager
def scratch_directory(beside: Path) -> Iterator[Path]:
    """A hidden folder that lives as long as the block. Other jobs remove it only after a kill."""
    remove_abandoned(beside.parent)
    scratch = hidden_name(beside).with_suffix(_STAGING_SUFFIX)
    lock = _lock_of(scratch)
    with ExitStack() as stack:
        try:
            stack.enter_context(held(lock, "a scratch folder"))
        except UserError:  # The disk has no locks. Without the file, the folder is never removed.
            lock.unlink(missing_ok=True)
        stack.callback(lock.unlink, missing_ok=True)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        yield scratch


def remove_abandoned(folder: Path) -> None:
    """Delete the scratch folders in `folder` whose process is dead."""
    for scratch in list(folder.glob(f".*{_STAGING_SUFFIX}")):
        lock = _lock_of(scratch)
        if lock.exists() and not is_held(lock):
            with suppress(OSError):  # It is another user's, or another job was quicker.
                shutil.rmtree(scratch)
                lock.unlink()


def _lock_of(scratch: Path) -> Path:
    return scratch.with_name(f"{scratch.name}.lock")
