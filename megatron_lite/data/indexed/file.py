"""Megatron's indexed files: PREFIX.bin holds token ids back to back, PREFIX.idx says where."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from megatron_lite.data.indexed import provenance as indexed_provenance
from megatron_lite.data.indexed import sidecar as indexed_sidecar
from megatron_lite.data.indexed.index import (
    DTYPES,
    HEADER,
    MAGIC,
    Index,
    beside,
    map_file,
    repair_command,
)
from megatron_lite.data.indexed.provenance import Origin, Provenance, ProvenanceWriter
from megatron_lite.data.indexed.sidecar import Sidecar
from megatron_lite.runtime.atomic import hidden_name, sync
from megatron_lite.runtime.errors import UserError, naming
from megatron_lite.tokenizer import Tokenizer

__all__ = ["IndexedFile", "IndexedWriter", "Sidecar", "beside", "token_dtype"]

SUFFIXES = (".idx", ".bin", indexed_sidecar.SUFFIX, indexed_provenance.SUFFIX)
_CHUNK = 1 << 20  # numbers copied at a time, so that memory stays flat


def token_dtype(vocab_size: int) -> np.dtype:
    """Megatron's choice, with its limit of 65,500."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


def as_prefix(name: str | Path) -> Path:
    path = Path(name)
    is_file_name = path.suffix in (".bin", ".idx") and not beside(path, ".idx").exists()
    return path.with_suffix("") if is_file_name else path


