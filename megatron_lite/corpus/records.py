"""Rows, each with its file and line, from every kind of source."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.corpus import archives, json_stream, plain_text, streams, tables
from megatron_lite.corpus.file_names import (
    JSON_SUFFIXES,
    TEXT_SUFFIXES,
    format_suffix,
    is_compressed,
)
from megatron_lite.corpus.hf_datasets import DatasetShard
from megatron_lite.corpus.sources import find_shards, find_sources
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.text_file import encoding_of
from megatron_lite.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

MEGABYTE = 1 << 20
WHOLE_TEXT_LETTERS = 8 << 20  # A document in a text file stays whole up to this size.
TEXT_PIECE_LETTERS = 1 << 20  # A larger one is cut at the first blank line after this much.
_BAD_LINES_SHOWN = 5
_DEEPEST_ARCHIVE = 2  # OpenWebText is an archive of archives.
_OBJECT_START = r'\{\s*"[^"\n]*"\s*:'
_TWO_JSON_LINES = re.compile(  # or a first line that is longer than the start that we look at
    rf'\{{\s*"[^\r\n]*(\}}[ \t]*[\r\n]\s*{_OBJECT_START}|\Z)'
)


class RawRecord(NamedTuple):
    row: dict[str, Any]  # for plain text, {"text": ...}
    file: str
    line: int  # from 1; in a table, the row
    kind: str = "json"  # or "text" or "table"
    item: int | None = None  # from 1, where JSON is not one object a line

    @property
    def where(self) -> str:
        return f"{self.file}, {'row' if self.kind == 'table' else 'line'} {self.line}"

    @property
    def is_empty_file(self) -> bool:
        return self.kind == "text" and not self.row["text"]


def with_separator(reading: ReadingConfig, tokenizer: Tokenizer) -> ReadingConfig:
    """With --document-separator spelled out: the tokenizer's end token, unless it was given."""
    separator = reading.separator(tokenizer.pieces()[tokenizer.eod_id])
    return replace(reading, document_separator=separator or "none")


