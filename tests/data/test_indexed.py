import contextlib
import errno
import itertools
import json
import os
import shutil
import struct
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from megatron_lite import UserError, main
from megatron_lite.data.indexed import file as indexed
from megatron_lite.data.indexed import index
from megatron_lite.data.indexed.file import IndexedFile, IndexedWriter, Sidecar, beside, token_dtype
from megatron_lite.tokenizer import ByteTokenizer, add_tokens
from tests.data.numbered import open_flags

BYTES = Sidecar.of(ByteTokenizer(), add_bos=False, append_eod=True)


def write(prefix, documents, dtype=np.uint16, sidecar=None):
    with IndexedWriter(prefix, dtype, sidecar) as writer:
        for document in documents:
            writer.add_document(document)
    return prefix


def read(prefix):
    file = IndexedFile(prefix)
    starts = [file.document_start(index) for index in range(file.document_count + 1)]
    return [file.tokens(*starts[at : at + 2]).tolist() for at in range(file.document_count)]


def pair(prefix):
    return [beside(prefix, suffix).read_bytes() for suffix in (".bin", ".idx")]


def write_by_hand(prefix, lengths, starts, boundaries):
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(lengths), len(boundaries))
    arrays = [np.array(lengths, "<i4"), np.array(starts, "<i8"), np.array(boundaries, "<i8")]
    beside(prefix, ".idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))


def test_round_trip_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(indexed, "_CHUNK", 3)
    documents = [list(range(size)) for size in (0, 5, 1, 0, 9, 2, 2, 7, 0)]
    assert read(write(tmp_path / "v1.7", documents)) == documents
    assert sorted(path.name for path in tmp_path.iterdir()) == ["v1.7.bin", "v1.7.idx"]
    assert read(write(tmp_path / "none", [])) == []
    assert (token_dtype(65499), token_dtype(65500)) == (np.uint16, np.int32)


@pytest.mark.parametrize("name", ["nvidia-eod", "nvidia-0.12-eod", "alcf-noeod"])
def test_megatrons_files_are_read_and_written_again_byte_for_byte(name, reference_data, tmp_path):
    source = reference_data / f"megatron/indexed/{name}_text_document"
    assert len(read(source)) == 20
    assert pair(write(tmp_path / "copy", read(source))) == pair(source)


def test_offsets_beyond_32_bits(tmp_path):
    most = 2**31 - 1
    write_by_hand(tmp_path / "big", [most] * 3 + [2], [2 * most * n for n in range(4)], range(5))
    with open(tmp_path / "big.bin", "wb") as file:  # sparse
        file.seek(6 * most)
        file.write(np.array([7, 8], "<u2").tobytes())
    file = IndexedFile(tmp_path / "big")
    assert (file.sequence(3).tolist(), file.document_start(3)) == ([7, 8], 3 * most)
    with IndexedWriter(tmp_path / "written", np.uint16) as writer:
        writer.add_index(file.lengths, file.index.boundaries())
        writer.token_count = file.token_count  # in place of writing 12 GB
    assert (tmp_path / "written.idx").read_bytes() == (tmp_path / "big.idx").read_bytes()


def test_a_failed_write_leaves_the_old_pair(tmp_path):
    prefix = write(tmp_path / "a", [[1]], sidecar=BYTES)
    with pytest.raises(ValueError, match="do not fit"):
        write(prefix, [[2], [70000]])
    assert read(prefix) == [[1]] and len(list(tmp_path.iterdir())) == 3
    assert IndexedFile(write(prefix, [[3]])).sidecar is None


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda raw: raw[:-2], "a.bin is truncated: it has 8 bytes .* 10"),
        (".bin", lambda raw: raw + bytes(20), "does not belong to its index"),
        (".idx", lambda raw: raw[:-1], "a.idx is truncated"),
        (".idx", lambda raw: b"", "not a Megatron index"),
        (".idx", lambda raw: raw + bytes(2), "multimodal"),
        (".idx", lambda raw: raw[:17] + b"\7" + raw[18:], "does not hold token ids"),
        (".meta.json", lambda raw: raw[:20], "damaged"),
        (".meta.json", lambda raw: json.dumps({"version": 99}).encode(), "newer"),
        (".meta.json", lambda raw: raw.replace(b'"tokens": 5', b'"tokens": 6'), "another tool"),
    ],
)
def test_damage_is_refused(suffix, change, message, tmp_path):
    prefix = write(tmp_path / "a", [[1, 2], [3, 4, 5]], sidecar=BYTES)
    beside(prefix, suffix).write_bytes(change(beside(prefix, suffix).read_bytes()))
    with pytest.raises(UserError, match=message):
        IndexedFile(prefix)


