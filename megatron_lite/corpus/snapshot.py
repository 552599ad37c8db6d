"""Noticing that input files have changed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_lite.corpus.sources import find_sources, local_files
from megatron_lite.runtime.errors import UserError, listed


def stamp(file: Path) -> list[Any]:
    """Changes when the file does, and is the same on every host."""
    status = file.stat()
    return [str(file.resolve()), status.st_size, status.st_mtime_ns]


def strict_stamp(file: Path) -> list[Any]:
    """No program can set ctime, so it shows even an edit that put the modification time back."""
    return [stamp(file), file.stat().st_ctime_ns]


class Snapshot:
    """The sources that `names` stand for, and their files as they are at this moment."""

    def __init__(self, names: Sequence[str], split: str = "train") -> None:
        self._names, self._split = names, split
        self.sources = find_sources(names, split)
        self._stamps = {file: strict_stamp(file) for file in local_files(self.sources)}

    @property
    def files(self) -> list[Path]:
        return list(self._stamps)

    def check(self) -> None:
        """Refuse to go on if a file was changed, added or removed since."""
        changed = [
            file
            for file, then in self._stamps.items()
            if not file.exists() or strict_stamp(file) != then
        ]
        if not changed:
            files = local_files(find_sources(self._names, self._split, quiet=True))
            changed = [file for file in files if file not in self._stamps]
        if changed:
            raise UserError(
                f"The input changed while it was read: {listed(changed, 3)}. Wait until nothing "
                "writes to it, then run the same command again."
            )
