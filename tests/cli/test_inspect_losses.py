"""`inspect --step N --model`: the samples' losses add up to what the run logged."""

import json

import pytest
import torch

from megatron_lite import main
from megatron_lite.formats.checkpoint.store import find_checkpoint
from megatron_lite.model.decoder import Decoder
from tests.backends import tiny_transformers
from tests.support import job, series, train, write_corpus


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("losses")
    options = {"train_iters": 4, "save_interval": 1, "eval_iters": 0, "init_method_std": 0.2}
    options |= {"reset_attention_mask": True, "eod_mask_loss": True, "train_range_to_skip": [1, 1]}
    train(job(write_corpus(folder / "corpus"), folder / "run", **options))
    return folder / "run"


def rows_of(capsys, *words):
    capsys.readouterr()
    assert main(["inspect", *map(str, words), "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def mean(rows):
    return sum(row["loss"] * row["loss_tokens"] for row in rows) / sum(
        row["loss_tokens"] for row in rows
    )


def test_the_samples_mean_is_the_logged_loss(run, capsys):
    before = run / "iter_0000002"
    for words in (
        ["--model", run],
        ["--model", before],
        [run, "--model", before],
        [before, "--model", before],  # For this checkpoint, the step is still to come.
    ):
        rows = rows_of(capsys, *words, "--step", 3)
        assert len(rows) == 8 and len({row["loss_tokens"] for row in rows}) > 1
        assert mean(rows) == pytest.approx(series(run)[2], abs=1e-6)


def test_each_text_stands_beside_its_own_loss(run, capsys):
    saved = find_checkpoint(run, "2")
    model = Decoder(saved.model_config).load(saved.weight)
    rows = rows_of(capsys, "--step", 3, "--model", run)
    unbroken = [row for row in rows if "<EOD>" not in row["text"]]
    assert unbroken
    for row in unbroken:
        ids = torch.tensor([int(word) for word in row["text"].split()])
        loss = torch.nn.functional.cross_entropy(model.logits(ids[None, :-1])[0], ids[1:])
        assert row["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert main(["inspect", "--step", "3", "--model", str(run)]) == 0
    assert f"loss {row['loss']:.4f} over 16 tokens\n{row['text']}\n" in capsys.readouterr().out


def test_skipped_steps_are_counted_as_their_ranges_list_them(run, capsys):
    [report] = rows_of(capsys, run)
    assert (report["skipped_steps"], report["skipped_ranges"]) == (1, [[1, 1]])
    assert report["cancelled_steps"] == 0


def test_refusals(run, tmp_path, capsys):
    other = {"vocab_size": 120, "train_iters": 1, "eval_iters": 0}
    train(job(run.parent / "corpus", tmp_path / "other", **other))
    for words, message in [
        ([run, "--model", run], "--model goes with --step"),
        (["--step", 1, "--model", tmp_path], "name the run or the data too"),
        ([run, "--step", 2, "--model", tmp_path / "other"], "another tokenizer"),
    ]:
        assert main(["inspect", *map(str, words)]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "options"),
    [("llama", {}), ("llama", {"lora_rank": 2}), ("bloom", {}), ("t5", {})],
)
def test_examples_on_any_backend(tmp_path, capsys, architecture, options):
    model, run = tiny_transformers.save_tiny(tmp_path / "base", architecture), tmp_path / "run"
    train(tiny_transformers.job(model, run, save_interval=1, **options))
    for step, scorer in ((1, model), (3, run)):
        rows = rows_of(capsys, run, "--step", step, "--model", scorer)
        assert mean(rows) == pytest.approx(series(run)[step - 1], abs=1e-4)
        assert all(row["trained"] for row in rows)
