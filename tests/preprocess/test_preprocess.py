import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import sentencepiece

from megatron_lite import main
from megatron_lite.data.indexed.file import IndexedFile, beside
from megatron_lite.preprocess import parts, workers
from megatron_lite.tokenizer import ByteTokenizer
from tests.tokenizer.samples import (
    CONTROLS,
    PARAGRAPHS,
    load_model,
    odd_texts,
    our_model,
    write_jsonl,
)

BYTES = ["--tokenizer-type", "ByteTokenizer"]


def arguments(source, prefix, *flags):
    return ["preprocess", "--input", str(source), "--output-prefix", str(prefix), *map(str, flags)]


def preprocess(source, prefix, *flags):
    return main(arguments(source, prefix, *flags))


def sequences(prefix, key="text"):
    file = IndexedFile(beside(prefix, f"_{key}_document"))
    return [file.sequence(index).tolist() for index in range(file.sequence_count)]


def texts(prefix, key="text"):
    return [ByteTokenizer().decode(ids) for ids in sequences(prefix, key)]


def files(prefix):
    return [path.read_bytes() for path in sorted(prefix.parent.glob(f"{prefix.name}_*"))]


@pytest.fixture
def model(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(our_model())
    return tmp_path / "tokenizer.model"


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(parts, "SMALLEST_PART_BYTES", 1)
    monkeypatch.setattr(workers, "BATCH_LETTERS", 3000)


def test_the_reference_inputs(reference_data, tmp_path, capsys):
    inputs, model = reference_data / "inputs", reference_data / "llama2-tokenizer.model"
    flags = ["--tokenizer-type", "Llama2Tokenizer", "--tokenizer-model", model, "--append-eod"]
    assert preprocess(inputs / "text-odd-values.jsonl", tmp_path / "odd", *flags) == 0
    expected = ["first", "two parts", "1984", "line\u2028separator and\x85next"]
    expected += ["half an emoji \ufffd here", "<s>struck out</s> in HTML", "last"]
    reference = sentencepiece.SentencePieceProcessor(str(model))
    assert sequences(tmp_path / "odd") == reference.encode(expected, add_bos=True, add_eos=True)
    summary = capsys.readouterr().out
    assert all(x in summary for x in ("7 documents", "3 empty texts", "surrogates in 1 text;"))

    broken, output = inputs / "text-broken-line-3.jsonl", tmp_path / "broken/b"
    assert preprocess(broken, output, *BYTES) == 2
    assert f"{broken}, line 3" in capsys.readouterr().err
    assert not list(output.parent.iterdir())
    assert preprocess(broken, output, *BYTES, "--on-bad-line", "skip") == 0
    assert texts(output) == ["one", "two", "four"] and "1 bad line " in capsys.readouterr().out

    for policy in ("stop", "skip"):
        other = inputs / "text-other-key.jsonl"
        assert preprocess(other, tmp_path / "other", *BYTES, "--on-bad-line", policy) == 2
        assert "'content', 'id'. Name yours with --json-keys" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("nvidia-eod", ["GPTSentencePieceTokenizer", "--append-eod"]),
        ("nvidia-eod", ["Llama2Tokenizer", "--append-eod", "--no-add-bos"]),
        ("alcf-noeod", ["GPTSentencePieceTokenizer"]),
    ],
)
def test_we_write_what_megatron_wrote(name, flags, reference_data, tmp_path, as_if_large):
    folder = reference_data / "megatron/indexed"
    flags = [
        "--tokenizer-model",
        reference_data / "llama2-tokenizer.model",
        "--tokenizer-type",
        *flags,
    ]
    assert preprocess(folder / "sample.jsonl", tmp_path / "a", *flags) == 0
    assert files(tmp_path / "a")[0] == (folder / f"{name}_text_document.bin").read_bytes()
    assert sequences(tmp_path / "a") == sequences(folder / name)


def test_any_number_of_workers_gives_sentencepieces_ids(tmp_path, model, as_if_large, capsys):
    corpus = [text for text in PARAGRAPHS + odd_texts(more=CONTROLS) if text.strip()]
    for number in range(3):
        write_jsonl(tmp_path / f"in/{number}.jsonl", corpus[number * 400 : number * 400 + 400])
    flags = ["--tokenizer-type", "GPTSentencePieceTokenizer", "--tokenizer-model", model]
    flags += ["--add-bos", "--append-eod"]
    for name, count in {"a": 1, "b": 3}.items():
        assert preprocess(tmp_path / "in", tmp_path / name, *flags, "--workers", count) == 0
    assert files(tmp_path / "a") == files(tmp_path / "b")
    reference = sentencepiece.SentencePieceProcessor(str(model))
    assert sequences(tmp_path / "a") == reference.encode(corpus[:1200], add_bos=True, add_eos=True)
    sidecar = IndexedFile(tmp_path / "a_text_document").sidecar
    assert (sidecar.bos_id, sidecar.eod_id, sidecar.vocab_size) == (1, 2, 600)


