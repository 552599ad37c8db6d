"""A lock that the operating system takes back from a killed process."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_lite.runtime.errors import UserError

logger = logging.getLogger(__name__)


@contextmanager
def held(path: Path, waiting_for: str, timeout: float = -1) -> Iterator[None]:
    """Raises TimeoutError after `timeout` seconds. By default it waits as long as it takes."""
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path, fallback_to_soft=False)  # A soft lock outlives its process.
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        logger.info(f"waiting for {waiting_for}")
        lock.acquire(timeout, poll_interval=0.25)
    except (NotImplementedError, OSError) as error:
        if isinstance(error, PermissionError):
            raise
        raise UserError(
            f"Cannot lock {path} ({error}). Choose a folder on a disk that has file locks "
            "(on Lustre, the mount option flock)."
        ) from None
    try:
        yield
    finally:
        lock.release()
