"""Rows, each with its file and line, from every kind of source."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from megatron_lite.config.preprocess import MAX_RECORD_MB
from megatron_lite.preprocess import json_stream, streams
from megatron_lite.preprocess.hf_datasets import DatasetShard
from megatron_lite.preprocess.sources import (
    JSON_SUFFIXES,
    TEXT_SUFFIXES,
    find_shards,
    find_sources,
    format_suffix,
)
from megatron_lite.runtime.errors import UserError, require

logger = logging.getLogger(__name__)

MEGABYTE = 1 << 20
WHOLE_TEXT_BYTES = 8 * MEGABYTE  # A text file up to this size is one document.
TEXT_PIECE_BYTES = MEGABYTE  # A larger one is cut at the first blank line after this much.
_BAD_LINES_SHOWN = 5


class Record(NamedTuple):
    row: dict[str, Any]  # for plain text, {"text": ...}
    file: str
    line: int  # from 1; in Parquet and data sets, the row
    kind: str = "json"  # or "text" or "table"

    @property
    def where(self) -> str:
        return f"{self.file}, {'row' if self.kind == 'table' else 'line'} {self.line}"


class RecordReader:
    """Reads shards by one rule for bad lines, and counts in `counts` what it skips."""

    def __init__(
        self,
        on_bad_line: str = "stop",
        max_record_mb: float = MAX_RECORD_MB,
        on_read: Callable[[int], None] = lambda size: None,
    ) -> None:
        self.skips = on_bad_line == "skip"
        self.limit = int(max_record_mb * MEGABYTE)
        self.too_large = (
            f"the record is over the limit of {max_record_mb:g} MB. Raise --max-record-mb"
        )
        self.counts: Counter[str] = Counter()
        self._on_read = on_read

    def read(self, sources: Sequence[str], split: str = "train") -> Iterator[Record]:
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
    ) -> Iterator[Record]:
        """`columns` are those that the caller wants, where the format can leave others unread."""
        if isinstance(shard, DatasetShard):
            return _numbered(shard.rows(), str(shard))
        name, suffix = str(shard), format_suffix(shard)
        with shard.open("rb") as file:
            if file.read(5) == b"PAR1\x15" or shard.suffix.lower() == ".parquet":
                return _numbered(self._parquet_rows(shard, columns), name)
        head, chunks = streams.peek(streams.utf8_chunks(shard, self._on_read), 1 << 16)
        start = head.lstrip()
        if not head and suffix in JSON_SUFFIXES:  # as a failed download leaves it
            logger.warning(f"{name} is empty.")
        if start.startswith(b"version https://git-lfs"):
            raise UserError(f"{name} is a Git LFS pointer. Run `git lfs pull` in its folder.")
        is_json = re.match(rb'(\[\s*)?\{\s*"[^"\n]*"\s*:', start) is not None
        if suffix in JSON_SUFFIXES or (is_json and suffix not in TEXT_SUFFIXES):
            # An array of objects, or an object with its first key on a later line.
            is_lines = not re.match(rb'\[\s*[{\]]|\{[ \t]*[\r\n]\s*"', start)
            is_lines &= not (suffix == ".json" and start.startswith(b"["))
            return self._json_lines(chunks, name) if is_lines else self._json_values(chunks, name)
        is_binary = b"\0" in head[:1024] and suffix not in TEXT_SUFFIXES
        if is_binary or suffix in (".csv", ".tsv", ".parquet"):
            raise UserError(
                f"{name} is not JSON Lines, JSON, plain text or Parquet. Unpack or convert it."
            )
        if is_json:
            logger.warning(f"{name} looks like JSON but is read as text. If it is, name it .jsonl.")
        return self._text(chunks, name)

    def _json_lines(self, chunks: streams.Chunks, name: str) -> Iterator[Record]:
        for number, line in enumerate(streams.lines(chunks, self.limit), 1):
            if line is None:
                self.bad_line(f"{name}, line {number}", self.too_large)
                continue
            try:
                rows = [orjson.loads(line)]
            except orjson.JSONDecodeError:
                rows = self._parse_leniently(line, f"{name}, line {number}")
            for row in rows:
                if isinstance(row, dict):
                    yield Record(row, name, number)
                else:
                    self._not_an_object(f"{name}, line {number}")

    def _not_an_object(self, where: str) -> None:
        self.bad_line(where, 'not a JSON object. Write it as {"text": ...}')

    def _parse_leniently(self, line: bytes, where: str) -> list[Any]:
        try:
            return json_stream.values_in(line.decode("utf-8", "surrogatepass"))
        except UnicodeDecodeError:
            self.bad_line(where, "not UTF-8. Save the file as UTF-8")
        except (ValueError, RecursionError) as error:
            self.bad_line(where, f"not valid JSON ({json_stream.reason(error)}). Mend the line")
        return []

    def _json_values(self, chunks: streams.Chunks, name: str) -> Iterator[Record]:
        for line, row in json_stream.values(chunks, name, self.limit, self.too_large):
            if isinstance(row, dict):
                yield Record(row, name, line)
            else:
                self._not_an_object(f"{name}, line {line}")

    def _text(self, chunks: streams.Chunks, name: str) -> Iterator[Record]:
        whole = min(WHOLE_TEXT_BYTES, self.limit)
        head, chunks = streams.peek(chunks, whole + 1)
        is_large, enough = len(head) > whole, min(TEXT_PIECE_BYTES, whole // 2)
        piece: list[str] = []
        first, size, after_blank = 1, 0, False
        for number, line in enumerate(streams.lines(chunks, self.limit), 1):
            if line is None:
                self.bad_line(f"{name}, line {number}", self.too_large)
                continue
            try:
                text = line.decode("utf-8", "surrogatepass")
            except UnicodeDecodeError:
                self.bad_line(f"{name}, line {number}", "not UTF-8. Save the file as UTF-8")
                continue
            is_blank = not text or text.isspace()
            at_paragraph = after_blank and not is_blank and size >= enough
            if is_large and size and (at_paragraph or size + len(line) > whole):
                yield Record({"text": "\n".join([*piece, ""])}, name, first, "text")
                piece, first, size = [], number, 0
            piece.append(text)
            size, after_blank = size + len(line) + 1, is_blank
        yield Record({"text": "\n".join(piece)}, name, first, "text")

    def _parquet_rows(self, path: Path, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
        require("pyarrow", extra="datasets", needed_for=f"Reading {path}")
        import pyarrow.parquet

        try:
            with pyarrow.parquet.ParquetFile(path, buffer_size=MEGABYTE, pre_buffer=False) as file:
                has_all = columns and set(columns) <= set(file.schema_arrow.names)
                wanted = list(columns) if has_all else None  # If not, the message lists them all.
                for batch in file.iter_batches(256, columns=wanted, use_threads=False):
                    self._on_read(path.stat().st_size * len(batch) // file.metadata.num_rows)
                    yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is not a whole Parquet file: {error}") from None


def _numbered(rows: Iterator[dict[str, Any]], name: str) -> Iterator[Record]:
    return (Record(row, name, number, "table") for number, row in enumerate(rows, 1))