def test_each_key_gets_its_own_pair(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"q": "1", "a": "2"}\n{"q": "3", "a": null}\n')
    assert preprocess(tmp_path / "a.jsonl", tmp_path / "o", *BYTES, "--json-keys", "q", "a") == 0
    assert (texts(tmp_path / "o", "q"), texts(tmp_path / "o", "a")) == (["1", "3"], ["2"])


def test_finished_shards_are_kept_only_while_they_are_right(tmp_path, as_if_large, capsys):
    source, output = tmp_path / "in", tmp_path / "o"
    for name in "abc":
        write_jsonl(source / f"{name}.jsonl", [name])
    (source / "d.jsonl").write_text("broken")
    assert preprocess(source, output, *BYTES, "--append-eod") == 2
    assert preprocess(source, output, *BYTES) == 2
    assert "resuming" not in capsys.readouterr().err  # The settings differ.
    write_jsonl(source / "d.jsonl", ["d"])
    write_jsonl(source / "b.jsonl", ["changed"])
    assert preprocess(source, output, *BYTES) == 0
    assert "resuming with 2 of 4 shards" in capsys.readouterr().err
    assert sequences(output) == [list(word) for word in (b"a", b"changed", b"c", b"d")]


@pytest.mark.parametrize("limit", ["64", "8"])
def test_following_an_errors_advice_keeps_the_finished_shards(limit, tmp_path, as_if_large, capsys):
    source, output = tmp_path / "in", tmp_path / "o"
    write_jsonl(source / "a.jsonl", ["a"])
    (source / "b.jsonl").write_text('{"text": "b"}\nbroken')
    assert preprocess(source, output, *BYTES, "--max-record-mb", limit) == 2
    assert preprocess(source, output, *BYTES, "--on-bad-line", "skip") == 0
    assert "resuming with 1 of 2 shards" in capsys.readouterr().err
    assert texts(output) == ["a", "b"]


@pytest.mark.parametrize("stricter", [[], ["--on-bad-line", "skip", "--max-record-mb", "9"]])
def test_stricter_flags_read_a_finished_shard_again(stricter, tmp_path, as_if_large, capsys):
    source, output = tmp_path / "in", tmp_path / "o"
    write_jsonl(source / "a.jsonl", ["a"] if stricter else ["a", True])
    (source / "b.json").write_text("[{")
    assert preprocess(source, output, *BYTES, "--on-bad-line", "skip") == 2
    assert preprocess(source, output, *BYTES, *stricter) == 2
    assert "resuming" not in capsys.readouterr().err


KILLED_AT = """
import os, sys
from megatron_lite import main
from megatron_lite.preprocess import parts
parts.SMALLEST_PART_BYTES = 1
owner = parts.PartWriter if sys.argv[1] == "append" else parts.Result
original, calls = getattr(owner, sys.argv[1]), []
def dying(*arguments):
    calls.append(original(*arguments))
    if len(calls) == 3:
        os.kill(os.getpid(), 9)
    return calls[-1]
setattr(owner, sys.argv[1], dying)
main(sys.argv[2:])
"""


@pytest.mark.parametrize(("moment", "done"), [("append", 2), ("documents", 4)])
def test_a_killed_job_goes_on(moment, done, tmp_path, as_if_large, capsys):
    for number in range(4):
        write_jsonl(tmp_path / f"in/{number}.jsonl", [str(number), ""])
    words = arguments(tmp_path / "in", tmp_path / "out/o", *BYTES)
    killed = subprocess.run([sys.executable, "-c", KILLED_AT, moment, *words])
    assert killed.returncode == -signal.SIGKILL
    assert not [*tmp_path.rglob("*.idx"), *tmp_path.rglob("*.bin")]
    assert main(words) == 0
    said = capsys.readouterr()
    assert f"{done} of 4 shards" in said.err and "4 empty texts" in said.out
    assert texts(tmp_path / "out/o") == list("0123")
    assert len(list((tmp_path / "out").iterdir())) == 4


