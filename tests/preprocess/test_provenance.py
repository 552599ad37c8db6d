import gzip
import io
import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from megatron_lite import main
from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.data.indexed import provenance
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.preprocess import parts, workers
from megatron_lite.preprocess.cache import tokenize_cached
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import ByteTokenizer
from tests.data.test_indexed import write, write_by_hand

OUTPUT = ["--output-prefix", "all", "--overwrite"]


@pytest.fixture(autouse=True)
def in_small_pieces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(workers, "BATCH_LETTERS", 100)
    monkeypatch.setattr(provenance, "_CHUNK", 3)


def lines(*rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def preprocess(line):
    return main(f"preprocess --tokenizer-type ByteTokenizer {line}".split())


def described(prefix):
    """Each document's text, and its source (relative to the working folder), row and id."""
    file, found = IndexedFile(prefix), []
    for number in range(file.document_count):
        text, origin = ByteTokenizer().decode(file.sequence(number).tolist()), file.origin(number)
        place = origin and (str(Path(origin.source).relative_to(Path.cwd())), *origin[1:])
        found.append((text, *(place or ())))
    return found


@pytest.mark.parametrize("part_bytes", [1, 1 << 20])
def test_every_kind_of_input(part_bytes, monkeypatch, capsys):
    import pyarrow.parquet

    monkeypatch.setattr(parts, "SMALLEST_PART_BYTES", part_bytes)
    first = lines({"text": "a", "id": 7}, {"text": " ", "id": 8}) + "\nbroken\n"
    rest = lines({"text": "b", "id": "7"}, {"text": "c"}, {"id": "\xe9\ud800", "text": "d"})
    Path("a.jsonl.gz").write_bytes(gzip.compress((first + rest).encode()))
    Path("b.json").write_text(json.dumps([{"text": "e", "id": 10**30}, 5, {"text": "f", "id": ""}]))
    Path("c.txt").write_text("g\nh<|endoftext|>\ni")
    table = pyarrow.table({"text": [None, "j"], "id": [b"\0", b"\xff"], "other": [1, 2]})
    pyarrow.parquet.write_table(table, "d.parquet")
    with zipfile.ZipFile("e.zip", "w") as archive:
        archive.writestr("empty.txt", "")
        archive.writestr("in/k.jsonl", lines({"text": "k", "id": 1.5}))
    with tarfile.open("f.tar", "w") as archive:
        for name in ("l.txt", "\udce9.txt"):
            member = tarfile.TarInfo(name)
            member.size = 1
            archive.addfile(member, io.BytesIO(b"l"))
    inputs = "a.jsonl.gz b.json c.txt d.parquet e.zip f.tar"
    assert preprocess(f"--input {inputs} --output-prefix o --id-key id --on-bad-line skip") == 0
    assert described("o_text_document") == [
        ("a", "a.jsonl.gz", 1, 7),
        ("b", "a.jsonl.gz", 5, "7"),
        ("c", "a.jsonl.gz", 6, None),
        ("d", "a.jsonl.gz", 7, "\xe9\ud800"),
        ("e", "b.json", 1, 10**30),
        ("f", "b.json", 3, ""),
        ("g\nh", "c.txt", 1, None),
        ("i", "c.txt", 3, None),
        ("j", "d.parquet", 2, "ff"),
        ("k", "e.zip/in/k.jsonl", 1, "1.5"),
        ("l", "f.tar/l.txt", 1, None),
        ("l", "f.tar/\udce9.txt", 1, None),
    ]
    assert "found no id for 5 documents" in capsys.readouterr().out


def test_each_key_has_its_own_record():
    Path("a.jsonl").write_text(lines({"q": "1", "a": None, "n": 1}))
    Path("b.jsonl").write_text(lines({"q": "", "a": "2", "n": 2}, {"q": "3", "a": "4", "n": 3}))
    assert preprocess("--input a.jsonl b.jsonl --output-prefix o --json-keys q a --id-key n") == 0
    assert described("o_q_document") == [("1", "a.jsonl", 1, 1), ("3", "b.jsonl", 2, 3)]
    assert described("o_a_document") == [("2", "b.jsonl", 1, 2), ("4", "b.jsonl", 2, 3)]


def test_a_text_without_tokens_leaves_no_entry(monkeypatch):
    def without_x(self, texts):
        return [np.array([*text.replace("x", "").encode()], np.int32) for text in texts]

    monkeypatch.setattr(ByteTokenizer, "encode_arrays", without_x)
    Path("a.jsonl").write_text(lines(*({"text": text, "id": text} for text in "xaxxxxxxb")))
    assert preprocess("--input a.jsonl --output-prefix o --id-key id --append-eod") == 0
    found = [each[2:] for each in described("o_text_document")]
    assert found == [(2, "a"), (9, "b")]


@pytest.mark.parametrize(("flags", "is_resumed"), [("id --shuffle", True), ("url", False)])
def test_finished_shards_serve_only_the_same_id_key(flags, is_resumed, monkeypatch, capsys):
    monkeypatch.setattr(parts, "SMALLEST_PART_BYTES", 1)
    rows = {name: {"text": name, "id": f"id {name}", "url": f"url {name}"} for name in "ab"}
    Path("a.jsonl").write_text(lines(rows["a"]))
    Path("b.jsonl").write_text("broken")
    assert preprocess("--input a.jsonl b.jsonl --output-prefix o --id-key id") == 2
    Path("b.jsonl").write_text(lines(rows["b"]))
    assert preprocess(f"--input a.jsonl b.jsonl --output-prefix o --id-key {flags}") == 0
    assert ("resuming" in capsys.readouterr().err) == is_resumed
    expected = [(name, f"{name}.jsonl", 1, rows[name][flags.split()[0]]) for name in "ab"]
    assert sorted(described("o_text_document")) == expected


def make(name, count, flags=""):
    rows = ({"text": f"{name}{row}", "id": f"{name}-{row}"} for row in range(1, count + 1))
    Path(f"{name}.jsonl").write_text(lines(*rows))
    assert preprocess(f"--input {name}.jsonl --output-prefix data/{name} {flags}") == 0
    return [
        (f"{name}{row}", f"{name}.jsonl", row, f"{name}-{row}" if flags else None)
        for row in range(1, count + 1)
    ]


def test_merge_keeps_the_records_that_there_are():
    expected = make("a", 4) + make("b", 300, "--id-key id") + [(text,) for text in "wxyz"]
    write(Path("data/c"), [[letter] for letter in b"wxyz"])
    expected += make("d", 2, "--id-key id")
    assert main(["merge", "--input", *map(str, sorted(Path("data").iterdir())), *OUTPUT]) == 0
    assert described("all") == expected
    assert main(["merge", "--input", "data/c", *OUTPUT]) == 0
    assert described("all") == [(text,) for text in "wxyz"]
    assert not Path("all.provenance").exists()


def test_repair_leaves_no_record_of_the_file_that_it_replaces():
    make("a", 1)
    assert main(["merge", "--input", "data", *OUTPUT]) == 0
    write_by_hand(Path("old"), [1], [0], [0, 1])
    np.array([5, 9], "<u2").tofile("old.bin")
    assert main(["repair", "--input", "old", *OUTPUT]) == 0
    assert IndexedFile("all").origin(0) is None


def test_a_record_that_another_tool_left_behind_is_refused(capsys):
    make("a", 3)
    write(Path("other"), [list(text) for text in (b"a2", b"a1", b"a3")])
    shutil.copy("other.bin", "data/a_text_document.bin")
    file = IndexedFile("data/a_text_document")  # Training does not need the record.
    with pytest.raises(UserError, match="describes other documents"):
        file.origin(0)
    assert main(["merge", "--input", "data", *OUTPUT]) == 2
    assert "delete this file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda raw: raw[:-1], "truncated"),
        (lambda raw: b"", "truncated"),
        (lambda raw: raw[:8] + b"\2" + raw[9:], "newer"),
        (lambda raw: raw[:72] + b"\5" + raw[73:], "damaged"),
        (lambda raw: raw.replace(b'"a-1"', b'"a-1 '), "damaged"),
    ],
)
def test_damage_is_refused(change, message):
    make("a", 2, "--id-key id")
    path = Path("data/a_text_document.provenance")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        IndexedFile("data/a_text_document").origin(0)


def test_version_1_as_it_is_stored():
    write(Path("a"), [[1], [2]])
    Path("a.provenance").write_bytes(bytes.fromhex(VERSION_1))
    file = IndexedFile("a")
    assert [file.origin(0), file.origin(1)] == [("/x", 300, 7), ("/y", 1, None)]


VERSION_1 = (
    "4d4c495445535243 0100000000000000 176add0ccae2c710d9ce3d48eda3e676"
    "0200000000000000 0200000000000000 2c01000000000000 0100000000000000 0400000000000000"
    "0001 2c010100 0101 37 0204 2f782f79"
)


def test_raw_training_text_has_a_record_and_an_entry_without_one_still_serves():
    Path("a.jsonl").write_text(lines({"q": "1", "a": ""}, {"q": "2", "a": "3"}))
    arguments = (["a.jsonl"], ByteTokenizer(), "cache", ReadingConfig(json_keys=("q", "a")))
    prefix = tokenize_cached(*arguments)
    assert [each[1:3] for each in described(prefix)] == [("a.jsonl", row) for row in (1, 2, 2)]
    prefix.with_suffix(".provenance").unlink()
    assert tokenize_cached(*arguments) == prefix and IndexedFile(prefix).origin(0) is None
