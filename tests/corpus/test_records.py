import bz2
import gzip
import importlib
import io
import json
import lzma
import math
import os
import re
import subprocess
import sys
import tarfile
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite import UserError
from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.corpus import json_stream, records, streams
from megatron_lite.corpus.file_names import FOR_VALIDATION
from megatron_lite.corpus.records import RecordReader
from megatron_lite.corpus.sources import has_split
from megatron_lite.corpus.texts import documents
from tests.support import ROOT
from tests.tokenizer.samples import write_jsonl


def zstd_compress(content):
    return importlib.import_module("xopen").zstd.compress(content)


TEXTS = ["one", "tw\u00f6\nlines \U0001f642", "a\u2028b\x85c"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
EACH = [json.dumps(row).encode() for row in ROWS]


def texts_of(*sources, split="train", **settings):
    reader = RecordReader(ReadingConfig(**settings))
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
    "frames.jsonl.zst": b"".join(zstd_compress(line + b"\n") for line in EACH),
    "misnamed.jsonl": gzip.compress(LINES.encode("utf-16")),
    "utf32-no-mark.jsonl": LINES.encode("utf-32-le"),
    "unpacked-by-a-browser.jsonl.gz": LINES.encode(),
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\4\0\0\0size" + zstd_compress(LINES.encode()),
    "joined.jsonl.bz2": b"".join(bz2.compress(line + b"\n") for line in EACH),
    "joined.jsonl.xz": b"".join(lzma.compress(line + b"\n") for line in EACH),
    "json-lines.txt": LINES.encode(),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "$(odd) [name]*.jsonl": LINES.encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_texts(name, tmp_path):
    assert texts_of(saved(tmp_path, name, FORMS[name])) == TEXTS


def cut(data, size):
    return iter([data[start : start + size] for start in range(0, len(data), size)])


@given(st.text("a\u00e9\r\n", max_size=30), st.integers(1, 8), st.sampled_from(["utf-8", "utf-16"]))
def test_lines_end_in_any_way_and_their_limit_counts_bytes(text, limit, encoding):
    pieces = re.findall("[^\n]*\n|[^\n]+", re.sub("\r\n?", "\n", text))
    expected = [line if len(line.rstrip("\n").encode()) <= limit else None for line in pieces]
    found = streams.lines(io.BytesIO(text.encode(encoding)), encoding, "", limit)
    assert [line if isinstance(line, str) else None for line in found] == expected


VALUES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=4), st.integers(1, 9))
def test_arrays_do_not_depend_on_chunks(rows, size):
    data = ("[\n" + ",\n".join(map(json.dumps, rows)) + "]").encode()
    assert list(json_stream.values(cut(data, size), "utf-8", "", 10**6, "")) == list(
        enumerate(rows, 2)
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "truncated"),
        ("a.jsonl.zst", zstd_compress(LINES.encode())[:-3], "truncated"),
        ("a.jsonl.gz", gzip.compress(LINES.encode()) + b"junk" * 9, "damaged"),
        ("a.jsonl.bz2", bz2.compress(LINES.encode())[:-3], "truncated"),
        ("a.jsonl.xz", lzma.compress(LINES.encode())[:-3], "truncated"),
        ("a.jsonl.bz2", bz2.compress(EACH[0]) + b"X" + bz2.compress(EACH[1])[1:], "damaged"),
        ("a.jsonl.xz", lzma.compress(EACH[0]) + b"X" + lzma.compress(EACH[1])[1:], "damaged"),
        ("a.jsonl.zst", b"", "truncated"),
        ("a.json", b'[{"text": "a"},\n{"text": %s}]' % (b"[" * 50_000), "line 2: .*128 levels"),
        ("ids.bin", b"\1\0" + b"ab" * 99, "not JSON Lines"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: the array is cut short"),
        ("a.json", b'[{"text": "a"},\n\n{"text": b}]', "line 3: not valid JSON"),
        ("a.json", b'[{"text": "a"},\n{"text": "\xe9"}]', "line 2: not UTF-8"),
        ("a.parquet", b"PAR1\x15 cut short", "not a complete Parquet file"),
        ("a.csv", b"id,text\n1,one\n", "not JSON Lines"),
        ("a.docx", b"PK\3\4\0\0binary", "not JSON Lines"),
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
        (b"[" * 10_000, ".*limit of 128 levels"),
        (b'{"text": %s"a"%s}' % (b"[" * 600, b"]" * 600), ".*limit of 128 levels"),
        (b'{"text": [319, 1701]}', "'text' holds token ids"),
        (b'{"text": [[319.0], [], null]}', "'text' holds token ids"),
        (b'{"text": "%s"}' % (b"x" * 20000), ".*limit of 0.01 MB.*--max-record-mb"),
    ],
    ids=range(12),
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
    reader = RecordReader(ReadingConfig(max_record_mb=0.1), on_read=read.append)
    with pytest.raises(UserError, match=r"line 1: .*0\.1 MB.*--max-record-mb"):
        list(reader.read_shard(saved(tmp_path, name, start + b"x" * 4_000_000)))
    assert sum(read) < 1_000_000


