import io
import json
import shutil
import sys
from pathlib import Path

import pytest

from megatron_lite import main
from megatron_lite.config.options import build, flatten
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.history import Outcome
from megatron_lite.data.indexed.file import IndexedWriter, Sidecar
from megatron_lite.datasets import open_datasets
from megatron_lite.formats.checkpoint.format import Manifest
from megatron_lite.formats.checkpoint.writer import CheckpointDraft
from megatron_lite.formats.source import Progress
from megatron_lite.tokenizer import ByteTokenizer
from tests.data.numbered import places, write_numbered

TEXTS = ["first", "second \x1b[2J document", "third", "fourth"]
FLAGS = "--data-path 1 a web 2 b code --seq-length 4 --global-batch-size 6"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate("abc"):
        write_numbered(tmp_path / name, number, [10] * 100)
    tokenizer = ByteTokenizer()
    sidecar = Sidecar.of(tokenizer, add_bos=False, append_eod=True)
    with IndexedWriter("words_text_document", "<u2", sidecar) as writer:
        for text in TEXTS:
            writer.add_document([*tokenizer.encode(text), tokenizer.eod_id])


@pytest.fixture
def inspect(capsys):
    def run(words, status=0):
        assert main(["inspect", *words.split()]) == status
        out, err = capsys.readouterr()
        if status:
            return err
        return [json.loads(line) for line in out.splitlines()] if "--json" in words else out

    return run


def step_places(inspect, words):
    rows = inspect(f"{words} --json")
    return [("abc".index(Path(row["file"]).name), row["offset"]) for row in rows]


def train(steps, progress=None, save=True, **values):
    """Read batches as the loop does, and save the place. Returns what each step read."""
    config = build(TrainConfig, {"seq_length": 4, "seed": 5} | values)
    stream = open_datasets(config, None, tokens_needed=None).train
    progress = progress or Progress()
    consumed, history, read = progress.consumed_samples, progress.history, []
    if consumed:
        stream = stream.resume(progress.data, consumed)
    for step in range(progress.iteration + 1, progress.iteration + steps + 1):
        size = config.batch.size_at(consumed)
        history = history.after(step, consumed, size, Outcome.TRAINED)
        read.append(places(stream, range(consumed, consumed + size)))
        consumed += size
    progress = Progress(step, consumed, data=stream.state(consumed), history=history)
    if save:
        with CheckpointDraft.begin(Path("run"), progress.iteration) as draft:
            draft.commit(Manifest(flatten(config), progress, {"w": [2, 3]}))
    return read, progress


def test_a_file(inspect):
    [report] = inspect("words_text_document.idx --json")
    assert (report["documents"], report["tokens"], report["dtype"]) == (4, 40, "uint16")
    assert report["sequence_length"] == {"min": 6, "median": 6, "mean": 10, "max": 21}
    assert [excerpt["text"] for excerpt in report["excerpts"]] == TEXTS[:3]
    shown = inspect("words_text_document --first-document 1 --documents 1 --max-tokens 12")
    assert "second \\x1b[2J  [...]" in shown and "first" not in shown and "third" not in shown
    assert "10 11 12" in inspect("a") and "--tokenizer-model" in inspect("a")


def test_a_file_that_megatron_wrote(inspect, reference_data):
    folder = reference_data / "megatron"
    tokenizer = f"--tokenizer-model {reference_data}/llama2-tokenizer.model"
    [report] = inspect(f"{folder}/indexed/nvidia-eod_text_document {tokenizer} --json")
    first_row = (folder / "indexed/sample.jsonl").read_text().splitlines()[0]
    assert report["excerpts"][0]["text"] == json.loads(first_row)["text"]
    assert "repair" in inspect(f"{folder}/indexed/alcf-eod_text_document", 2)
    assert "another tokenizer" in inspect(f"words_text_document {tokenizer}", 2)


def test_a_list(inspect):
    Path("mix.txt").write_text("1 a web\n2 b web\n1 words_text_document prose\n")
    [report] = inspect("mix.txt --json")
    assert report["corpora"] == {
        "web": {"share": 0.75, "files": 2, "documents": 200, "tokens": 2000},
        "prose": {"share": 0.25, "files": 1, "documents": 4, "tokens": 40},
    }
    assert "75.00%" in inspect("mix.txt") and "\nfirst\n" in inspect("mix.txt")