def test_another_tokenizer_is_refused(tmp_path):
    file = IndexedFile(write(tmp_path / "a", [[1]], sidecar=BYTES))
    file.check_tokenizer(ByteTokenizer())
    with pytest.raises(UserError, match="another tokenizer: ByteTokenizer"):
        file.check_tokenizer(add_tokens(ByteTokenizer(), ["new"]))


def run(command, source, output, *flags):
    return main([command, "--input", str(source), "--output-prefix", str(output), *flags])


def test_the_forks_misaligned_index_is_refused_and_repaired(reference_data, tmp_path):
    folder = reference_data / "megatron/indexed"
    with pytest.raises(UserError, match=r"misaligned.*megatron-lite repair --input"):
        IndexedFile(folder / "alcf-eod_text_document")
    assert run("repair", folder / "alcf-eod_text_document.idx", tmp_path / "mended") == 0
    assert pair(tmp_path / "mended") == pair(folder / "nvidia-eod_text_document")


def test_repair_adds_to_a_documents_last_sentence_and_checks_the_ends(tmp_path, capsys):
    source, output = tmp_path / "a", tmp_path / "b"
    write_by_hand(source, [1, 2, 1], [0, 2, 6], [0, 2, 2, 3])
    np.array([5, 6, 7, 9, 8, 9], "<u2").tofile(tmp_path / "a.bin")
    assert run("repair", source, output) == 0
    assert read(output) == [[5, 6, 7, 9], [], [8, 9]]
    assert run("repair", output, tmp_path / "c") == 2
    assert "needs no repair" in capsys.readouterr().err
    np.arange(6, dtype="<u2").tofile(tmp_path / "a.bin")
    assert run("repair", source, output, "--overwrite") == 2
    assert "cannot be repaired" in capsys.readouterr().err


def test_the_older_format_is_converted(tmp_path):
    numbers = [1, 4, 4, 2, 2, 3, *(0, 1, 2), *(0, 2, 3), *(2, 1), *(0, 1, 2)]
    (tmp_path / "old.idx").write_bytes(b"TNTIDX\0\0" + np.array(numbers, "<i8").tobytes())
    np.array([7, 70000, 9], "<i4").tofile(tmp_path / "old.bin")
    with pytest.raises(UserError, match="older format"):
        IndexedFile(tmp_path / "old")
    assert run("repair", tmp_path / "old", tmp_path / "new") == 0
    assert read(tmp_path / "new") == [[7, 70000], [9]]


def test_merge_joins_a_folder_in_name_order_and_widens(tmp_path):
    write(tmp_path / "b", [[70000], []], np.int32, BYTES)
    write(tmp_path / "a", [[1, 2], [3]], np.uint16, BYTES)
    assert run("merge", tmp_path, tmp_path / "all") == 0
    assert run("merge", tmp_path, tmp_path / "all") == 2
    assert run("merge", tmp_path, tmp_path / "all", "--overwrite") == 0  # It is not its own input.
    assert read(tmp_path / "all") == [[1, 2], [3], [70000], []]
    assert IndexedFile(tmp_path / "all").sidecar == BYTES
    assert run("merge", tmp_path / "b.bin", tmp_path / "ba", "--input", str(tmp_path / "a")) == 0
    assert read(tmp_path / "ba") == [[70000], [], [1, 2], [3]]


