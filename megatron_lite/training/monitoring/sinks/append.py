"""A log file that only ever grows by whole records."""

import os
from pathlib import Path


class AppendFile:
    def __init__(self, path: Path, keep_bytes: int = 0) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab", buffering=0)
        self._file.truncate(keep_bytes)
        self._size = keep_bytes

    def append(self, record: bytes) -> None:
        try:
            written = 0
            while written < len(record):
                written += self._file.write(record[written:])
        except OSError:
            # Half a record, left by a full disk, would spoil the next one once there is room.
            self._file.truncate(self._size)
            raise
        self._size += len(record)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
