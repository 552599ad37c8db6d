"""Rows of problems, samples, chats and tools, from any source that `preprocess` reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.corpus.records import RecordReader
from megatron_lite.corpus.sources import check_scorable, find_sources, has_split
from megatron_lite.runtime.errors import UserError, listed


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    place: str  # its file and line

    def text(self, key: str, *, or_number: bool = False) -> str:
        if key not in self.values:
            found = listed(map(repr, self.values), 10) or "none"
            raise UserError(f"{self.place} needs the key {key!r}. Its keys are: {found}.")
        value = self.values[key]
        if or_number and type(value) in (int, float):
            return str(int(value) if float(value).is_integer() else value)
        if not isinstance(value, str):
            raise UserError(f"{self.place}: {key!r} must be text, not {value!r:.60}.")
        return value

    def task_id(self) -> str:
        return self.text("task_id", or_number=True).strip()


class _StrictReader(RecordReader):
    def bad_line(self, where: str, problem: str) -> NoReturn:
        """Never skipped: that would change a score, and GSM8K's task ids."""
        raise UserError(f"{where}: {problem}.")


def held_out_split(source: str) -> str:
    """A folder or data set is scored on its test split. A plain file counts as "train"."""
    for split in ("test", "validation"):
        if has_split([source], split):
            return split
    check_scorable(find_sources([source], quiet=True))
    return "train"


def read_rows(source: str, split: str | None = None) -> Iterator[Row]:
    empty = True
    for record in _StrictReader(ReadingConfig()).read([source], split or held_out_split(source)):
        if record.kind == "text":
            raise UserError(f"{record.file} is not JSON Lines, JSON or Parquet.")
        empty = False
        yield Row(record.row, record.where)
    if empty:
        raise UserError(f"{source} has no rows.")
