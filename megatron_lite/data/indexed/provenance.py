"""PREFIX.provenance: the file, row and id that each document came from.

A header is followed by six columns: each document's source number, row and id end, the ids, each
source's name end, and the names. A column of numbers has the narrowest type that holds them.
"""

import hashlib
import json
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from megatron_lite.data.indexed.index import map_file
from megatron_lite.runtime.errors import UserError

SUFFIX = ".provenance"
MAGIC, VERSION = b"MLITESRC", 1
_HEADER = struct.Struct("<8sQ16s5Q")  # magic, version, the data's fingerprint, `_Sizes`
_CHUNK = 1 << 16  # documents copied at a time
_JSON = json.JSONEncoder(ensure_ascii=False)  # json.dumps would build one for each id.


class Origin(NamedTuple):
    source: str  # a path or an hf:// address; ARCHIVE/MEMBER for a file in an archive
    row: int  # from 1: the line, or the number of a table's row or of a JSON array's item
    id: str | int | None  # the value under --id-key


def encode_id(value: str | int | None) -> bytes:
    """As JSON, so that 7 and "7" stay apart."""
    text = "" if value is None else _JSON.encode(value)
    return text.encode(errors="surrogatepass")


class _Sizes(NamedTuple):
    documents: int
    sources: int
    last_row: int
    id_bytes: int
    name_bytes: int

    def columns(self) -> list[tuple[np.dtype, int]]:
        """The type and the length of each."""
        largest_and_length = [
            (self.sources, self.documents),
            (self.last_row, self.documents),
            (self.id_bytes, self.documents if self.id_bytes else 0),
            (255, self.id_bytes),
            (self.name_bytes, self.sources),
            (255, self.name_bytes),
        ]
        return [(np.min_scalar_type(most).newbyteorder("<"), n) for most, n in largest_and_length]


def _fingerprint(data: Any) -> bytes:
    """Of a .bin's size, start, middle and end. Other tools replace it and leave the record."""
    places = (0, len(data) // 2, max(0, len(data) - 4096))
    samples = b"".join(bytes(data[place : place + 4096]) for place in places)
    return hashlib.sha256(struct.pack("<Q", len(data)) + samples).digest()[:16]


class Provenance:
    """Memory-mapped. Opening reads the header, and a look-up reads one entry of each column."""

    def __init__(self, path: Path, document_count: int, data: Any) -> None:
        """`data` is the bytes of the .bin that the record must describe."""
        self.path, raw = path, map_file(path)
        if len(raw) < _HEADER.size or raw[: len(MAGIC)] != MAGIC:
            raise self._damaged()
        _, version, fingerprint, *numbers = _HEADER.unpack_from(raw)
        if version > VERSION:
            raise UserError(f"{path} was written by a newer megatron_lite. Upgrade to read it.")
        self._sizes = sizes = _Sizes(*numbers)
        if len(raw) != _HEADER.size + sum(dtype.itemsize * n for dtype, n in sizes.columns()):
            raise self._damaged()
        if (sizes.documents, fingerprint) != (document_count, _fingerprint(data)):
            raise UserError(
                f"{path} describes other documents than those beside it. If another tool rewrote "
                "the data, delete this file."
            )
        columns, offset = [], _HEADER.size
        for dtype, length in sizes.columns():
            columns.append(np.frombuffer(raw, dtype, length, offset))
            offset += columns[-1].nbytes
        self._sources, self._rows, self._id_ends, self._ids, self._name_ends, self._names = columns

    def _damaged(self) -> UserError:
        return UserError(
            f"{self.path} is truncated or damaged. Restore it, or delete it to know the documents "
            "by number only."
        )

    def _piece(self, ends: np.ndarray, content: np.ndarray, number: int) -> bytes:
        start, stop = int(ends[number - 1]) if number else 0, int(ends[number])
        if not start <= stop <= len(content):
            raise self._damaged()
        return content[start:stop].tobytes()

    def _name(self, source: int) -> bytes:
        return self._piece(self._name_ends, self._names, source)

    def origin(self, document: int) -> Origin | None:
        """None for a document that was merged in from a file without a record."""
        if not (row := int(self._rows[document])):
            return None
        try:
            text = self._piece(self._id_ends, self._ids, document) if len(self._ids) else b""
            value = json.loads(text.decode(errors="surrogatepass")) if text else None
            name = self._name(int(self._sources[document]))
            return Origin(name.decode(errors="surrogateescape"), row, value)
        except (ValueError, IndexError, RecursionError):
            raise self._damaged() from None

    def copy_to(self, writer: "ProvenanceWriter") -> None:
        first = writer.add_sources(map(self._name, range(self._sizes.sources)))
        done = 0
        for span in _spans(self._sizes.documents):
            sources, rows = self._sources[span].astype(np.int64), self._rows[span]
            ends = self._id_ends[span].astype(np.int64) if len(self._ids) else 0 * sources
            id_lengths = np.diff(ends, prepend=done)
            is_in_range = sources.max() < self._sizes.sources and ends[-1] <= len(self._ids)
            if not is_in_range or id_lengths.min() < 0:
                raise self._damaged()
            writer.add(first + sources, rows, id_lengths, self._ids[done : ends[-1]])
            done = int(ends[-1])


def _spans(count: int) -> Iterator[slice]:
    return (slice(start, min(start + _CHUNK, count)) for start in range(0, count, _CHUNK))


class ProvenanceWriter:
    """Keeps the columns in scratch files, with numbers as int64, until their widths are known."""

    def __init__(self, scratch_file: Callable[[], IO[bytes]]) -> None:
        self._files = files = [scratch_file() for _ in range(6)]
        self._sources, self._rows, self._id_ends, self._ids, self._name_ends, self._names = files
        self._documents = self._source_count = self._last_row = 0

    def add_sources(self, names: Iterable[bytes]) -> int:
        """Returns the number of the first. The others follow it."""
        first = self._source_count
        for name in names:
            self._names.write(name)
            self._name_ends.write(struct.pack("<q", self._names.tell()))
            self._source_count += 1
        return first

    def add(
        self, sources: np.ndarray, rows: np.ndarray, id_lengths: np.ndarray, ids: np.ndarray
    ) -> None:
        """The next documents. `ids` holds the bytes from `encode_id`, back to back."""
        id_ends = self._ids.tell() + np.cumsum(id_lengths, dtype=np.int64)
        for file, numbers in zip(self._files, (sources, rows, id_ends), strict=False):
            file.write(numbers.astype("<i8").data)
        self._ids.write(ids.data)
        self._documents += len(rows)
        self._last_row = max(self._last_row, int(rows.max(initial=0)))

    def add_unknown(self, count: int) -> None:
        for span in _spans(count):
            zeros = np.zeros(span.stop - span.start, np.int64)
            self.add(zeros, zeros, zeros, np.zeros(0, np.uint8))

    def write(self, output: IO[bytes], document_count: int, data: Any) -> None:
        if self._documents != document_count:
            raise ValueError(f"{self._documents} origins for {document_count} documents")
        texts = (self._ids, self._names)
        sizes = _Sizes(
            document_count, self._source_count, self._last_row, *(file.tell() for file in texts)
        )
        output.write(_HEADER.pack(MAGIC, VERSION, _fingerprint(data), *sizes))
        for file, (dtype, length) in zip(self._files, sizes.columns(), strict=True):
            file.seek(0)
            while length and (chunk := file.read(8 * _CHUNK)):
                numbers = np.frombuffer(chunk, "u1" if file in texts else "<i8")
                output.write(numbers.astype(dtype).data)