def test_output_is_replaced_only_when_asked(tmp_path, capsys):
    source, output = write_jsonl(tmp_path / "a.jsonl", ["old"]).parent, tmp_path / "o"
    assert preprocess(source, output, *BYTES) == preprocess(source, output, *BYTES) == 0
    assert "already made" in capsys.readouterr().out
    write_jsonl(tmp_path / "a.jsonl", ["newer"])
    assert preprocess(source, output, *BYTES) == 2 and texts(output) == ["old"]
    assert preprocess(source, output, *BYTES, "--overwrite") == 0 and texts(output) == ["newer"]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--split-sentences"], 2, "--split-sentences is not supported"),
        (["--dataset-impl", "lazy"], 2, "--dataset-impl lazy"),
        (["--seed", "1"], 2, "--seed chooses the order of --shuffle"),
        (["--id-key", "di"], 2, "keys found are 'text'"),
        (["--add-bos"], 2, "has no BOS"),
        (["--json-keys", "text", "text"], 2, "given once"),
        (["--max-record-mb", "0.001"], 2, "limit of 0.001 MB. Raise --max-record-mb"),
        (["--partitions", "2", "--dataset-impl", "mmap"], 0, "--partitions has no effect"),
        (["--seq-length", "8", "--keep-newlines"], 0, "--keep-newlines has no effect"),
        (["--log-interval", "1"], 0, "1 document, 2,000 tokens, 100% of the input"),
    ],
)
def test_flags(flags, status, message, tmp_path, capsys):
    source = write_jsonl(tmp_path / "a.jsonl", ["x" * 2000])
    assert preprocess(source, tmp_path / "o", *BYTES, *flags) == status
    assert message in capsys.readouterr().err


def test_reference_inputs_that_are_easily_misread(reference_data, tmp_path, capsys):
    def run(name, *flags):
        status = preprocess(reference_data / "inputs" / name, tmp_path / "o", "--overwrite", *flags)
        return capsys.readouterr().err if status else texts(tmp_path / "o")

    stories = ["A fox found a hat.\n", "A hen found a bell.\n", "The end.\n"]
    assert run("text-with-separators.txt", *BYTES) == stories
    whole = "<|endoftext|>\n".join(stories)
    assert run("text-with-separators.txt", *BYTES, "--document-separator", "none") == [whole]
    assert len(run("text-with-separators.txt", *BYTES, "--document-separator", "bell.")) == 2
    assert "visible text" in run("text-with-separators.txt", *BYTES, "--document-separator", " ")
    assert len(run("splits", *BYTES)) == 10
    assert "leaving out 2 files of a validation or test split" in capsys.readouterr().err
    assert "b.jsonl.zst is truncated" in run("dataset-cut-shard", *BYTES)
    assert run("big-integer.jsonl", *BYTES) == ["15511210043330985984000000"]
    with tarfile.open(reference_data / "inputs/archive.txt.gz") as tar:
        assert run("archive.txt.gz", *BYTES) == [tar.extractfile(x).read().decode() for x in tar]

    ids = ["--json-keys", "input_ids"]
    assert "already tokenized" in run("token-ids.jsonl", *BYTES, *ids)
    run("token-ids.jsonl", "--tokenizer-type", "NullTokenizer", "--vocab-size", 32000, *ids)
    assert sequences(tmp_path / "o", "input_ids")[1] == [319, 19061, 1476, 263, 3056, 29889]


def test_the_separator_is_the_end_token_of_the_tokenizer_in_use(tmp_path, model):
    (tmp_path / "a.txt").write_text("one</s>\ntwo<|endoftext|>\nthree")
    assert preprocess(tmp_path / "a.txt", tmp_path / "o", "--tokenizer-model", model) == 0
    reference = sentencepiece.SentencePieceProcessor(str(model))
    expected = reference.encode(["one", "two<|endoftext|>\nthree"], add_bos=True)
    assert sequences(tmp_path / "o") == expected