class IndexedFile:
    """An indexed pair, memory-mapped. Opening reads only the ends of the index."""

    def __init__(self, prefix: str | Path) -> None:
        self.prefix = Path(prefix)
        self.index = index = Index(self.prefix)
        self.dtype = index.dtype
        self.sequence_count, self.document_count = index.sequence_count, index.document_count
        self.token_count = index.token_count
        raw = map_file(beside(self.prefix, ".bin"))
        if len(raw) != self.token_count * self.dtype.itemsize:
            raise UserError(self._explain_size(len(raw)))
        self._tokens = np.frombuffer(raw, self.dtype)
        self.sidecar = Sidecar.read(beside(self.prefix, indexed_sidecar.SUFFIX), self.token_count)

    def _explain_size(self, actual: int) -> str:
        expected = self.token_count * self.dtype.itemsize
        sizes = f"it has {actual:,} bytes and its index calls for {expected:,}"
        if actual < expected:
            return f"{self.prefix}.bin is truncated: {sizes}. Copy or preprocess it again."
        if self.index.leaves_out_eod(actual):
            return (
                f"{self.prefix}.idx is misaligned: it leaves out each document's EOD token, as "
                "--append-eod does in the ALCF fork and in Megatron-LM before August 2023. "
                f"For a repaired copy, run: {repair_command(self.prefix)}"
            )
        return f"{self.prefix}.bin does not belong to its index: {sizes}. Preprocess it again."

    @property
    def lengths(self) -> np.ndarray:
        """Of all sequences, so this checks the whole index."""
        self.index.check()
        return self.index.lengths

    def tokens(self, start: int, stop: int) -> np.ndarray:
        """A read-only view. The file stays mapped, and so open, while a view of it lives."""
        if not 0 <= start <= stop <= self.token_count:
            raise IndexError(f"{self.prefix} has no tokens {start}:{stop}")
        return self._tokens[start:stop]

    def sequence(self, index: int) -> np.ndarray:
        start = self.index.sequence_start(index)
        return self.tokens(start, start + int(self.index.lengths[index]))

    def document_start(self, index: int) -> int:
        return self.index.document_start(index)

    @cached_property
    def provenance(self) -> Provenance | None:
        """Opened on first use, so training never depends on it."""
        path = beside(self.prefix, indexed_provenance.SUFFIX)
        if not path.exists():
            return None
        return Provenance(path, self.document_count, self._tokens.view(np.uint8))

    def origin(self, document: int) -> Origin | None:
        """Where a document came from, if that was recorded."""
        if not 0 <= document < self.document_count:
            raise IndexError(f"{self.prefix} has no document {document}")
        return self.provenance.origin(document) if self.provenance else None

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        indexed_sidecar.check_tokenizer({self.prefix: self.sidecar}, tokenizer)

    def close(self) -> None:
        with suppress(AttributeError):  # It is closed already.
            del self.index, self._tokens
        vars(self).pop("provenance", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class IndexedWriter:
    """Writes a pair in flat memory. Old files stay until all the new ones are on disk, and the
    .idx comes last, so a killed job never looks finished.
    """

    def __init__(self, prefix: str | Path, dtype: Any, sidecar: Sidecar | None = None) -> None:
        self.prefix, self.dtype, self.sidecar = Path(prefix), np.dtype(dtype), sidecar
        self._code = {known: code for code, known in DTYPES.items()}[self.dtype]
        self.sequence_count = self.document_count = self.token_count = 0
        self._provenance: ProvenanceWriter | None = None

    def __enter__(self) -> Self:
        self.prefix.parent.mkdir(parents=True, exist_ok=True)
        self._new: dict[str, Path] = {}
        with ExitStack() as self._files:
            self._files.enter_context(naming(beside(self.prefix, ".bin")))
            self._index, self._data = self._create(".idx"), self._create(".bin")
            self._lengths, self._ends = self._scratch_file(), self._scratch_file()
            self._files = self._files.pop_all()
        return self

    def _create(self, suffix: str) -> IO[bytes]:
        path = self._new[suffix] = hidden_name(beside(self.prefix, suffix))
        self._files.callback(path.unlink, missing_ok=True)
        return self._files.enter_context(path.open("wb"))

    def _scratch_file(self) -> IO[bytes]:
        return self._files.enter_context(tempfile.TemporaryFile(dir=self.prefix.parent))

    def record_provenance(self) -> ProvenanceWriter:
        """The caller then owes it an origin for every document."""
        self._provenance = ProvenanceWriter(self._scratch_file)
        return self._provenance

    def add_document(self, ids: Sequence[int] | np.ndarray) -> None:
        """One sequence, or as in Megatron none if there are no ids."""
        self.add_tokens(np.asarray(ids))
        self.add_index(np.array([len(ids)] if len(ids) else []), np.array([0, min(len(ids), 1)]))

    def copy_tokens(self, path: Path, dtype: np.dtype) -> None:
        """`add_tokens` for a whole file. It is read, since mapped pages would count as memory."""
        with path.open("rb") as file:
            for tokens in read_chunks(file, dtype):
                self.add_tokens(tokens)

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

    def finish(self) -> None:
        """Put the new files on disk under scratch names. They replace the old ones on exit."""
        if self._index.closed:
            return
        self._write_index()
        files = [self._data, self._index]
        if self.sidecar:
            files.append(self._create(indexed_sidecar.SUFFIX))
            files[-1].write(self.sidecar.as_json(self.token_count).encode())
        if self._provenance:
            self._data.flush()
            files.append(self._create(indexed_provenance.SUFFIX))
            self._provenance.write(files[-1], self.document_count, map_file(self._new[".bin"]))
        for file in files:
            file.flush()
            os.fsync(file.fileno())
            file.close()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            self._files.__exit__(kind, error, traceback)
            return
        with self._files:
            self.finish()
            self._swap_in()

    def _swap_in(self) -> None:
        """The old .idx leaves first and the new one comes last, so neither meets the wrong .bin."""
        places = {suffix: beside(self.prefix, suffix) for suffix in SUFFIXES}
        old = {suffix: hidden_name(path) for suffix, path in places.items() if path.is_file()}
        moves = [(places[suffix], scratch) for suffix, scratch in old.items()]
        moves += [(self._new[name], places[name]) for name in SUFFIXES[::-1] if name in self._new]
        with ExitStack() as undo:
            for source, target in moves:
                source.replace(target)
                undo.callback(target.replace, source)
            sync(self.prefix.parent)
            undo.pop_all()
        for scratch in old.values():
            scratch.unlink()

    def _write_index(self) -> None:
        write = self._index.write
        write(HEADER.pack(MAGIC, 1, self._code, self.sequence_count, self.document_count + 1))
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
