"""The .idx half of Megatron's indexed files: where each sequence and each document starts."""

import bisect
import mmap
import shlex
import struct
from pathlib import Path

import numpy as np

from megatron_lite.runtime.errors import UserError

MAGIC, OLD_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0"
DTYPES: dict[int, np.dtype] = {
    code: np.dtype(name)
    for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}
HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_BLOCK = 4096  # entries that are checked together


def beside(prefix: Path, suffix: str) -> Path:
    """Unlike Path.with_suffix, keeps the dots in a name such as dolma-v1.7."""
    return prefix.with_name(prefix.name + suffix)


def map_file(path: Path) -> mmap.mmap | bytes:
    try:
        with path.open("rb") as file:
            is_empty = file.seek(0, 2) == 0
            return b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(
            f"{path} does not exist. Indexed data is a .bin and an .idx file with one prefix, "
            "as `megatron-lite preprocess` writes them."
        ) from None


def repair_command(prefix: Path) -> str:
    words = ["--input", str(prefix), "--output-prefix", f"{prefix}_repaired"]
    return shlex.join(["megatron-lite", "repair", *words])


class Index:
    """An .idx file, memory-mapped.

    The indexes of a large corpus take many gigabytes, of which training needs a few entries. So
    each block of entries is checked when it is first used, and `check` does all of them.

    Older merge tools leave the document table short. Each sequence after its end is a document.
    """

    def __init__(self, prefix: Path) -> None:
        self.path = path = beside(prefix, ".idx")
        raw = map_file(path)
        if raw[: len(OLD_MAGIC)] == OLD_MAGIC:
            raise UserError(
                f"{path} has Megatron's older format (--dataset-impl lazy or cached). "
                f"For a copy in today's format, run: {repair_command(prefix)}"
            )
        if len(raw) < HEADER.size or raw[: len(MAGIC)] != MAGIC:
            raise UserError(f"{path} is not a Megatron index, or is cut short. Copy it again.")
        _, version, code, sequences, entries = HEADER.unpack_from(raw)
        if version != 1:
            raise UserError(f"{path} has index version {version}; only version 1 is known.")
        if code not in DTYPES:
            raise UserError(f"{path} has dtype code {code}, so it does not hold token ids.")
        expected = HEADER.size + 12 * sequences + 8 * entries
        if sequences and len(raw) == expected + sequences:
            raise UserError(f"{path} is a multimodal index. Only text data can be used.")
        if len(raw) != expected:
            raise UserError(
                f"{path} is {'truncated' if len(raw) < expected else 'damaged'}: it has "
                f"{len(raw):,} bytes and its header calls for {expected:,}. Copy it again."
            )
        self.dtype = DTYPES[code]
        self.sequence_count: int = sequences
        self.lengths = np.frombuffer(raw, "<i4", sequences, HEADER.size)
        self._offsets = np.frombuffer(raw, "<i8", sequences, HEADER.size + 4 * sequences)  # bytes
        table = np.frombuffer(raw, "<i8", entries, HEADER.size + 12 * sequences)
        self._table = table if entries else np.zeros(1, "<i8")  # each document's first sequence
        self._checked: set[int] = set()

        listed = len(self._table) - 1
        self._check_blocks(0, max(0, sequences - 1), listed)
        self.document_count: int = listed + sequences - int(self._table[-1])
        self.token_count = 0
        if sequences:
            self.token_count = self.sequence_start(sequences - 1) + int(self.lengths[-1])

    def sequence_start(self, sequence: int) -> int:
        """In tokens. One past the last sequence is the end of the file."""
        if sequence == self.sequence_count:
            return self.token_count
        self._check_blocks(sequence)
        return int(self._offsets[sequence]) // self.dtype.itemsize

    def document_start(self, document: int) -> int:
        entry = min(document, len(self._table) - 1)
        self._check_blocks(entry)
        return self.sequence_start(int(self._table[entry]) + document - entry)

    def documents_from(self, start: int, stop: int) -> tuple[int, list[int]]:
        """How many documents start before `start`, and where those in range(start, stop) do."""
        # Not np.searchsorted, which would copy the arrays: the header leaves them unaligned.
        documents = range(self.document_count)
        first = bisect.bisect_left(documents, start, key=self._unchecked_start)
        # A damaged entry can mislead the search, but only to itself, where it is then noticed.
        starts = []
        for document in documents[max(0, first - 1) :]:
            if (offset := self.document_start(document)) >= stop:
                break
            if offset >= start:
                starts.append(offset)
        return first, starts

    def boundaries(self) -> np.ndarray:
        """The whole table, checked: document i is sequences boundaries[i]:boundaries[i + 1]."""
        self.check()
        unlisted = np.arange(self._table[-1] + 1, self.sequence_count + 1)
        return np.concatenate([self._table, unlisted]) if len(unlisted) else self._table

    def check(self) -> None:
        self._check_blocks(*range(0, max(self.sequence_count, len(self._table)), _BLOCK))

    def leaves_out_eod(self, data_bytes: int) -> bool:
        """Whether a .bin of this size has one uncounted token for each non-empty document."""
        filled = int(np.count_nonzero(np.diff(self.boundaries())))
        return filled > 0 and data_bytes == (self.token_count + filled) * self.dtype.itemsize

    def _unchecked_start(self, document: int) -> int:
        entry = min(document, len(self._table) - 1)
        sequence = int(self._table[entry]) + document - entry
        if not 0 <= sequence < self.sequence_count:
            return self.token_count
        return int(self._offsets[sequence]) // self.dtype.itemsize

    def _check_blocks(self, *entries: int) -> None:
        for block in (entry // _BLOCK for entry in entries):
            if block not in self._checked:
                # With a neighbour on each side, which an entry at the edge must agree with.
                self._check_entries(slice(max(0, block * _BLOCK - 1), (block + 1) * _BLOCK + 1))
                self._checked.add(block)

    def _check_entries(self, span: slice) -> None:
        lengths, offsets, table = self.lengths[span], self._offsets[span], self._table[span]
        wrong_sequences = (lengths < 0) | (offsets < 0)
        ends = offsets + lengths.astype(np.int64) * self.dtype.itemsize
        wrong_sequences[1:] |= offsets[1:] != ends[:-1]
        wrong_documents = (table < 0) | (table > self.sequence_count)
        wrong_documents[1:] |= table[1:] < table[:-1]
        if span.start == 0:
            wrong_sequences[:1] |= offsets[:1] != 0
            wrong_documents[:1] |= table[:1] != 0
        for wrong, fault in (
            (wrong_sequences, "the offset or length of sequence {:,} does not fit its neighbours"),
            (wrong_documents, "the boundary of document {:,} is out of order or out of range"),
        ):
            if wrong.any():
                raise UserError(
                    f"{self.path} is damaged: {fault.format(span.start + int(wrong.argmax()))}. "
                    "Copy or preprocess it again."
                )