def test_a_list_of_another_tokenizers_files(inspect):
    for name in "xy":
        with IndexedWriter(name, "<u2", Sidecar("0123", "other.model", 999, None, None)) as writer:
            writer.add_document([900])
    (line,) = inspect("x y a --tokenizer-type ByteTokenizer", 2).splitlines()
    assert "2 files" in line and "another tokenizer: other.model" in line


def test_a_step_with_ramp_up_needs_no_model_and_no_checkpoint(inspect):
    values = {"global_batch_size": 6, "rampup_batch_size": [2, 2, 10]}
    read, _ = train(7, data_path="1 a web 2 b code", **values)
    assert [len(step) for step in read] == [2, 2, 2, 4, 6, 6, 6]
    for step, expected in enumerate(read, start=1):
        words = f"{FLAGS} --rampup-batch-size 2 2 10 --seed 5 --step {step}"
        assert step_places(inspect, words) == expected
    rows = inspect(f"{FLAGS} --step 1 --json")
    assert {(row["corpus"], Path(row["file"]).name) for row in rows} == {
        ("web", "a"),
        ("code", "b"),
    }


def test_steps_across_changes_of_mix_and_batch_size(inspect):
    first, progress = train(
        4, data_path="1 a 1 b", global_batch_size=4, rampup_batch_size=[2, 2, 4]
    )
    second, progress = train(3, progress, data_path="1 b 3 c", global_batch_size=5)
    third, _ = train(2, progress, data_path="2 a 1 c", global_batch_size=3)
    shutil.rmtree("run/iter_0000009")  # as if the job had died before it saved
    today = "--save run --data-path 2 a 1 c --global-batch-size 3"
    for step, expected in enumerate(first + second + third, start=1):
        assert step_places(inspect, f"{today} --step {step}") == expected
        assert step > 7 or step_places(inspect, f"run --step {step}") == expected
    [report] = inspect("run --json --verify")
    assert (report["iteration"], report["parameters"], report["checksums"]) == (7, 6, "verified")
    assert report["mixes"][1] == {"first_sample": 12, "shares": {"b": 0.25, "c": 0.75}}
    assert "The mix from sample 12" in inspect("run")


def test_a_past_step_follows_moved_data_and_notices_changed_data(inspect):
    [[(_, offset)]], _ = train(1, data_path="a", global_batch_size=1)
    Path("new").mkdir()
    for suffix in (".bin", ".idx"):
        shutil.move(f"a{suffix}", "new")
    assert f"\n{offset} {offset + 1} " in inspect("run --step 1 --data-path new/a")
    write_numbered("a", 9, [10] * 100)
    assert "has changed" in inspect("run --step 1", 2)
    assert "has changed" in inspect("run --step 1 --json", 2)


def test_a_step_follows_the_checkpoint_that_train_would_resume(inspect):
    _, progress = train(2, data_path="1 a 1 b", global_batch_size=2)
    train(1, progress, data_path="1 a 1 b", global_batch_size=5)
    Path("run/iter_0000003/checkpoint.json").write_text("cut short")
    [expected], _ = train(1, progress, data_path="1 a 1 b", global_batch_size=2, save=False)
    assert step_places(inspect, "--save run --step 3") == expected


def test_a_step_as_text(inspect):
    shown = inspect("words_text_document --step 1 --seq-length 39 --micro-batch-size 1 --split 1")
    assert "offset 0\nfirst<EOD>second \\x1b[2J document<EOD>third<EOD>fourth<EOD>" in shown


def test_a_step_cut_short(inspect):
    flags = "--step 1 --seq-length 39 --micro-batch-size 1 --split 1 --max-tokens 8"
    assert inspect(f"words_text_document {flags}").endswith("first<EOD>se [...]\n")


@pytest.mark.parametrize(
    ("words", "tokens"),
    [
        ("a b", 2000),
        ("--data-path 1 a 3 b", 2000),
        ("a.bin a.idx", 1000),
        ("--data-file-list mix.txt", 1000),
        ("data", 12),
    ],
)
def test_ways_to_name_data(inspect, words, tokens):
    Path("mix.txt").write_text("1 c")
    write_numbered("data/web/x", 0, [5])
    write_numbered("data/code/y", 1, [7])
    assert inspect(f"{words} --json")[0]["tokens"] == tokens


