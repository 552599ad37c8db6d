"""Megatron's indexed files: PREFIX.bin holds token ids back to back, PREFIX.idx says where."""

import mmap
import shlex
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from megatron_lite.data import indexed_sidecar
from megatron_lite.data.indexed_sidecar import Sidecar
from megatron_lite.runtime.atomic import atomic_file
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer

__all__ = ["IndexedFile", "IndexedWriter", "Sidecar", "token_dtype"]

MAGIC, OLD_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0"
DTYPES: dict[int, np.dtype] = {
    code: np.dtype(name)
    for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}
SUFFIXES = (".idx", ".bin", indexed_sidecar.SUFFIX)
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_CHUNK = 1 << 20  # numbers copied at a time, so that memory stays flat


def token_dtype(vocab_size: int) -> np.dtype:
    """Megatron's choice, with its limit of 65,500."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


def beside(prefix: Path, suffix: str) -> Path:
    """Unlike Path.with_suffix, keeps the dots in a name such as dolma-v1.7."""
    return prefix.with_name(prefix.name + suffix)


def as_prefix(name: str | Path) -> Path:
    path = Path(name)
    is_file_name = path.suffix in (".bin", ".idx") and not beside(path, ".idx").exists()
    return path.with_suffix("") if is_file_name else path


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
    """The arrays of an .idx file, memory-mapped."""

    def __init__(self, prefix: Path) -> None:
        path = beside(prefix, ".idx")
        raw = map_file(path)
        if raw[: len(OLD_MAGIC)] == OLD_MAGIC:
            raise UserError(
                f"{path} has Megatron's older format (--dataset-impl lazy or cached). "
                f"For a copy in today's format, run: {repair_command(prefix)}"
            )
        if len(raw) < _HEADER.size or raw[: len(MAGIC)] != MAGIC:
            raise UserError(f"{path} is not a Megatron index, or is cut short. Copy it again.")
        _, version, code, sequences, boundaries = _HEADER.unpack_from(raw)
        if version != 1:
            raise UserError(f"{path} has index version {version}; only version 1 is known.")
        if code not in DTYPES:
            raise UserError(f"{path} has dtype code {code}, so it does not hold token ids.")
        expected = _HEADER.size + 12 * sequences + 8 * boundaries
        if sequences and len(raw) == expected + sequences:
            raise UserError(f"{path} is a multimodal index. Only text data can be used.")
        if len(raw) != expected:
            raise UserError(
                f"{path} is {'truncated' if len(raw) < expected else 'damaged'}: it has "
                f"{len(raw):,} bytes and its header calls for {expected:,}. Copy it again."
            )
        self.dtype = DTYPES[code]
        self.lengths = np.frombuffer(raw, "<i4", sequences, _HEADER.size)
        self.byte_starts = np.frombuffer(raw, "<i8", sequences, _HEADER.size + 4 * sequences)
        self.boundaries = np.frombuffer(raw, "<i8", boundaries, _HEADER.size + 12 * sequences)
        if not boundaries or (self.boundaries[0], self.boundaries[-1]) != (0, sequences):
            raise UserError(f"{path} is damaged: its documents do not cover its sequences.")
        self.data_bytes = 0
        if sequences:
            last_bytes = int(self.lengths[-1]) * self.dtype.itemsize
            self.data_bytes = int(self.byte_starts[-1]) + last_bytes

    def leaves_out_eod(self, actual_bytes: int) -> bool:
        """Whether a .bin of this size has one uncounted token for each non-empty document."""
        filled = int(np.count_nonzero(np.diff(self.boundaries)))
        return filled > 0 and actual_bytes - self.data_bytes == filled * self.dtype.itemsize


class IndexedFile:
    """An indexed pair, memory-mapped. Opening reads only the ends of the index."""

    def __init__(self, prefix: str | Path) -> None:
        self.prefix = Path(prefix)
        index = Index(self.prefix)
        raw = map_file(beside(self.prefix, ".bin"))
        if len(raw) != index.data_bytes:
            raise UserError(self._explain_size(index, len(raw)))
        self.dtype = index.dtype
        self.lengths = index.lengths
        self.boundaries = index.boundaries  # document i is sequences boundaries[i]:boundaries[i+1]
        self._byte_starts = index.byte_starts
        self._tokens = np.frombuffer(raw, self.dtype)
        self.sequence_count = len(self.lengths)
        self.document_count = len(self.boundaries) - 1
        self.token_count = len(self._tokens)
        self.sidecar = Sidecar.read(beside(self.prefix, indexed_sidecar.SUFFIX), self.token_count)

    def _explain_size(self, index: Index, actual: int) -> str:
        sizes = f"it has {actual:,} bytes and its index calls for {index.data_bytes:,}"
        if actual < index.data_bytes:
            return f"{self.prefix}.bin is truncated: {sizes}. Copy or preprocess it again."
        if index.leaves_out_eod(actual):
            return (
                f"{self.prefix}.idx is misaligned: it leaves out each document's EOD token, as "
                "--append-eod does in the ALCF fork and in Megatron-LM before August 2023. "
                f"For a repaired copy, run: {repair_command(self.prefix)}"
            )
        return f"{self.prefix}.bin does not belong to its index: {sizes}. Preprocess it again."

    def tokens(self, start: int, stop: int) -> np.ndarray:
        """A read-only view. The file stays mapped, and so open, while a view of it lives."""
        if not 0 <= start <= stop <= len(self._tokens):
            raise IndexError(f"{self.prefix} has no tokens {start}:{stop}, or is closed")
        return self._tokens[start:stop]

    def sequence(self, index: int) -> np.ndarray:
        start = int(self._byte_starts[index]) // self.dtype.itemsize
        return self.tokens(start, start + int(self.lengths[index]))

    def sequence_start(self, index: int) -> int:
        if index == self.sequence_count:
            return self.token_count
        return int(self._byte_starts[index]) // self.dtype.itemsize

    def document_start(self, index: int) -> int:
        return self.sequence_start(int(self.boundaries[index]))

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        indexed_sidecar.check_tokenizer({self.prefix: self.sidecar}, tokenizer)

    def close(self) -> None:
        self._tokens = self.lengths = self.boundaries = self._byte_starts = np.empty(0, self.dtype)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class IndexedWriter:
    """Writes a pair in flat memory. The .idx comes last, so a killed job never looks finished."""

    def __init__(self, prefix: str | Path, dtype: Any, sidecar: Sidecar | None = None) -> None:
        self.prefix, self.dtype, self.sidecar = Path(prefix), np.dtype(dtype), sidecar
        self._code = {known: code for code, known in DTYPES.items()}[self.dtype]
        self.sequence_count = self.document_count = self.token_count = 0

    def __enter__(self) -> Self:
        with ExitStack() as files:  # They close in reverse: the .bin is in place before the .idx.
            self._index = files.enter_context(atomic_file(beside(self.prefix, ".idx")))
            self._data = files.enter_context(atomic_file(beside(self.prefix, ".bin")))
            self._lengths = files.enter_context(tempfile.TemporaryFile(dir=self.prefix.parent))
            self._ends = files.enter_context(tempfile.TemporaryFile(dir=self.prefix.parent))
            self._files = files.pop_all()
        return self

    def add_document(self, ids: Sequence[int] | np.ndarray) -> None:
        """One sequence, or as in Megatron none if there are no ids."""
        self.add_tokens(np.asarray(ids))
        self.add_index(np.array([len(ids)] if len(ids) else []), np.array([0, min(len(ids), 1)]))

    def add_file(self, file: IndexedFile) -> None:
        with beside(file.prefix, ".bin").open("rb") as data:  # Mapped pages would count as memory.
            for tokens in read_chunks(data, file.dtype):
                self.add_tokens(tokens)
        self.add_index(file.lengths, file.boundaries)

    def add_tokens(self, tokens: np.ndarray) -> None:
        """Tokens that a call of `add_index` will account for."""
        if tokens.size and not np.can_cast(tokens.dtype, self.dtype):
            limits = np.iinfo(self.dtype)
            if tokens.min() < limits.min or tokens.max() > limits.max:
                raise ValueError(f"ids {tokens.min()} to {tokens.max()} do not fit {self.dtype}")
        self._data.write(np.ascontiguousarray(tokens, self.dtype).data)
        self.token_count += len(tokens)

    def add_index(self, lengths: np.ndarray, boundaries: np.ndarray) -> None:
        for start in range(0, len(lengths), _CHUNK):
            self._lengths.write(lengths[start : start + _CHUNK].astype("<i4").data)
        for start in range(1, len(boundaries), _CHUNK):
            ends = boundaries[start : start + _CHUNK].astype("<i8") + self.sequence_count
            self._ends.write(ends.data)
        self.sequence_count += len(lengths)
        self.document_count += len(boundaries) - 1

    def __exit__(self, *error: Any) -> None:
        if error[0] is not None:
            self._files.__exit__(*error)
            return
        with self._files:
            self._write_index()
            sidecar_path = beside(self.prefix, indexed_sidecar.SUFFIX)
            beside(self.prefix, ".idx").unlink(missing_ok=True)  # It must not meet the new .bin.
            sidecar_path.unlink(missing_ok=True)
            if self.sidecar:
                self.sidecar.write(sidecar_path, self.token_count)

    def _write_index(self) -> None:
        write = self._index.write
        write(_HEADER.pack(MAGIC, 1, self._code, self.sequence_count, self.document_count + 1))
        for lengths in read_chunks(self._lengths, "<i4"):
            write(lengths.data)
        position = 0
        for lengths in read_chunks(self._lengths, "<i4"):
            ends = position + np.cumsum(lengths, dtype="<i8")
            write(((ends - lengths) * self.dtype.itemsize).data)
            position = int(ends[-1])
        if position != self.token_count:
            raise ValueError(f"lengths add up to {position}, not to {self.token_count} tokens")
        write(bytes(8))
        for boundaries in read_chunks(self._ends, "<i8"):
            write(boundaries.data)


def read_chunks(file: IO[bytes], dtype: Any) -> Iterator[np.ndarray]:
    file.seek(0)
    while chunk := file.read(_CHUNK * np.dtype(dtype).itemsize):
        yield np.frombuffer(chunk, dtype)