def test_odd_values(tmp_path):
    values = ["NaN", "1.5", '["a", [null, 2], ""]', '"raw\ttab"', r'"\udc00\ud83d\ude42"', "[]"]
    values += [str(math.factorial(25)), "[" * 127 + '"deep"' + "]" * 127]
    content = "".join(f'{{"text": {value}}}\n' for value in values).encode()
    expected = ["1.5", "a 2 ", "raw\ttab", "\ufffd\U0001f642"]
    expected += ["15511210043330985984000000", "deep"]
    assert texts_of(saved(tmp_path, "a.jsonl", content)) == expected


def test_a_text_file_is_one_document_until_it_is_large(tmp_path, monkeypatch):
    text = "".join(f"paragraph {number}\ngoes on\n\n\n" for number in range(100)) + "x\n" * 900
    path = saved(tmp_path, "a.txt", text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert texts_of(path) == [text]
    monkeypatch.setattr(records, "WHOLE_TEXT_LETTERS", 1000)
    monkeypatch.setattr(records, "TEXT_PIECE_LETTERS", 300)
    pieces = texts_of(path)
    assert "".join(pieces) == text and max(map(len, pieces)) <= 1001
    assert all(piece.startswith("paragraph") and piece.endswith("\n\n\n") for piece in pieces[:7])
    second = list(RecordReader(ReadingConfig()).read([str(path)]))[1]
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
    reader = RecordReader(ReadingConfig())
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


def test_a_folders_own_splits(tmp_path, caplog):
    caplog.set_level("INFO")
    write_jsonl(tmp_path / "test.jsonl", ["test"])
    with pytest.raises(UserError, match="only files of a validation or test split"):
        texts_of(tmp_path)
    assert has_split([str(tmp_path)], "test")
    assert texts_of(tmp_path / "test.jsonl") == texts_of(tmp_path, split=FOR_VALIDATION) == ["test"]
    train = ["contest", "dev-corpus/train-0", "training_data/a"]
    valid = ["training_data/validation-0", "val/0"]
    held_out = ["Held-Out", "holdout_0", "news.heldout", "flores.devtest"]
    for name in [*train, *valid, "pretrain_testset", "training_data_test", *held_out]:
        write_jsonl(tmp_path / f"{name}.jsonl", [name])
    for source in (tmp_path, tmp_path / "**/*.jsonl", tmp_path / "*"):
        caplog.clear()
        assert texts_of(source) == train
        assert "leaving out 9 files of a validation or test split" in caplog.text
        assert texts_of(source, split="validation") == valid
    assert texts_of(tmp_path, split=FOR_VALIDATION) == valid
    # What the user spells out is read.
    assert texts_of(tmp_path / "**/validation-*") == valid[:1]
    assert texts_of(tmp_path / "val") == texts_of(tmp_path / "val/*") == valid[1:]
    assert texts_of(saved(tmp_path, "test_code.py", b"pass").with_name("*.py")) == ["pass"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\n</s>\nb\n</s>\n", ["a\n", "b\n"]),
        ("a</s>\r\n b </s> \r\nc", ["a", " b ", "c"]),
        ("</s>a\nb\n</s></s> c</s></s>", ["a\nb\n", " c"]),
        ("a </s> b\n</s>\n\n</s>\nc\n", ["a </s> b\n", "c\n"]),
    ],
)
def test_a_separator_counts_at_the_start_or_end_of_a_line(text, expected, tmp_path):
    assert texts_of(saved(tmp_path, "a.txt", text.encode()), document_separator="</s>") == expected
    assert texts_of(write_jsonl(tmp_path / "a.jsonl", [text]), document_separator="</s>") == [text]