class RecordReader:
    """Reads shards by one rule for bad lines, and counts in `counts` what it skips."""

    def __init__(
        self, reading: ReadingConfig, on_read: Callable[[int], None] = lambda size: None
    ) -> None:
        self.skips = reading.on_bad_line == "skip"
        self.limit = int(reading.max_record_mb * MEGABYTE)
        self.too_large = (
            f"the record is over the limit of {reading.max_record_mb:g} MB. Raise --max-record-mb"
        )
        self.counts: Counter[str] = Counter()
        self._on_read, self._separator = on_read, reading.separator()

    def read(self, sources: Sequence[str], split: str = "train") -> Iterator[RawRecord]:
        for shard in find_shards(find_sources(sources, split), split):
            yield from self.read_shard(shard)

    def bad_line(self, where: str, problem: str) -> None:
        """Stop, or count the line. `problem` ends with its fix, and with no full stop."""
        if not self.skips:
            raise UserError(f"{where}: {problem}, or pass --on-bad-line skip.")
        self.counts["bad lines"] += 1
        if self.counts["bad lines"] <= _BAD_LINES_SHOWN:
            logger.warning(f"skipping {where}: {problem}.")

    def read_shard(
        self, shard: Path | DatasetShard, columns: Sequence[str] = ()
    ) -> Iterator[RawRecord]:
        """`columns` are those that the caller wants, where the format can leave others unread."""
        name = str(shard)
        if isinstance(shard, DatasetShard) and shard.rows:
            yield from self._table(shard.rows(), name)
            return
        with shard.open("rb") as file:
            suffix = PurePath(name).suffix.lower()
            if not (head := file.peek(5)) and is_compressed(PurePath(name)):
                raise UserError(f"{name} is truncated: it has no bytes. Copy it again.")
            is_parquet = head.startswith(b"PAR1\x15") or suffix == ".parquet"
            if is_parquet or suffix == ".arrow":
                kind = "Parquet" if is_parquet else "Arrow"
                yield from self._table(tables.rows(file, name, kind, columns, self._on_read), name)
            elif suffix == ".zip":
                yield from self._archive(archives.zip_members(file, name), name, 1)
                self._on_read(file.seek(0, 2))
            else:
                yield from self._stream(streams.decompressed(file, name, self._on_read), name, 0)

    def _archive(self, members: archives.Members, name: str, depth: int) -> Iterator[RawRecord]:
        if depth > _DEEPEST_ARCHIVE:
            raise UserError(f"{name} is an archive within two others. Unpack the outer ones.")
        for member, file in archives.data_members(members, name):
            stream = streams.decompressed(file, member, lambda size: None)
            yield from self._stream(stream, member, depth)

    def _stream(self, stream: Any, name: str, depth: int) -> Iterable[RawRecord]:
        head, suffix = stream.peek(), format_suffix(PurePath(name))
        if archives.is_tar(head):
            return self._archive(archives.tar_members(stream, name), name, depth + 1)
        if not head and suffix in JSON_SUFFIXES:
            logger.warning(f"{name} is empty.")
        encoding = encoding_of(head)
        start = head.decode(encoding, "replace").lstrip()
        if start.startswith("version https://git-lfs"):
            raise UserError(f"{name} is a Git LFS pointer. Run `git lfs pull` in its folder.")
        is_json = re.match(rf"(\[\s*)?{_OBJECT_START}", start) is not None
        if is_json and suffix in TEXT_SUFFIXES and not _TWO_JSON_LINES.match(start):
            logger.warning(f"{name} opens like JSON but is read as text. If it is, name it .json.")
            is_json = False
        if is_json or suffix in JSON_SUFFIXES:
            # An array of objects, or an object with its first key on a later line.
            is_lines = not re.match(r'\[\s*[{\]]|\{[ \t]*[\r\n]\s*"', start)
            is_lines &= not (suffix == ".json" and start.startswith("["))
            read = self._json_lines if is_lines else self._json_values
            return read(stream, encoding, name)
        is_text = _is_text(head, start, encoding, may_have_nul=suffix in TEXT_SUFFIXES)
        if not is_text and suffix in TEXT_SUFFIXES:
            self.bad_line(f"{name}, line 1", "not UTF-8 text. Save the file as UTF-8")
            return []
        if not is_text or suffix in (".csv", ".tsv", ".parquet"):
            raise UserError(
                f"{name} is not JSON Lines, JSON, plain text or Parquet. Unpack or convert it."
            )
        return self._text(stream, encoding, name)

    def _lines(self, stream: Any, encoding: str, name: str) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(streams.lines(stream, encoding, name, self.limit), 1):
            if isinstance(line, str):
                yield number, line
            elif isinstance(line, streams.LineTooLong):
                self.bad_line(f"{name}, line {number}", self.too_large)
            else:
                self.bad_line(f"{name}, line {number}", "not UTF-8. Save the file as UTF-8")

    def _json_lines(self, stream: Any, encoding: str, name: str) -> Iterator[RawRecord]:
        for number, line in self._lines(stream, encoding, name):
            try:
                values = json_stream.values_in(line)
            except ValueError as error:
                self.bad_line(f"{name}, line {number}", f"{json_stream.reason(error)}. Mend it")
                continue
            for value in values:
                if self._is_row(value, name, number):
                    yield RawRecord(value, name, number)

    def _json_values(self, stream: Any, encoding: str, name: str) -> Iterator[RawRecord]:
        chunks = iter(lambda: stream.read(streams.HEAD_BYTES), b"")
        values = json_stream.values(chunks, encoding, name, self.limit, self.too_large)
        for item, (line, value) in enumerate(values, 1):
            if self._is_row(value, name, line):
                yield RawRecord(value, name, line, item=item)

    def _is_row(self, value: Any, name: str, line: int) -> bool:
        if not isinstance(value, dict):
            self.bad_line(f"{name}, line {line}", 'not a JSON object. Write it as {"text": ...}')
        elif json_stream.is_too_deep(value):
            self.bad_line(f"{name}, line {line}", f"{json_stream.TOO_DEEP}. Mend it")
        else:
            return True
        return False

    def _text(self, stream: Any, encoding: str, name: str) -> Iterator[RawRecord]:
        largest = min(WHOLE_TEXT_LETTERS, self.limit)
        sizes = largest, min(TEXT_PIECE_LETTERS, largest // 2)
        lines, is_blank = self._lines(stream, encoding, name), True
        for line, text in plain_text.documents(lines, self._separator, *sizes):
            yield RawRecord({"text": text}, name, line, "text")
            is_blank = False
        if is_blank:  # so that the file is counted
            yield RawRecord({"text": ""}, name, 1, "text")

    def _table(self, rows: Iterable[tables.Row | ValueError], name: str) -> Iterator[RawRecord]:
        for number, row in enumerate(rows, 1):
            if isinstance(row, ValueError):
                self.bad_line(f"{name}, row {number}", f"{json_stream.reason(row)}. Mend it")
            else:
                yield RawRecord(row, name, number, "table")


def _is_text(head: bytes, start: str, encoding: str, *, may_have_nul: bool) -> bool:
    """Binary data has zero bytes. So has UTF-16, which can be misjudged without its mark."""
    if encoding.endswith(("-le", "-be")) and head.count(0) < len(head) / 4:
        return False
    return start.count("\0", 0, 1024) <= (4 if may_have_nul else 0)
