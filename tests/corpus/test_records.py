"""JSON and JSON Lines in every encoding and compression, sound or damaged."""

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

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite import UserError
from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.corpus import json_stream, streams
from megatron_lite.corpus.records import RecordReader
from tests.corpus.reading import ROWS, TEXTS, saved, texts_of
from tests.support import ROOT


def zstd_compress(content):
    return importlib.import_module("xopen").zstd.compress(content)


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
EACH = [json.dumps(row).encode() for row in ROWS]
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


def test_an_empty_shard_is_warned_of(tmp_path, caplog):
    assert texts_of(saved(tmp_path, "a.jsonl", b""), saved(tmp_path, "b.txt", b"text\0")) == [
        "text\0"
    ]
    assert "a.jsonl is empty" in caplog.text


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
