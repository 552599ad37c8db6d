import json
import shutil
import struct

import numpy as np
import pytest

from megatron_lite import UserError, main
from megatron_lite.data import indexed
from megatron_lite.data.indexed import IndexedFile, IndexedWriter, Sidecar, beside, token_dtype
from megatron_lite.tokenizer import ByteTokenizer, add_tokens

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
        writer.add_index(file.lengths, file.boundaries)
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
        (".meta.json", lambda raw: json.dumps({"version": 2}).encode(), "newer"),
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