def test_a_skipped_step_says_so(inspect, caplog):
    inspect(f"{FLAGS} --train-range-to-skip 2 3 --step 4")
    assert "passes over" not in caplog.text
    inspect(f"{FLAGS} --train-range-to-skip 2 3 --step 3")
    assert "passes over" in caplog.text


def test_examples_and_their_steps(inspect):
    rows = [{"text": f"Q: {n}+{n} A: {2 * n}"} for n in range(3)]
    Path("sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--train-data sums.jsonl --response-template A: --tokenizer-type ByteTokenizer"
    examples = inspect(f"{flags} --examples 2 --json")
    assert [example["text"][:11] for example in examples] == ["Q: 0+0 A: 0", "Q: 1+1 A: 2"]
    assert "2" in examples[1]["trained"][0] and "Q" not in examples[1]["trained"][0]
    assert "Q: 2+2" in inspect(f"{flags} --examples 9")
    sizes = "--seq-length 64 --global-batch-size 1 --data-cache-path cache"
    [row] = inspect(f"{flags} {sizes} --step 1 --json")
    assert all(example["text"] in row["text"] for example in rows)


def test_the_tokenizer_of_a_hugging_face_model(inspect):
    ByteTokenizer().save_hf(Path("model"))
    Path("model/config.json").write_text("{}")
    Path("text.txt").write_text("abcdefghi")
    flags = "--train-data text.txt --data-cache-path cache --split 1 --micro-batch-size 1"
    assert "\nabcdefghi\n" in inspect(f"--hf-model model {flags} --seq-length 8 --step 1")


def test_a_megatron_checkpoint(inspect, reference_data):
    folder = reference_data / "megatron/mds-tp2"
    [report] = inspect(f"{folder} --json")
    assert (report["format"], report["iteration"]) == ("megatron", 2)
    assert "another trainer" in inspect(f"{FLAGS} --load {folder} --step 2", 2)
    after = step_places(inspect, f"{FLAGS} --load {folder} --step 3 --vocab-size 2000000")
    assert after == step_places(inspect, f"{FLAGS} --step 1")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "TARGET is required"),
        ("words", "Did you mean words_text_document?"),
        ("a.idx nothing", "inspect: "),
        ("words_text_document.meta.json a", "inspected alone"),
        ("a --verify", "--verify does not apply"),
        ("a --first-document 100", "must be below 100"),
        (f"{FLAGS} --step 0", "--step must be at least 1"),
        (f"{FLAGS} --step", "--step"),
        (f"{FLAGS} --step 11 --train-iters 10", "beyond the run"),
        (f"{FLAGS} --step 1 --rampup-batch-size 2", "START INCREMENT SAMPLES"),
        (f"{FLAGS} --step 1 --examples 1", "exclude each other"),
        (f"{FLAGS} --examples 1", "--examples needs --train-data"),
        ("--data-path a --step 1", "--seq-length and --global-batch-size"),
    ],
)
def test_refusals(inspect, words, message):
    assert message in inspect(words, 2)


def test_output_that_can_hold_only_ascii(monkeypatch):
    tokenizer = ByteTokenizer()
    with IndexedWriter(
        "café/a", "<u2", Sidecar.of(tokenizer, add_bos=False, append_eod=False)
    ) as w:
        w.add_document(tokenizer.encode("naïve " * 20))

    def output_of(words):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
        assert main(words.split()) == 0
        sys.stdout.flush()
        return sys.stdout.buffer.getvalue()

    Path("mix.txt").write_bytes(output_of("data-list café"))
    for words in ("café/a", "mix.txt", "mix.txt --step 1 --seq-length 32 --global-batch-size 1"):
        assert rb"na\xefve" in output_of(f"inspect {words}")


def test_the_null_tokenizer_takes_the_flags_of_preprocess(inspect):
    with IndexedWriter("ids", "<u2") as writer:
        writer.add_document([7, 8])
    [report] = inspect("ids --tokenizer-type NullTokenizer --vocab-size 9 --json")
    assert report["excerpts"][0]["text"] == "7 8"
    assert "NullTokenizer" in inspect("ids --vocab-size 9", status=2)
