"""A log file that only ever grows by complete records, and loses none to a disk that fills up."""

import os
from contextlib import suppress
from pathlib import Path

_MOST_UNSYNCED_BYTES = 2**20


class AppendFile:
    """A call that fails raises its error, and the next call writes what is missing."""

    def __init__(self, path: Path, keep_bytes: int = 0) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self._file = path.open("r+b", buffering=0)
        self._file.truncate(keep_bytes)
        # A network file system may report a full disk only at the sync, so records wait for that.
        self._unsynced = bytearray()
        self._synced_size = self._complete_size = keep_bytes
        self._written = 0  # bytes of _unsynced

    def append(self, record: bytes) -> None:
        self._unsynced += record
        self._write(sync=len(self._unsynced) > _MOST_UNSYNCED_BYTES)

    def sync(self) -> None:
        self._write(sync=True)

    def close(self) -> None:
        with self._file:
            self.sync()

    def _write(self, *, sync: bool) -> None:
        try:
            self._file.seek(self._synced_size + self._written)
            while self._written < len(self._unsynced):
                piece = self._unsynced[self._written : self._written + _MOST_UNSYNCED_BYTES]
                self._written += self._file.write(piece)
            self._complete_size = self._synced_size + self._written
            if sync:
                os.fsync(self._file.fileno())
                self._synced_size, self._written = self._complete_size, 0
                self._unsynced.clear()
        except OSError:
            self._written = 0
            with suppress(OSError):  # Readers should not meet half a record meanwhile.
                self._file.truncate(self._complete_size)
            raise
