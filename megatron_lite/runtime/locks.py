"""A lock that holds across hosts, and that the operating system takes back from a killed process.

These are POSIX record locks (fcntl), which NFS, Lustre and GPFS share among hosts; GPFS keeps a
`flock` to one host. They belong to the process, so its threads are kept apart here, and closing
any descriptor of a lock file frees the lock: never open one outside this module.
"""

import errno
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_lite.runtime.errors import UserError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_TAKEN = (errno.EAGAIN, errno.EACCES)

_guard = threading.Lock()
_held_here: set[tuple[int, int] | None] = set()  # by device and inode


@contextmanager
def held(path: Path, waiting_for: str, timeout: float = -1) -> Iterator[None]:
    """Raises TimeoutError after `timeout` seconds. By default it waits as long as it takes.

    The holder may delete the file before it leaves the block.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + timeout
    if (descriptor := _take(path)) is None and timeout:
        logger.info("waiting for %s", waiting_for)
    while descriptor is None:
        if timeout >= 0 and time.monotonic() >= deadline:
            raise TimeoutError(f"{path} is locked by {waiting_for}")
        time.sleep(_POLL_SECONDS)
        descriptor = _take(path)
    identity = _identity(descriptor)
    try:
        yield
    finally:
        with _guard:
            _held_here.discard(identity)
            os.close(descriptor)


def is_held(path: Path) -> bool:
    """Whether any process, this one included, holds the lock. True where that cannot be told."""
    with _guard:
        try:
            if _identity(path) in _held_here:
                return True
            with path.open("rb") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False


def _take(path: Path) -> int | None:
    """The descriptor that holds the lock, or None if someone else has it."""
    with _guard:
        while _identity(path) not in _held_here:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                os.lockf(descriptor, os.F_TLOCK, 0)
            except OSError as error:
                os.close(descriptor)
                if error.errno in _TAKEN:
                    return None
                raise UserError(
                    f"Cannot lock {path} ({error.strerror}). Choose a folder on a disk that has "
                    "file locks (on Lustre, the mount option flock)."
                ) from None
            if (identity := _identity(descriptor)) and identity == _identity(path):
                _held_here.add(identity)
                return descriptor
            os.close(descriptor)  # The last holder deleted this file after we had opened it.
        return None


def _identity(file: Path | int) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return None
    return status.st_dev, status.st_ino


def _forget_in_child() -> None:
    """A forked process inherits none of its parent's locks."""
    global _guard
    _guard = threading.Lock()
    _held_here.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
