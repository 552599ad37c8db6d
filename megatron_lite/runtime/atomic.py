"""Files and folders that appear whole or not at all."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from megatron_lite.runtime.errors import UserError, naming

PARTIAL_SUFFIX = ".partial"


def sync(path: Path) -> None:
    """Force a file's content, or a folder's list of names, to disk."""
    if os.name == "nt":  # Windows cannot sync through a read-only handle.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """A binary file that replaces `path` when the block ends without an error."""
    scratch = _scratch_beside(path)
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


def refuse_existing(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists. Choose another output, or pass --overwrite.")


@contextmanager
def atomic_directory(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """A scratch folder that becomes `path` when the block ends without an error."""
    if not overwrite:
        refuse_existing(path)
    path = path.resolve()
    scratch = _scratch_beside(path)
    scratch.mkdir()
    try:
        yield scratch
        for entry in [*scratch.rglob("*"), scratch]:
            sync(entry)
        replaced = _scratch_beside(path)
        if overwrite and path.exists():
            path.rename(replaced)
        scratch.rename(path)
        sync(path.parent)
        if replaced.is_dir():
            shutil.rmtree(replaced)
        else:
            replaced.unlink(missing_ok=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
