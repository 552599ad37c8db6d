"""Scattered reads from thousands of indexed files, none of which may change during the run."""

import functools
import hashlib
import io
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_lite.data.batch import Integers
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.data.indexed.index import Index, beside
from megatron_lite.runtime.errors import UserError

# Under `ulimit -n 1024` this leaves most descriptors to sockets and checkpoints.
MOST_OPEN_FILES = 256
_PROBE_TOKENS = 1024


class BeyondVocabulary(UserError):
    """A file holds an id that the tokenizer does not have."""


@dataclass(frozen=True)
class FileFacts:
    """All that a process needs to read an indexed file, and to tell that it is the right one."""

    dtype: np.dtype
    tokens: int
    sequences: int
    content: str  # from `probe`
    modified_ns: tuple[int, int]  # of the .bin and the .idx
    eod_id: int | None  # the id that is known to end every document
    last_id: int | None


def probe(read: Callable[[int, int], np.ndarray], tokens: int, sequences: int) -> str:
    """Hashing terabytes is out of the question, so look at the start, the middle and the end."""
    digest = hashlib.sha256()
    opening = ""
    for start in (0, tokens // 2, max(0, tokens - _PROBE_TOKENS)):
        digest.update(read(start, min(tokens, start + _PROBE_TOKENS)).astype("<i8").tobytes())
        opening = opening or digest.hexdigest()[:10]
    digest.update(f"{tokens} {sequences}".encode())
    return f"{opening}-{digest.hexdigest()[:12]}"


class TokenFiles:
    """Safe to share among threads. It reads tokens and does not map them: a page fault would fetch
    far more than one sample from disk, and all of it would count as the process's memory.

    Given the `facts` that another process collected, it opens a file only to read from it.
    """

    def __init__(self, vocab_size: int | None = None) -> None:
        self.facts: dict[Path, FileFacts] = {}
        self._vocab_size = vocab_size
        self._created_ns = time.time_ns()
        self._verified: dict[Path, tuple[int, int, int]] = {}  # mtime, ctime, size
        self._open = functools.lru_cache(MOST_OPEN_FILES)(_open)  # What it drops is closed.
        self._lock = threading.Lock()

    def add(self, file: IndexedFile) -> FileFacts:
        """Collect a file's facts, after which it can be read."""
        prefix, size = file.prefix, file.token_count
        with io.FileIO(beside(prefix, ".bin")) as data:

            def read(start: int, stop: int) -> Integers:
                return self._check_ids(_read(data, file.dtype, start, stop), prefix, start)

            status = os.fstat(data.fileno())
            self.facts[prefix] = FileFacts(
                dtype=file.dtype,
                tokens=size,
                sequences=file.sequence_count,
                content=probe(read, size, file.sequence_count),
                modified_ns=(status.st_mtime_ns, file.index.path.stat().st_mtime_ns),
                eod_id=file.sidecar.eod_id if file.sidecar else None,
                last_id=int(read(size - 1, size)[0]) if size else None,
            )
            self._verified[beside(prefix, ".bin")] = _stamp(status)
        return self.facts[prefix]

    def facts_of(self, prefix: Path) -> FileFacts:
        if prefix not in self.facts:  # A file that only an earlier mix has.
            with IndexedFile(prefix) as file:
                self.add(file)
        return self.facts[prefix]

    def read(self, prefix: Path, start: int, stop: int) -> Integers:
        facts, path = self.facts_of(prefix), beside(prefix, ".bin")
        with self._lock:
            file = self._open(prefix, ".bin")
            read = functools.partial(_read, file, facts.dtype)
            ids = read(start, stop)
            status = os.fstat(file.fileno())  # After the read, so that it vouches for these ids.

            def is_same() -> bool:
                fits = status.st_size == facts.tokens * facts.dtype.itemsize
                return fits and probe(read, facts.tokens, facts.sequences) == facts.content

            self._verify(path, status, facts.modified_ns[0], is_same)
        return self._check_ids(ids, prefix, start)

    def documents_from(self, prefix: Path, start: int, stop: int) -> tuple[int, list[int]]:
        facts, path = self.facts_of(prefix), beside(prefix, ".idx")
        with self._lock:
            try:
                status = path.stat()  # Before the read: a mapped file that shrank would crash it.
            except FileNotFoundError:
                raise _missing(path) from None
            index = self._open(prefix, ".idx")
            sizes = (index.token_count, index.sequence_count)
            self._verify(
                path, status, facts.modified_ns[1], lambda: sizes == (facts.tokens, facts.sequences)
            )
            return index.documents_from(start, stop)

    def _verify(
        self, path: Path, status: os.stat_result, modified_ns: int, is_same: Callable[[], bool]
    ) -> None:
        """A write may miss the probes, so the modification time counts too."""
        stamp, before = _stamp(status), self._verified.get(path)
        if stamp == before:
            return
        if before:
            is_written = (status.st_mtime_ns, status.st_size) != (before[0], before[2])
        else:  # A host's own copy has a time of its own, but one from before the run.
            is_written = modified_ns != status.st_mtime_ns > self._created_ns
        if is_written or not is_same():
            if before or is_written:
                raise UserError(
                    f"{path} was modified while the run was reading it. Restore it, and run the "
                    "same command again to resume from the last checkpoint."
                )
            raise UserError(
                f"{path} on the host {socket.gethostname()} differs from the file that the first "
                "rank found at the start. Give every host the same data, and run again."
            )
        self._verified[path] = stamp

    def _check_ids(self, ids: Integers, prefix: Path, offset: int) -> Integers:
        if not self._vocab_size:
            return ids
        beyond = ids.view(np.uint64) >= self._vocab_size  # A negative id reads as a huge one.
        if beyond.any():
            place = int(beyond.argmax())
            raise BeyondVocabulary(
                f"{prefix}.bin has the token id {ids[place]} at offset {offset + place}, beyond "
                f"the vocabulary of {self._vocab_size}. Use the tokenizer that the file was made "
                "with, or preprocess it again."
            )
        return ids


class _DataFile(io.FileIO):
    def __del__(self) -> None:
        self.close()  # as an Index does, and without a ResourceWarning


def _open(prefix: Path, suffix: str) -> Any:
    try:
        return Index(prefix) if suffix == ".idx" else _DataFile(beside(prefix, suffix))
    except (FileNotFoundError, NotADirectoryError):
        raise _missing(beside(prefix, suffix)) from None


def _read(file: io.FileIO, dtype: np.dtype, start: int, stop: int) -> Integers:
    """Zeros stand for what lies beyond the file's end, which its size then gives away."""
    stored = np.zeros(stop - start, dtype)
    file.seek(start * stored.itemsize)
    space = stored.data.cast("B")
    while space and (filled := file.readinto(space)):
        space = space[filled:]
    return stored.astype(np.int64)


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


def _missing(path: Path) -> UserError:
    return UserError(
        f"{path} is missing on the host {socket.gethostname()}, but was there for the first rank "
        "at the start. Restore it, or put it where every host sees it, and run again."
    )
