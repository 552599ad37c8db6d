"""Scattered reads from the .bin halves of thousands of indexed files."""

import io
import os
import threading
import weakref
from collections import OrderedDict
from pathlib import Path

import numpy as np

from megatron_lite.data.batch import Integers
from megatron_lite.data.indexed import IndexedFile
from megatron_lite.runtime.errors import UserError

# Under `ulimit -n 1024` this leaves most descriptors to sockets and checkpoints.
MOST_OPEN_FILES = 256


class BeyondVocabulary(UserError):
    """A file holds an id that the tokenizer does not have."""


class TokenFiles:
    """Safe to share among threads. It reads and does not map: a page fault would fetch far more
    than one sample from disk, and all of it would count as the process's memory.
    """

    def __init__(self, vocab_size: int | None = None) -> None:
        self._vocab_size = vocab_size
        self._layouts: dict[Path, tuple[np.dtype, int]] = {}  # dtype, tokens
        self._open_files: OrderedDict[Path, io.FileIO] = OrderedDict()
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._open_files)

    def open_index(self, prefix: Path) -> IndexedFile:
        file = IndexedFile(prefix)
        self._layouts[prefix] = (file.dtype, file.token_count)
        return file

    def read(self, prefix: Path, start: int, stop: int) -> Integers:
        with self._lock:
            if prefix not in self._layouts:
                self.open_index(prefix).close()
            stored = np.empty(stop - start, self._layouts[prefix][0])
            file = self._open(prefix)
            file.seek(start * stored.itemsize)
            space = stored.data.cast("B")
            while space and (filled := file.readinto(space)):
                space = space[filled:]
        if space:
            raise UserError(f"{prefix}.bin was cut short while in use. Restore it, and run again.")
        ids = stored.astype(np.int64)
        self._check_ids(ids, prefix, start)
        return ids

    def _open(self, prefix: Path) -> io.FileIO:
        if prefix in self._open_files:
            self._open_files.move_to_end(prefix)
            return self._open_files[prefix]
        if len(self._open_files) >= MOST_OPEN_FILES:
            self._open_files.popitem(last=False)[1].close()
        file = io.FileIO(f"{prefix}.bin")
        dtype, tokens = self._layouts[prefix]
        if os.fstat(file.fileno()).st_size != tokens * dtype.itemsize:
            file.close()
            raise UserError(f"{prefix}.bin was rewritten while in use. Restore it, and run again.")
        self._open_files[prefix] = file
        return file

    def _check_ids(self, ids: Integers, prefix: Path, offset: int) -> None:
        if not self._vocab_size:
            return
        beyond = ids.view(np.uint64) >= self._vocab_size  # A negative id reads as a huge one.
        if beyond.any():
            place = int(beyond.argmax())
            raise BeyondVocabulary(
                f"{prefix}.bin has the token id {ids[place]} at offset {offset + place}, beyond "
                f"the vocabulary of {self._vocab_size}. Use the tokenizer that the file was made "
                "with, or preprocess it again."
            )


def _close_all(files: dict[Path, io.FileIO]) -> None:
    for file in files.values():
        file.close()