def test_merge_takes_a_file_without_a_sidecar_only_if_it_ends_like_the_others(tmp_path, capsys):
    write(tmp_path / "a", [[1, BYTES.eod_id]], sidecar=BYTES)
    write(tmp_path / "b", [[2]])
    assert run("merge", tmp_path, tmp_path / "all") == 2
    assert "b does not end in the EOD token" in capsys.readouterr().err
    write(tmp_path / "b", [[2, BYTES.eod_id]])
    assert run("merge", tmp_path, tmp_path / "all") == 0
    assert IndexedFile(tmp_path / "all").sidecar == BYTES


def test_merge_says_that_a_repeated_file_goes_in_once(tmp_path, caplog):
    source = write(tmp_path / "a", [[1]])
    assert run("merge", source, tmp_path / "all", "--input", str(source)) == 0
    assert read(tmp_path / "all") == [[1]] and "merged once" in caplog.text


def test_merge_takes_globs_quoted_or_not(tmp_path):
    write(tmp_path / "a_document", [[1]], sidecar=BYTES)
    write(tmp_path / "b_document", [[2]], sidecar=BYTES)
    for name, words in {"x": sorted(tmp_path.iterdir()), "y": [tmp_path / "*_document"]}.items():
        output = tmp_path / name
        assert main(["merge", "--input", *map(str, words), "--output-prefix", str(output)]) == 0
        assert read(output) == [[1], [2]]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (Sidecar("f00", "other", 257, None, 256), "different tokenizers"),
        (Sidecar.of(ByteTokenizer(), add_bos=False, append_eod=False), "--append-eod"),
        (None, "c.idx does not exist"),
    ],
)
def test_merge_refusals(other, message, tmp_path, capsys):
    write(tmp_path / "a", [[1]], sidecar=BYTES)
    write(tmp_path / "b", [[1]], sidecar=other)
    if other is None:
        shutil.copy(tmp_path / "a.bin", tmp_path / "c.bin")
    assert run("merge", tmp_path, tmp_path / "all") == 2
    assert message in capsys.readouterr().err and not list(tmp_path.glob("*all*"))


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failure_at_any_point_of_an_overwrite_leaves_the_old_files(step, tmp_path, monkeypatch):
    prefix = write(tmp_path / "a", [[1]], sidecar=BYTES)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    real = getattr(os, step)
    for failing in itertools.count():
        calls = itertools.count()

        def fail_once(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        monkeypatch.setattr(os, step, fail_once)
        try:
            write(prefix, [[2, 3]], sidecar=BYTES)
            break
        except OSError as error:
            assert error.filename == f"{prefix}.bin"
            assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert failing >= 3 and read(prefix) == [[2, 3]] and set(tmp_path.iterdir()) == set(before)


@pytest.mark.parametrize("output", ["a", "b", "link"])
def test_merge_never_replaces_one_of_its_shards(output, tmp_path, capsys):
    shards = [write(tmp_path / name, [[number]]) for number, name in enumerate("ab")]
    for suffix in (".bin", ".idx"):
        beside(tmp_path / "link", suffix).symlink_to(beside(shards[0], suffix))
    assert run("merge", tmp_path / "[ab]", tmp_path / output, "--overwrite") == 2
    assert "both an input" in capsys.readouterr().err
    assert [read(shard) for shard in shards] == [[[0]], [[1]]]


def test_a_second_merge_into_the_folder_doubles_nothing(tmp_path):
    documents = []
    for number, name in enumerate("mno"):
        documents += read(write(tmp_path / name, [[number, 7], [], [number]]))
        for output in ("all", f"z{number}"):
            assert run("merge", tmp_path, tmp_path / output, "--overwrite") == 0
            assert read(tmp_path / output) == documents


@pytest.mark.parametrize("deleted", ["a", "b", "ab"])
def test_a_merged_file_that_is_the_only_copy_of_a_shard_is_kept(deleted, tmp_path):
    for number, name in enumerate("ab"):
        write(tmp_path / name, [[number]])
    assert run("merge", tmp_path, tmp_path / "all") == 0
    write(tmp_path / "c", [[2]])
    for path in tmp_path.glob(f"[{deleted}].*"):
        path.unlink()
    assert run("merge", tmp_path, tmp_path / "all", "--overwrite") == 2
    assert read(tmp_path / "all") == [[0], [1]]
    assert run("merge", tmp_path, tmp_path / "more") == (0 if deleted == "ab" else 2)


@pytest.mark.parametrize("command", ["merge", "repair"])
def test_another_kind_of_file_is_never_replaced(command, tmp_path, capsys):
    (tmp_path / "pytorch_model.bin").write_text("weights")
    source = write(tmp_path / "a", [[1]])
    assert run(command, source, tmp_path / "pytorch_model", "--overwrite") == 2
    assert "never replaced" in capsys.readouterr().err
    assert (tmp_path / "pytorch_model.bin").read_text() == "weights"


@pytest.mark.parametrize("table", [[], [0], [0, 2]])
def test_sequences_beyond_a_short_document_table_are_documents(table, tmp_path):
    write_by_hand(tmp_path / "a", [1, 2, 1, 2], [0, 2, 6, 8], table)
    np.arange(6, dtype="<u2").tofile(tmp_path / "a.bin")
    expected = [[0, 1, 2]] if table[1:] else [[0], [1, 2]]
    assert read(tmp_path / "a") == [*expected, [3], [4, 5]]
    assert run("merge", tmp_path / "a", tmp_path / "b") == 0
    assert pair(tmp_path / "b")[0] == pair(tmp_path / "a")[0]
    assert read(tmp_path / "b") == read(tmp_path / "a")


def test_what_an_older_merge_tool_left(reference_data):
    assert len(read(reference_data / "inputs/merged-without-documents")) == 40


@pytest.mark.parametrize("value", [-5, 1, 2**62])
@pytest.mark.parametrize(
    ("array", "place"), [(0, 8), (1, 0), (1, 8), (1, 9), (2, 0), (2, 8), (2, 10)]
)
def test_a_corrupt_entry_is_named_by_every_command(array, place, value, tmp_path, capsys):
    arrays = [[10] * 10, list(range(0, 200, 20)), list(range(11))]
    arrays[array][place] = min(value, 2**31 - 1) if array == 0 else value
    prefix = tmp_path / "a"
    write_by_hand(prefix, *arrays)
    np.ones(100, "<u2").tofile(tmp_path / "a.bin")
    with pytest.raises(UserError, match=r"a\.idx is damaged"):
        open_flags(data_path=[str(prefix)], split="8,2")
    assert main(["inspect", str(prefix)]) == run("merge", prefix, tmp_path / "b") == 2
    assert capsys.readouterr().err.count("a.idx is damaged") == 2


@given(st.integers(1, 2), st.integers(1, 59), st.integers(-9, 700), st.integers(0, 290))
def test_a_large_index_is_checked_wherever_it_is_used(array, place, value, start):
    arrays = [[5] * 60, list(range(0, 600, 10)), list(range(61))]
    # A boundary that is still in order is another valid table.
    assume(abs(arrays[array][place] - value) > 1)
    arrays[array][place] = value
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(index, "_BLOCK", 4):
        write_by_hand(Path(folder, "a"), *arrays)
        with pytest.raises(UserError, match="damaged"):
            index.Index(Path(folder, "a")).check()
        with contextlib.suppress(UserError):
            found = index.Index(Path(folder, "a")).documents_from(start, start + 12)[1]
            assert found == [at for at in range(start, start + 12) if at % 5 == 0 and at < 300]
