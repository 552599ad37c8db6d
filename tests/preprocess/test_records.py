import bz2
import gzip
import json
import lzma
import re

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite import UserError
from megatron_lite.preprocess import json_stream, records, streams
from megatron_lite.preprocess.records import RecordReader
from megatron_lite.preprocess.sources import has_split
from megatron_lite.preprocess.texts import documents
from tests.tokenizer.samples import write_jsonl

TEXTS = ["one", "tw\u00f6\nlines \U0001f642", "a\u2028b\x85c"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
EACH = [json.dumps(row).encode() for row in ROWS]


def texts_of(*sources, split="train", **settings):
    reader = RecordReader(**settings)
    rows = reader.read([str(source) for source in sources], split)
    return [text for _, text in documents(rows, ["text"], reader)]


def saved(folder, name, content):
    (folder / name).write_bytes(content)
    return folder / name


FORMS = {
    "plain.jsonl": LINES.encode(),
    "bom-crlf.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "cr.jsonl": LINES.replace("\n", "\r").encode(),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-no-mark.jsonl": LINES.encode("utf-16-be"),
    "utf32.jsonl": LINES.encode("utf-32"),
    "lines.json": LINES.encode(),
    "no-suffix": LINES.encode(),
    "array.json": json.dumps(ROWS).encode(),
    "array.jsonl": json.dumps(ROWS, indent=2).encode("utf-16"),
    "objects.json": "".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "joined.json.gz": b"".join(gzip.compress(b"\xef\xbb\xbf" + line) for line in EACH) + bytes(9),
    "arrays.json.gz": b"".join(gzip.compress(b"[%s]" % line) for line in EACH),
    "frames.jsonl.zst": b"".join(zstandard.compress(line + b"\n") for line in EACH),
    "misnamed.jsonl": gzip.compress(LINES.encode("utf-16")),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "$(odd) [name]*.jsonl": LINES.encode(),
}


@pytest.mark.parametrize("chunk", [7, 1 << 18])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_texts(name, chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_CHUNK", chunk)
    assert texts_of(saved(tmp_path, name, FORMS[name])) == TEXTS


def cut(data, size):
    return iter([data[start : start + size] for start in range(0, len(data), size)])


@given(st.text("ab\r\n", max_size=30), st.integers(1, 6), st.integers(1, 8))
def test_lines_do_not_depend_on_chunks(text, size, limit):
    expected = [x if len(x) <= limit else None for x in re.split(b"\r\n|\r|\n", text.encode())]
    assert list(streams.lines(cut(text.encode(), size), limit)) == expected


VALUES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=4), st.integers(1, 9))
def test_arrays_do_not_depend_on_chunks(rows, size):
    data = ("[\n" + ",\n".join(map(json.dumps, rows)) + "]").encode()
    assert list(json_stream.values(cut(data, size), "", 10**6, "")) == list(enumerate(rows, 2))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "truncated"),
        ("a.jsonl.zst", zstandard.compress(LINES.encode())[:-3], "truncated"),
        ("a.jsonl.gz", gzip.compress(LINES.encode()) + b"junk", "damaged"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: the array is cut short"),
        ("a.json", b'[{"text": "a"},\n\n{"text": b}]', "line 3: not valid JSON"),
        ("a.json", b'[{"text": "a"},\n{"text": "\xe9"}]', "line 2: not UTF-8"),
        ("a.parquet", b"PAR1\x15 cut short", "not a whole Parquet file"),
        ("a.csv", b"id,text\n1,one\n", "not JSON Lines"),
        ("a.zip", b"PK\3\4\0\0binary", "not JSON Lines"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_stops_even_when_bad_lines_are_skipped(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        texts_of(saved(tmp_path, name, content), on_bad_line="skip")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b"{", "not valid JSON"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'["a list"]', "not a JSON object"),
        (b'{"text": {"a": 1}}', "'text' holds .* not text"),
        (b'{"text": true}', "'text' holds True"),
        (b'{"body": "x"}', ".*keys found are 'body'.*--json-keys"),
        (b"[" * 2000, "not valid JSON"),
        (b'{"text": "%s"}' % (b"x" * 20000), ".*limit of 0.01 MB.*--max-record-mb"),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("before", [0, 2])
def test_a_bad_line_is_named_or_skipped(line, message, before, tmp_path):
    good = b'{"text": "a"}\n'
    path = saved(tmp_path, "a.jsonl", good * before + line + b"\n" + good)
    with pytest.raises(UserError, match=f"a.jsonl, line {before + 1}: {message}"):
        texts_of(path, max_record_mb=0.01)
    assert texts_of(path, max_record_mb=0.01, on_bad_line="skip") == ["a"] * (before + 1)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", b'{"text": "'), ("a.json", b'[{"text": "'), ("a.txt", b"")]
)
def test_a_huge_record_is_refused_before_it_is_read(name, start, tmp_path):
    read = []
    reader = RecordReader(max_record_mb=0.1, on_read=read.append)
    with pytest.raises(UserError, match=r"line 1: .*0\.1 MB.*--max-record-mb"):
        list(reader.read_shard(saved(tmp_path, name, start + b"x" * 4_000_000)))
    assert sum(read) < 1_000_000


def test_odd_values(tmp_path):
    values = ["NaN", "1.5", '["a", [null, 2], ""]', '"raw\ttab"', r'"\udc00\ud83d\ude42"', "[]"]
    content = "".join(f'{{"text": {value}}}\n' for value in values).encode()
    expected = ["1.5", "a 2 ", "raw\ttab", "\ufffd\U0001f642"]
    assert texts_of(saved(tmp_path, "a.jsonl", content)) == expected


def test_a_text_file_is_one_document_until_it_is_large(tmp_path, monkeypatch):
    text = "".join(f"paragraph {number}\ngoes on\n\n\n" for number in range(100)) + "x\n" * 900
    path = saved(tmp_path, "a.txt", text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert texts_of(path) == [text]
    monkeypatch.setattr(records, "WHOLE_TEXT_BYTES", 1000)
    monkeypatch.setattr(records, "TEXT_PIECE_BYTES", 300)
    pieces = texts_of(path)
    assert "".join(pieces) == text and max(map(len, pieces)) <= 1001
    assert all(piece.startswith("paragraph") and piece.endswith("\n\n\n") for piece in pieces[:7])
    second = list(RecordReader().read([str(path)]))[1]
    assert second.line == pieces[0].count("\n") + 1


def test_an_empty_shard_is_warned_of(tmp_path, caplog):
    assert texts_of(saved(tmp_path, "a.jsonl", b""), saved(tmp_path, "b.txt", b"text\0")) == [
        "text\0"
    ]
    assert "a.jsonl is empty" in caplog.text


def test_parquet(tmp_path):
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist([*ROWS, {"id": 9, "text": None}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    assert texts_of(tmp_path) == TEXTS
    reader = RecordReader()
    rows = reader.read_shard(tmp_path / "a.parquet", ["body"])
    with pytest.raises(UserError, match=r"row 1: .*'id', 'text'"):
        list(documents(rows, ["body"], reader))


def test_folders_and_globs_have_a_stable_order(tmp_path, caplog):
    for name in ["b.jsonl", "a/z.jsonl", "a/10.jsonl", ".hidden/x.jsonl", "README.md"]:
        write_jsonl(tmp_path / name, [name])
    (tmp_path / "a/circle").symlink_to(tmp_path)
    caplog.set_level("INFO")
    assert texts_of(tmp_path) == ["a/10.jsonl", "a/z.jsonl", "b.jsonl"]
    assert "README.md" in caplog.text
    (tmp_path / "a/circle").unlink()
    expected = ["b.jsonl", "a/10.jsonl", "a/z.jsonl"]
    assert texts_of(tmp_path / "b.jsonl", tmp_path / "**/*.jsonl") == expected
    assert "more than once" in caplog.text


def test_all_missing_inputs_are_named_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    with pytest.raises(UserError, match=r"(?s)4 problems.*a\.jsonl.*\*\.gz.*data/gone.*holds no"):
        texts_of("a.jsonl", "*.gz", "data/gone", "data")


def test_a_folders_own_splits(tmp_path):
    write_jsonl(tmp_path / "test.jsonl", ["test"])
    assert texts_of(tmp_path) == ["test"] and not has_split([str(tmp_path)], "test")
    for name in ["data/train-00001", "extra", "data/validation-0"]:
        write_jsonl(tmp_path / f"{name}.jsonl", [name])
    assert texts_of(tmp_path) == ["data/train-00001", "extra"]
    assert texts_of(tmp_path, split="validation") == ["data/validation-0"]
    assert len(texts_of(tmp_path / "**/*.jsonl")) == 4


def test_data_set_folders(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    splits = {
        "train": datasets.Dataset.from_list(ROWS),
        "dev": datasets.Dataset.from_list(ROWS[:1]),
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 2, "dev": 1})
    assert texts_of(tmp_path / "saved") == texts_of(tmp_path / "saved/train") == TEXTS
    assert texts_of(tmp_path / "saved", split="validation") == TEXTS[:1]
    assert not has_split([str(tmp_path / "saved")], "test")

    for name in "abc":
        write_jsonl(tmp_path / f"repo/{name}.jsonl", [name])
    files = "  - {split: train, path: [a.jsonl, c.jsonl]}\n  - {split: validation, path: b.jsonl}"
    card = f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}\n---\n"
    (tmp_path / "repo/README.md").write_text(card)
    assert texts_of(tmp_path / "repo") == ["a", "c"]
    assert texts_of(tmp_path / "repo", split="validation") == ["b"]


def test_a_hub_name_is_streamed_with_its_revision_config_and_split(monkeypatch):
    import datasets

    def load_dataset(*arguments, **settings):
        assert (arguments, settings) == (("org/set", "en"), {"revision": "v1", "streaming": True})
        return {"sft": datasets.Dataset.from_list(ROWS).to_iterable_dataset(2)}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert texts_of("org/set@v1:en:sft") == TEXTS
    with pytest.raises(UserError, match="no split train, only sft"):
        texts_of("org/set@v1:en")
