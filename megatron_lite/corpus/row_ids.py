"""--id-key: the field that names a row."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.corpus.hf_datasets import DatasetShard
from megatron_lite.corpus.records import RawRecord, RecordReader
from megatron_lite.corpus.texts import is_null
from megatron_lite.runtime.errors import UserError, listed

NO_ID = "documents without an id"
_ROWS_SEARCHED = 1000


def id_of(record: RawRecord, key: str) -> str | int | None:
    """A string or an integer is kept as it is. Any other value becomes a string."""
    value = None if record.kind == "text" else record.row.get(key)
    if is_null(value):
        return None
    if type(value) in (str, int):
        return value
    return value.hex() if isinstance(value, bytes) else str(value)


def check_id_key(key: str, shards: Sequence[Path | DatasetShard], reading: ReadingConfig) -> None:
    """A row without the key is kept, so a misspelled key would only show once the job is done."""
    found: dict[str, None] = {}
    for shard in shards:
        for record in itertools.islice(RecordReader(reading).read_shard(shard), _ROWS_SEARCHED):
            if record.kind != "text":
                if key in record.row:
                    return
                found = found or dict.fromkeys(record.row)
    raise UserError(
        f"--id-key {key!r} is not in the first {_ROWS_SEARCHED:,} rows of any input. The keys "
        f"found are {listed(map(repr, found), 20) or 'none'}. Name one of them, or drop the flag."
    )
