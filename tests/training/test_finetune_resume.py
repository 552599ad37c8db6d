"""A fine-tuning run goes on where it stopped, and never validates on what it trained."""

import pytest

from megatron_lite import main
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import ByteTokenizer
from megatron_lite.training.datasets.finetuning import open_finetuning_data
from tests.model.tiny_transformers import ROWS, job, save_tiny
from tests.preprocess.finetune.chats import config_for, sums, write_rows
from tests.support import records, series, train

# What version 1 saved for sums(30) under --split 80,20. It read no second prompt field or hint.
VERSION_1 = {"kind": "examples", "version": 1, "fingerprint": "7ce5eee6e378c45a", "first_sample": 0}
SCORED = "not those that the run has held out"


def launch(folder, rows, state=None, valid_rows=None, **options):
    """The training stream after three samples, and the validation stream."""
    options = {"split": "80,20"} | options
    if valid_rows:
        options |= {"split": "1", "valid_data": [write_rows(folder / "v.jsonl", valid_rows)]}
    config = config_for(folder, write_rows(folder / "a.jsonl", rows), **options)
    training, valid, _ = open_finetuning_data(config, ByteTokenizer(), position=state)
    return training.resume(state, 3) if state else training, valid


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


def test_a_version_1_run_keeps_its_validation_when_a_long_prompt_is_dropped(tmp_path):
    rows = [*sums(30), {"prompt": "p" * 300, "response": "a"}]
    training, valid = launch(tmp_path, rows, VERSION_1 | {"fingerprint": "99e5e4d4f3375e6f"})
    assert training.state(3)["first_sample"] == 0
    assert not any(b"ppp" in bytes(n % 256 for n in row) for row in tokens(training))
    assert tokens(valid)


def test_a_version_1_run_whose_rows_read_otherwise_goes_on_unscored(tmp_path):
    rows, state = [row | {"instruction": "Add."} for row in sums(30)], VERSION_1
    for _ in range(2):
        training, valid = launch(tmp_path, rows, state)
        assert tokens(training, range(3, 5)) == tokens(launch(tmp_path, rows)[0])[:2]
        assert valid is None
        state = training.state(5)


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
