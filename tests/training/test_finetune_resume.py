"""A fine-tuning run goes on where it stopped, and never validates on what it trained."""

import hashlib
import json
import shutil

import pytest

from megatron_lite import main
from megatron_lite.config.options import build
from megatron_lite.config.train import TrainConfig
from megatron_lite.datasets.packing import PackedExamples
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import ByteTokenizer
from tests.backends.tiny_transformers import ROWS, job, save_tiny
from tests.chat.chats import (
    config_for,
    open_examples,
    sums,
    write_rows,
)
from tests.support import ROOT, records, series, train
from tests.tokenizer.samples import PARAGRAPHS, extended, foreign_model, load_model, our_model

# What version 1 saved for sums(30) under --split 80,20. It read no second prompt field or hint.
VERSION_1 = {"kind": "examples", "version": 1, "fingerprint": "7ce5eee6e378c45a", "first_sample": 0}
# What the first release made of some rows: its cache, and for each run a position and batches.
STORED = ROOT / "tests/formats/examples_v1"
STORED_RUNS = json.loads((STORED / "runs.json").read_text())
SCORED = "not those that the run has held out"


def launch(folder, rows, state=None, valid_rows=None, **options):
    """The training stream after three samples, and the validation stream."""
    options = {"split": "80,20"} | options
    if valid_rows:
        options |= {"split": "1", "valid_data": [write_rows(folder / "v.jsonl", valid_rows)]}
    config = config_for(folder, write_rows(folder / "a.jsonl", rows), **options)
    training, valid, _ = open_examples(config, ByteTokenizer(), position=state)
    return training.resume(state, 3) if state else training, valid[0].stream if valid else None


def tokens(stream, samples=None):
    return stream.batch(samples or range(stream.samples_per_epoch)).tokens.tolist()


@pytest.mark.parametrize(
    "change",
    [
        {"rows": sums(30), "split": "50,50"},
        {"rows": sums(10)},
        {"rows": sums(30), "valid_rows": sums(30)[:10]},
        {"rows": sums(30)[10:], "valid_rows": sums(30)[:10]},
    ],
)
def test_validation_on_trained_examples_is_refused(tmp_path, change):
    state = launch(tmp_path, sums(30))[0].state(3)
    change = change | {"accept_changed_data": True}
    with pytest.raises(UserError, match=f"{SCORED}.*--eval-iters 0"):
        launch(tmp_path, state=state, **change)
    unscored = launch(tmp_path, state=state, eval_iters=0, **change)[0].state(3)
    with pytest.raises(UserError, match=SCORED):  # Nor does a detour lead there.
        launch(tmp_path, state=unscored, **change)


def test_more_training_rows_need_the_flag_and_a_first_validation_set_does_not(tmp_path):
    valid = sums(3, 100)
    state = launch(tmp_path, sums(30), split="1")[0].state(3)
    state = launch(tmp_path, sums(30), state, valid)[0].state(3)
    with pytest.raises(UserError, match="--accept-changed-data"):
        launch(tmp_path, sums(40), state, valid)
    grown = launch(tmp_path, sums(40), state, valid, accept_changed_data=True)[0]
    assert tokens(grown, range(3, 6)) == tokens(launch(tmp_path, sums(40), None, valid)[0])[:3]
    assert launch(tmp_path, sums(40), grown.state(3), valid)[1] is not None


def test_a_version_1_run_goes_on_exactly_and_is_not_refused_for_its_rows(tmp_path):
    rows, state = [row | {"hint": "Add."} for row in sums(30)], VERSION_1
    with pytest.raises(UserError, match="--drop-fields hint"):
        launch(tmp_path, rows)
    for _ in range(2):
        training, valid = launch(tmp_path, rows, state)
        assert training.batch(range(3, 5)).tokens.sum() == 21960  # as version 1 gave it
        assert tokens(valid) == tokens(launch(tmp_path, sums(30))[1])
        state = training.state(5)
    with pytest.raises(UserError, match=SCORED):
        launch(tmp_path, rows, state, split="50,50")


