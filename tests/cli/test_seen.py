"""`seen` on checkpoints that are written without training. tests/training has real runs."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest

from megatron_lite import main
from megatron_lite.config.options import build, flatten
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.history import Outcome
from megatron_lite.datasets import open_datasets
from megatron_lite.formats.checkpoint.format import Manifest
from megatron_lite.formats.checkpoint.store import find_checkpoint
from megatron_lite.formats.checkpoint.writer import CheckpointDraft
from megatron_lite.formats.hf.model_card import model_card
from megatron_lite.formats.source import Progress
from megatron_lite.tokenizer import ByteTokenizer
from tests.data.numbered import FILE_STRIDE, write_numbered

LENGTHS = [3, 1, 9, 4, 4, 17, 2] * 6


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate("abc"):
        write_numbered(tmp_path / name, number, LENGTHS)


@pytest.fixture
def seen(capsys):
    def run(words, status=0):
        capsys.readouterr()
        assert main(["seen", "run", *words.split()]) == status
        out, run.errors = capsys.readouterr()
        return [json.loads(line) for line in out.splitlines()] if "--json" in words.split() else out

    return run


def launch(steps, progress=None, tokenizer=None, **values):
    """Returns the tokens that each step read, and the progress that it saved."""
    defaults = {"seq_length": 4, "global_batch_size": 5, "split": "80,20", "eval_iters": 0}
    config, progress = build(TrainConfig, defaults | values), progress or Progress()
    data = open_datasets(config, tokenizer, tokens_needed=None, position=progress.data)
    consumed, history, read = progress.consumed_samples, progress.history, {}
    stream = data.train.resume(progress.data, consumed) if consumed else data.train
    for step in range(progress.iteration + 1, progress.iteration + steps + 1):
        size = config.batch.size_at(consumed)
        batch = stream.batch(range(consumed, consumed + size))
        read[step] = [
            [*row, last] for row, last in zip(batch.tokens, batch.labels[:, -1], strict=True)
        ]
        history, consumed = history.after(step, consumed, size, Outcome.TRAINED), consumed + size
    progress = Progress(step, consumed, data=stream.state(consumed), history=history)
    with CheckpointDraft.begin(Path("run"), step) as draft:
        files = draft.write_tokenizer(data.tokenizer)
        draft.commit(Manifest(flatten(config), progress, {"w": [2, 3]}, files=files))
    return read, progress


def steps_by_document(read):
    owners = [number for number, length in enumerate(LENGTHS) for _ in range(length)]
    found = defaultdict(set)
    for step, rows in read.items():
        for token in (token for row in rows for token in row):
            found["abc"[token // FILE_STRIDE], owners[token % FILE_STRIDE]].add(step)
    return {place: sorted(steps) for place, steps in found.items()}


def by_place(records):
    return {(Path(each["file"]).name, each["document"]): each["steps"] for each in records}


def test_both_directions_agree_with_the_tokens_over_epochs_and_mixes(seen):
    first, progress = launch(20, data_path="3 a x 1 b x 2 c y", rampup_batch_size=[1, 2, 9])
    second, progress = launch(9, progress, data_path="1 b 7 c", global_batch_size=7)
    third, _ = launch(8, progress, data_path="5 a 1 c")
    read = first | second | third
    expected = steps_by_document(read)
    assert by_place(seen("--steps 1 37 --json")) == expected
    assert by_place(seen("--steps 19 22 --json")) == steps_by_document(
        {step: read[step] for step in range(19, 23)}
    )
    earlier = steps_by_document(first)
    for name, number in ((name, number) for name in "abc" for number in range(0, 42, 2)):
        [record] = seen(f"--document {name} {number} --json")
        assert record["steps"] == expected.get((name, number), [])
        assert record["held_out"] == (number >= 34)
        if name == "c":
            [record] = seen(f"--document c.bin {number} --load-tag 20 --json")
            assert record["steps"] == earlier.get((name, number), [])


def test_files_that_moved_grew_or_changed(seen):
    read, _ = launch(10, data_path="1 a 1 b 1 c")
    expected = steps_by_document(read)
    Path("new").mkdir()
    for suffix in (".bin", ".idx"):
        shutil.move(f"a{suffix}", "new")
    write_numbered("b", 1, [*LENGTHS, 50])
    assert by_place(seen("--steps 1 10 --data-path new/a --json")) == expected
    write_numbered("c", 2, LENGTHS[1:])
    left = {place: steps for place, steps in expected.items() if place[0] == "b"}
    assert by_place(seen("--steps 1 10 --json", 2)) == left
    assert "a is missing" in seen.errors and "c has changed" in seen.errors
    assert seen("--document c 0 --json", 2) == []


def test_a_file_that_the_run_has_yet_to_read_can_be_named(seen):
    launch(2, data_path="a")
    [record] = seen("--document b 3 --data-path a b --json")
    assert (record["steps"], record["held_out"]) == ([], False) and record["fingerprint"]


def test_a_checkpoint_of_the_first_release_says_what_it_cannot_tell(seen, capsys):
    stored = Path(__file__).parents[1] / "formats" / "v1"
    shutil.copytree(stored / "run", "run")
    data = f"--data-path {stored}/squares_text_document"
    records = seen(f"--steps 1 2 {data} --json")
    assert records and all(each["unrecorded_steps"] == each["steps"] for each in records)
    assert "did not record" in seen.errors
    assert main(["inspect", "run", "--step", "1", "--json", *data.split()]) == 0
    assert '"outcome": "unrecorded"' in capsys.readouterr().out
    assert "| Tokens | at most" in model_card(find_checkpoint(Path("run")), None)


def raw_run(rows, steps, progress=None, **values):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = {"train_data": ["rows.jsonl"], "data_cache_path": "cache", "seq_length": 64}
    return launch(steps, progress, ByteTokenizer(), **flags | values)


def test_a_contamination_report_of_a_run_on_raw_text(seen):
    texts = [" ".join(f"d{number}w{word}" for word in range(15)) for number in range(10)]
    raw_run([{"text": text} for text in texts], 3)
    tests = [texts[2][8:30], "Not there.", f"Q: {texts[4].upper()}?", texts[9]]
    Path("test.txt").write_bytes(("\ufeff" + "\r\n".join(tests)).encode())
    Path("test.jsonl").write_text("\n".join(json.dumps({"question": text}) for text in tests))
    records = seen("--text test.txt --json")
    assert "contain 1 of 4 texts, and share 13 words in a row with 1 more" in seen.errors
    assert records == seen("--text test.jsonl --json-keys question --json")
    facts = [(r["row"], r["contains"], r["overlaps"], bool(r["steps"])) for r in records]
    assert facts == [(3, [1], [], True), (5, [], [3], True), (10, [4], [], False)]
    assert records[0]["source"] == str(Path("rows.jsonl").absolute())
    assert "row 10): held out; contains text 4" in seen("--text test.txt")
    assert len(seen("--text test.txt --ngram-words 0 --json")) == 2
    assert len(seen("--text test.txt --steps 1 3 --json")) == 2
    seen("--text test.jsonl", 2)
    assert "'question'" in seen.errors and "--on-bad-line" not in seen.errors
    shutil.copy("test.jsonl", "rows.txt")
    seen("--text rows.txt", 2)
    assert "--json-keys" in seen.errors


def test_examples_over_epochs_and_after_they_changed(seen, capsys):
    rows = [{"text": f"Q: what is <{number}>? A: x{'x' * number}"} for number in range(12)]
    flags = {"response_template": "A:", "global_batch_size": 2}
    read, progress = raw_run(rows, 7, **flags)
    Path("test.txt").write_text("\n".join(f"<{number}>" for number in range(12)))
    records = seen("--text test.txt --json")
    assert len(records) == 12 and sum(record["held_out"] for record in records) == 2
    for record in records:
        mark = f"<{record['contains'][0] - 1}>".encode()
        shown = {step: [bytes(t % 256 for t in row) for row in each] for step, each in read.items()}
        assert record["steps"] == [step for step in shown if any(mark in r for r in shown[step])]
    assert by_place(seen("--steps 1 7 --json")) == by_place(r for r in records if r["steps"])

    raw_run(rows[1:], 2, progress, accept_changed_data=True, **flags)
    seen("--text test.txt")
    assert "Steps 1 to 7 are not covered" in seen.errors
    assert main(["inspect", "run", "--step", "7"]) == 2
    assert "examples changed after step 7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Say what to look for"),
        ("--steps 2", "FIRST and LAST"),
        ("--steps 1 3", "steps 1 to 2"),
        ("--document b 0", "not among the run's files"),
        ("--document a 42", "below 42"),
        ("--steps 1 1 --ngram-words 5", "go with --text"),
        ("--steps 1 1 --load-tag 9", "no megatron_lite checkpoint 9"),
        ("--text nothing.txt", "cannot be read"),
        ("--text empty.txt", "has no text"),
        ("--text words.txt --json-keys text", "plain text"),
        ("--text words.txt", "--tokenizer-model"),
    ],
)
def test_refusals(seen, words, message):
    launch(2, data_path="a")
    Path("empty.txt").write_text("\n \n")
    Path("words.txt").write_text("some words\n")
    seen(words, 2)
    assert message in seen.errors


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("seen run --text a.txt --text b.txt", "--text is given twice"),
        ("seen run --document a 1 --document a 2", "--document is given twice"),
        ("train --exclude-documents a --exclude-documents b", "--exclude-documents is given twice"),
        ("seen run --text q.csv", "q.csv is not JSON Lines"),
        ("seen run --steps 1 1 --load-tag 9", "It has those of steps 2"),
    ],
)
def test_what_would_give_a_falsely_clean_report_is_refused(capsys, words, message):
    launch(2, data_path=["a"])
    Path("q.csv").write_text('id,question\n1,"Which is it,"\n')
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err
