"""--shuffle and --deduplicate, as an external sort of the documents by a key.

A random key shuffles. A hash of the tokens shuffles too, and also brings repeats together, where
they are compared in full. The result does not depend on how the documents were cut into batches.
"""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from megatron_lite.preprocess.documents import Documents

SORTED_BYTES = 16 << 20  # in memory at a time
MOST_BUCKETS = 64  # Each is an open file. A bucket that is still too large is split again.
_ALL_KEYS = range(1 << 64)


@dataclass(frozen=True)
class Ordering:
    shuffle_seed: int | None = None  # None keeps the order of the input.
    deduplicate: bool = False

    def apply(
        self, batches: Iterable[Documents], count: int, size: int, dtype: np.dtype, scratch: Path
    ) -> Iterable[Documents]:
        """`batches` hold up to `count` documents in `size` bytes. The first of repeats is kept."""
        if self == Ordering():
            return batches
        keyed = self._keyed(batches)
        shuffled = _Sort("key", self.deduplicate, dtype, scratch).run(keyed, _ALL_KEYS, size)
        if self.shuffle_seed is not None:
            return shuffled
        return _Sort("number", False, dtype, scratch).run(shuffled, range(count), size)

    def _keyed(self, batches: Iterable[Documents]) -> Iterator[Documents]:
        # NumPy keeps the raw stream of a bit generator the same in all its versions.
        random, done = np.random.PCG64(self.shuffle_seed or 0), 0
        salt = random.random_raw(2).astype("<u8").tobytes()
        for batch in batches:
            numbers = np.arange(len(batch))
            batch.entries["number"] = done + numbers
            done += len(batch)
            if self.deduplicate:
                hashes = (
                    hashlib.blake2b(tokens, digest_size=8, salt=salt).digest()
                    for tokens in batch.each_tokens(numbers)
                )
                batch.entries["key"] = np.frombuffer(b"".join(hashes), "<u8")
            else:
                batch.entries["key"] = random.random_raw(len(batch))
            yield batch


@dataclass
class _Bucket:
    file: IO[bytes]
    lowest: int = _ALL_KEYS.stop
    highest: int = -1

    def add(self, documents: Documents, keys: np.ndarray) -> None:
        documents.write(self.file)
        self.lowest, self.highest = min(self.lowest, int(keys[0])), max(self.highest, int(keys[-1]))


@dataclass(frozen=True)
class _Sort:
    """A stable distribution sort, which reads and writes its files only in sequence."""

    field: str  # of the entries
    drops_repeats: bool
    dtype: np.dtype  # of the tokens
    scratch: Path

    def run(self, batches: Iterable[Documents], keys: range, size: int) -> Iterator[Documents]:
        if size <= SORTED_BYTES or keys.stop - keys.start <= 1:
            # More than one chunk means a single key: one huge document, or the repeats of one.
            held: list[Documents] = []
            for chunk in _chunks(batches):
                held = [self._in_memory(Documents.joined([*held, chunk]) if held else chunk)]
            yield from held
            return
        with ExitStack() as files:
            count = min(MOST_BUCKETS, 2 * size // SORTED_BYTES + 1)
            # These files have no name, so a killed job leaves none behind.
            buckets = [
                _Bucket(files.enter_context(tempfile.TemporaryFile(dir=self.scratch)))
                for _ in range(count)
            ]
            self._distribute(batches, keys, buckets)
            for bucket in buckets:
                with bucket.file as file:
                    own_keys = range(bucket.lowest, bucket.highest + 1)
                    yield from self.run(Documents.read(file, self.dtype), own_keys, file.tell())

    def _distribute(
        self, batches: Iterable[Documents], keys: range, buckets: list[_Bucket]
    ) -> None:
        """Each bucket gets an equal range of the keys. The lowest and the highest never share."""
        width, count = keys.stop - keys.start, len(buckets)
        firsts = np.array([keys.start + width * n // count for n in range(1, count)], np.uint64)
        for chunk in map(self._in_memory, _chunks(batches)):
            runs = chunk.split(np.searchsorted(chunk.entries[self.field], firsts).tolist())
            for bucket, run in zip(buckets, runs, strict=True):
                if len(run):
                    bucket.add(run, run.entries[self.field])

    def _in_memory(self, documents: Documents) -> Documents:
        order = np.argsort(documents.entries[self.field], kind="stable")
        if self.drops_repeats:
            keys = documents.entries[self.field][order]
            is_tied = keys[1:] == keys[:-1]
            suspects = np.flatnonzero(np.append(is_tied, False) | np.append(False, is_tied))
            first_places: dict[bytes, int] = {}
            tied = zip(suspects.tolist(), documents.each_tokens(order[suspects]), strict=True)
            repeats = [at for at, each in tied if first_places.setdefault(bytes(each), at) != at]
            order = np.delete(order, repeats)
        return documents.take(order)


def _chunks(batches: Iterable[Documents]) -> Iterator[Documents]:
    """The batches, joined up to the size that is sorted at a time."""
    held: list[Documents] = []
    size = 0
    for batch in batches:
        held.append(batch)
        size += sum(array.nbytes for array in batch.arrays)
        if size >= SORTED_BYTES:
            held, size = [Documents.joined(held)], 0
            yield held.pop()
    if held:
        held = [Documents.joined(held)]
        yield held.pop()