@pytest.mark.parametrize("run", STORED_RUNS)
def test_a_version_1_run_goes_on_with_its_cache_or_is_refused(run, tmp_path, monkeypatch):
    """Its rows have a second prompt field and a long prompt, which version 1 read otherwise."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    then = STORED_RUNS[run]

    def resume(state, **options):
        flags = {"seq_length": 64, "data_cache_path": "cache"} | then["flags"] | options
        config = build(TrainConfig, flags)
        training, valid, _ = open_examples(config, ByteTokenizer(), position=state)
        return training.resume(state, 3), valid

    def hashed(batch):
        content = repr(batch.labels.tolist() + batch.tokens.tolist())
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    state = then["state"]
    for _ in range(2):  # from the release's checkpoint, and from the next one
        training, valid = resume(state)
        assert hashed(training.batch(range(3, 12))) == then["next"]
        # The release scored all sources as one stream.
        joined = PackedExamples([each.stream.sets[0] for each in valid], 64, 0)
        assert hashed(joined.batch(range(1))) == then["valid"]
        state = training.state(3)

    shutil.rmtree("cache")
    with pytest.raises(UserError, match=r"--accept-changed-data.*entries in the cache"):
        resume(then["state"])
    training, valid = resume(then["state"], accept_changed_data=True)
    assert training.state(3)["first_sample"] == 3 and not valid
    assert resume(training.state(3))[0].state(3) == training.state(3)


def test_a_version_1_run_is_not_packed_anew_for_a_dropped_prompt(tmp_path):
    rows = [*sums(30), {"prompt": "p" * 300, "response": "a"}]
    with pytest.raises(UserError, match="--accept-changed-data"):
        launch(tmp_path, rows, VERSION_1 | {"fingerprint": "99e5e4d4f3375e6f"})


def test_a_version_1_run_keeps_the_ids_that_it_derived_from_a_tied_model(tmp_path):
    model = load_model(tmp_path, extended(our_model(), foreign_model(vocab_size=900)))
    rows = [{"prompt": text[:80], "response": text[80:160] + "."} for text in PARAGRAPHS[:60]]
    config = config_for(tmp_path, write_rows(tmp_path / "a.jsonl", rows), chat_template="none")
    derived = open_examples(config, model.as_json())[0]
    assert tokens(open_examples(config, model)[0]) != tokens(derived)
    state = VERSION_1 | {"fingerprint": derived.state(3)["fingerprint"]}
    resumed = open_examples(config, model, position=state)[0].resume(state, 3)
    assert tokens(resumed) == tokens(derived)


def test_held_out_files_that_the_shell_named_are_not_trained(tmp_path):
    train_file = write_rows(tmp_path / "a.jsonl", sums(20))
    names = [train_file, write_rows(tmp_path / "test.jsonl", sums(20, 100))]
    both, alone = (
        open_examples(config_for(tmp_path, *each), ByteTokenizer())[0]
        for each in (names, names[:1])
    )
    assert tokens(both) == tokens(alone)


def test_a_run_counts_no_padding_and_refuses_another_split(tmp_path, capsys):
    folder, run = save_tiny(tmp_path / "model", "llama"), tmp_path / "run"
    options = {"no_packing": True, "peak_tflops": 1, "exit_interval": 2}
    train(job(folder, run, **options))
    lengths = [len(row["prompt"] + row["response"]) for row in ROWS]
    assert series(run, "consumed_tokens")[-1] == 2 * sum(lengths)
    # Two layers of width 64 with two key heads of 16, and an output layer on the trained tokens.
    layers = 2 * sum(64 * (128 + 64 + 3 * 64) * n + 64 * n * n for n in lengths)
    # Its 257 rows are padded to a multiple of 128.
    output = 384 * 64 * sum(len(row["response"]) + 1 for row in ROWS)
    step = records(run)[-1]
    assert step["mfu"] * 1e12 * step["seconds_per_step"] == pytest.approx(
        6 * (layers + output), rel=1e-3
    )
    assert (
        main(["train", *job(folder, run, load=run, valid_data=None, split="1,1", **options)]) == 2
    )
    assert SCORED in capsys.readouterr().err
