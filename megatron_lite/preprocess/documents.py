"""A batch of tokenized documents with their origins, in memory and in scratch files."""

import io
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Self

import numpy as np

ENTRY = np.dtype(
    [
        ("length", "<i4"),  # in tokens
        ("id_length", "<i4"),  # in bytes
        ("source", "<u8"),
        ("row", "<u8"),
        ("number", "<u8"),  # These two are set and sorted by in ordering.py.
        ("key", "<u8"),
    ]
)
_SIZES = struct.Struct("<3Q")  # the bytes of a stored batch's three arrays


@dataclass(frozen=True)
class Documents:
    entries: np.ndarray  # of ENTRY
    tokens: np.ndarray  # the documents back to back
    ids: np.ndarray  # likewise, as bytes

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.entries, self.tokens, self.ids

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(batch.arrays for batch in batches), strict=True)))

    def each_tokens(self, chosen: np.ndarray) -> Iterator[memoryview]:
        return _pieces(self.tokens, self.entries["length"], chosen)

    def take(self, chosen: np.ndarray) -> "Documents":
        """The documents with these numbers, in that order."""
        tokens = _gathered(self.tokens, self.entries["length"], chosen)
        ids = _gathered(self.ids, self.entries["id_length"], chosen)
        return Documents(self.entries[chosen], tokens, ids)

    def split(self, stops: list[int]) -> Iterator["Documents"]:
        """Views of the runs of documents that end before each of these numbers, and of the rest."""
        token_stops, id_stops = (
            np.concatenate([[0], np.cumsum(self.entries[name])])[stops]
            for name in ("length", "id_length")
        )
        ends: tuple[np.ndarray, ...] = np.asarray(stops), token_stops, id_stops
        cuts = zip(self.arrays, ends, strict=True)
        return map(Documents, *(np.split(array, places) for array, places in cuts))

    def first(self, count: int) -> "Documents":
        """The fewest whole documents that have this many tokens."""
        stop = int(np.searchsorted(np.cumsum(self.entries["length"]), count)) + 1
        return next(self.split([min(stop, len(self))]))

    def framed(self, bos_id: int | None, eod_id: int | None) -> "Documents":
        """With BOS and EOD around each document, and without those that gave no token."""
        lengths = self.entries["length"]
        entries, tokens, ids = (self if lengths.all() else self.take(lengths.nonzero()[0])).arrays
        if marks := [mark for mark in (bos_id, eod_id) if mark is not None]:
            ends = np.cumsum(entries["length"])
            sides = [(bos_id, ends - entries["length"]), (eod_id, ends)]
            places = np.stack([side for mark, side in sides if mark is not None], axis=1)
            tokens = np.insert(tokens, places.ravel(), np.tile(marks, len(entries)))
            entries = entries.copy()
            entries["length"] += len(marks)
        return Documents(entries, tokens, ids)

    def write(self, file: IO[bytes]) -> None:
        file.write(_SIZES.pack(*(array.nbytes for array in self.arrays)))
        for array in self.arrays:
            file.write(array.data)

    @classmethod
    def read(cls, file: IO[bytes], dtype: np.dtype) -> Iterator[Self]:
        """The batches that `write` stored in a file. Their entries may be changed."""
        file.seek(0)
        while header := file.read(_SIZES.size):
            entries, tokens, ids = map(file.read, _SIZES.unpack(header))
            yield cls(
                np.frombuffer(entries, ENTRY).copy(),
                np.frombuffer(tokens, dtype),
                np.frombuffer(ids, np.uint8),
            )


def _pieces(content: np.ndarray, lengths: np.ndarray, chosen: np.ndarray) -> Iterator[memoryview]:
    view, ends = content.data, np.cumsum(lengths)[chosen]
    spans = zip((ends - lengths[chosen]).tolist(), ends.tolist(), strict=True)
    return (view[start:end] for start, end in spans)


def _gathered(content: np.ndarray, lengths: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """By slices, since an array of indices would be several times the size of the content."""
    gathered = io.BytesIO()
    gathered.writelines(_pieces(content, lengths, chosen) if len(content) else ())
    return np.frombuffer(gathered.getvalue(), content.dtype)
