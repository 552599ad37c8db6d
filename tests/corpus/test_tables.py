"""Parquet files."""

import json
import math

import pytest

from megatron_lite import UserError
from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.corpus.records import RecordReader
from megatron_lite.corpus.texts import documents
from tests.corpus.reading import ROWS, TEXTS, texts_of


def test_parquet(tmp_path):
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist([*ROWS, {"id": 9, "text": None}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    assert texts_of(tmp_path) == TEXTS
    reader = RecordReader(ReadingConfig())
    rows = reader.read_shard(tmp_path / "a.parquet", ["body"])
    with pytest.raises(UserError, match=r"row 1: .*'id', 'text'"):
        list(documents(rows, ["body"], reader))


def test_parquets_json_columns_are_decoded(tmp_path):
    import pyarrow.parquet

    def column(values):
        return pyarrow.array(map(json.dumps, values)).cast(pyarrow.json_())

    texts, more = ['say "hi"\n', math.factorial(25)], [{"a": [1]}, "b"]
    inner = pyarrow.StructArray.from_arrays([column(more), pyarrow.array(['"x"'] * 2)], ["j", "s"])
    nested = pyarrow.ListArray.from_arrays([0, 1, 2], inner)
    table = pyarrow.table({"text": column(texts), "nested": nested})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert texts_of(tmp_path) == [texts[0], "15511210043330985984000000"]
    rows = [record.row["nested"] for record in RecordReader(ReadingConfig()).read([str(tmp_path)])]
    assert rows == [[{"j": value, "s": '"x"'}] for value in more]
    broken = pyarrow.array(["{", '"good"']).cast(pyarrow.json_())
    pyarrow.parquet.write_table(pyarrow.table({"text": broken}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="row 1: not valid JSON"):
        texts_of(tmp_path)
    assert texts_of(tmp_path, on_bad_line="skip") == ["good"]


def test_parquets_checksums_are_verified(tmp_path):
    import pyarrow.parquet

    path, table = tmp_path / "a.parquet", pyarrow.table({"text": ["a true word"]})
    pyarrow.parquet.write_table(table, path, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"true", b"fake"))
    with pytest.raises(UserError, match="checksum"):
        texts_of(path, on_bad_line="skip")