def test_train_tokenizer_learns_no_separator(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{text}\n@@@@\n" for text in PARAGRAPHS[:100]))
    words = ["train-tokenizer", "--input", str(tmp_path / "a.txt"), "--vocab-size", "400"]
    for name, flags in {"a.model": [], "b.model": ["--document-separator", "@@@@"]}.items():
        assert main([*words, "--output", str(tmp_path / name), *flags]) == 0
        pieces = load_model(tmp_path, (tmp_path / name).read_bytes()).pieces()
        assert ("@@" in pieces) == (not flags)


@pytest.mark.parametrize("name", ["a.jsonl", "new.jsonl"])
def test_rows_that_are_added_meanwhile_are_not_missed(
    name, tmp_path, as_if_large, monkeypatch, capsys
):
    for letter in "ab":
        write_jsonl(tmp_path / f"in/{letter}.jsonl", [letter])
    finish = parts.PartWriter.finish

    def add_a_row(writer, counts):
        finish(writer, counts)
        if writer.part.shards[0].name == "b.jsonl":
            with (tmp_path / "in" / name).open("a") as file:
                file.write('\n{"text": "late"}')

    with monkeypatch.context() as patch:
        patch.setattr(parts.PartWriter, "finish", add_a_row)
        assert preprocess(tmp_path / "in", tmp_path / "o", *BYTES) == 2
    assert f"changed while it was read: {tmp_path}/in/{name}" in capsys.readouterr().err
    assert not files(tmp_path / "o")
    assert preprocess(tmp_path / "in", tmp_path / "o", *BYTES) == 0
    assert sorted(texts(tmp_path / "o")) == ["a", "b", "late"]
    assert "resuming" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".bin", ".idx", ".meta.json", ".provenance"])
def test_no_input_and_no_foreign_file_is_replaced(suffix, tmp_path, capsys):
    source, other = write_jsonl(tmp_path / "a.jsonl", ["a"]), tmp_path / f"o_text_document{suffix}"
    other.write_text("notes")
    assert preprocess(source, tmp_path / "o", *BYTES, "--overwrite") == 2
    assert "never replaced" in capsys.readouterr().err and other.read_text() == "notes"
    other.unlink()
    other.symlink_to(source)
    assert preprocess(source, tmp_path / "o", *BYTES, "--overwrite") == 2
    assert "both an input" in capsys.readouterr().err


def test_a_terminal_gets_a_bar(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert preprocess(write_jsonl(tmp_path / "a.jsonl", ["x"]), tmp_path / "o", *BYTES) == 0
    assert "\u2501" in capsys.readouterr().err


def test_a_large_vocabulary_is_stored_as_int32(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["1 69999"])
    flags = ["--tokenizer-type", "NullTokenizer", "--vocab-size", 70000, "--append-eod"]
    assert preprocess(source, tmp_path / "o", *flags) == 0
    assert sequences(tmp_path / "o") == [[1, 69999, 70000]]


def test_torch_is_never_imported(tmp_path, model):
    import datasets

    datasets.Dataset.from_list([{"text": "so it is"}]).save_to_disk(tmp_path / "set")
    load_model(tmp_path, our_model()).save_hf(tmp_path / "hf")
    script = f"""
import sys
from megatron_lite import main
for name in ("tokenizer.model", "hf"):
    assert main({arguments("set", "o", "--overwrite", "--tokenizer-model")} + [name]) == 0
assert not {{"torch", "deepspeed", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    reference = sentencepiece.SentencePieceProcessor(str(model))
    assert sequences(tmp_path / "o") == [reference.encode("so it is", add_bos=True)]


@pytest.mark.parametrize("order", [[], pytest.param(["--shuffle"], marks=pytest.mark.slow)])
def test_under_mpiexec(order, tmp_path):
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
    if mpiexec is None:
        pytest.skip("the mpich package is not installed")
    for number in range(3):
        write_jsonl(tmp_path / f"in/{number}.jsonl", [str(number) * 100_000] * (3 + number))
    words = arguments(tmp_path / "in", tmp_path / "mpi", *BYTES, "--log-interval", 1)
    words += order
    command = [mpiexec, "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "2"]
    command += [sys.executable, "-m", "megatron_lite", *words]
    settings = {"capture_output": True, "text": True, "timeout": 120}

    (tmp_path / "in/3.jsonl").write_text("broken")
    failed = subprocess.run(command, **settings)
    assert failed.returncode == 2 and "3.jsonl, line 1" in failed.stderr
    assert "rank 0: 3 documents" in failed.stderr and "rank 1: 3 documents" in failed.stderr
    write_jsonl(tmp_path / "in/3.jsonl", ["mended"])
    finished = subprocess.run(command, **settings)
    assert finished.returncode == 0 and "3 of 4 shards" in finished.stderr
    assert preprocess(tmp_path / "in", tmp_path / "alone", *BYTES, *order) == 0
    assert files(tmp_path / "mpi") == files(tmp_path / "alone")