def test_only_the_large_documents_of_a_text_file_are_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "WHOLE_TEXT_LETTERS", 100)
    monkeypatch.setattr(records, "TEXT_PIECE_LETTERS", 30)
    small, large = "paragraph\n\n" * 8, "paragraph\n\n" * 20
    path = saved(tmp_path, "a.txt", "==\n".join([small, large, small]).encode())
    first, *pieces, last = texts_of(path, document_separator="==")
    assert first == last == small and "".join(pieces) == large and max(map(len, pieces)) < 50


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "utf-32-be"])
def test_text_in_any_unicode_encoding(encoding, tmp_path):
    text = "caf\u00e9 \u201cquoted\u201d\n\U0001f642 a\u2028b\n"
    assert texts_of(saved(tmp_path, "a.txt", text.replace("\n", "\r").encode(encoding))) == [text]


@pytest.mark.parametrize(
    "text", ["\u201cA quote,\u201d he said.\n", "\u3000\u4f60\u597d\u554a\u5417\n"]
)
def test_utf16_that_cannot_be_told_without_its_mark_is_refused(text, tmp_path):
    with pytest.raises(UserError, match="Save the file as UTF-8"):
        texts_of(saved(tmp_path, "a.txt", text.encode("utf-16-le")))


def tar_of(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return content.getvalue()


MEMBERS = {
    "./books/b.txt": b"one",
    "books/._b.txt": b"\0\5 from a Mac",
    "README.md": b"about",
    "books/test.txt": b"held out",
    f"{'long' * 40}.jsonl.gz": gzip.compress(b'{"text": "two"}'),
    "inner.xz": lzma.compress(tar_of({"c.txt": "three".encode("utf-16")})),
}


def test_an_archive_is_read_as_its_folder_would_be(tmp_path, caplog):
    caplog.set_level("INFO")
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in MEMBERS.items():
            archive.writestr(name, data)
    tar = tar_of(MEMBERS)
    joined = saved(tmp_path, "joined.tar", tar + tar_of({"d.txt": b"four"}))
    assert texts_of(tmp_path) == ["one", "two", "three", "one", "two", "three", "four"]
    assert "README.md" in caplog.text and "books/test.txt" in caplog.text
    assert texts_of(saved(tmp_path, "a.txt.gz", gzip.compress(tar))) == texts_of(joined)[:3]
    assert len(texts_of(tmp_path)) == 3  # Beside other files, archives may be their origin.


TAR = tar_of({"a.txt": b"a" * 600, "b.txt": b"b"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TAR[:800], "unexpected end of data"),
        (TAR[:1536], "truncated or damaged"),
        (TAR[:1600], "truncated or damaged"),
        (TAR[:1536] + b"X" + TAR[1537:], "truncated or damaged"),
        (gzip.compress(TAR)[:-4], "truncated"),
        (gzip.compress(tar_of({"x" * 2_000_000: b""})), "header is over 1 MB"),
        (tar_of({"a.png": b"x"}), "no file to read; 1 file of no known data format: a.png"),
        (tar_of({"a.tar": tar_of({"b.tar": TAR})}), "within two others"),
    ],
    ids=range(8),
)
def test_an_archive_that_is_not_whole_is_refused(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        texts_of(saved(tmp_path, "a.tar", content), on_bad_line="skip")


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


CAPPED = """
import resource, sys
from megatron_lite import main
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
resource.setrlimit(resource.RLIMIT_DATA, (700 << 20, 700 << 20))
flags = ["--tokenizer-type", "ByteTokenizer", "--workers", "1", "--output-prefix", "out"]
for words in sys.argv[1:]:
    print("status", main(["preprocess", *flags, "--overwrite", "--input", *words.split()]))
"""


def run_capped(folder, *jobs):
    command = [sys.executable, "-c", CAPPED, *jobs]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return re.findall(r"status (\d)", done.stdout), done.stdout + done.stderr


def test_bombs_are_refused_or_skipped_under_a_cap_on_memory_and_time(tmp_path):
    gigabyte = bz2.compress(b"x" * (16 << 20)) * 64
    saved(tmp_path, "a.txt.bz2", gigabyte)
    saved(tmp_path, "b.json.bz2", bz2.compress(b'[{"text": "') + gigabyte)
    good = b'\n{"text": "good"}'
    saved(tmp_path, "c.jsonl.zst", zstd_compress(b"x" * (16 << 20)) * 64 + zstd_compress(good))
    saved(tmp_path, "d.jsonl", b'{"text": %s%s}' % (b"[" * 10**6, b"]" * 10**6) + good)
    skipping = [f"{name} --on-bad-line skip" for name in ("c.jsonl.zst", "d.jsonl")]
    statuses, said = run_capped(tmp_path, "a.txt.bz2", "b.json.bz2", "d.jsonl", *skipping)
    assert statuses == list("22200")
    assert said.count("limit of 64 MB") == 3 and said.count("limit of 128 levels") == 2
    assert said.count("1 document, 4 tokens") == 2
