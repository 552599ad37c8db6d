"""Megatron's command lines and schedule flags, through real training."""

import json
import shutil

import pytest

from megatron_lite import main
from tests.support import job, records, series, train, train_on_ranks, weights, write_corpus

SMALL = """--num-layers 2 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 8
    --seq-length 16 --global-batch-size 8 --eval-iters 1 --train-iters 4 --lr 0.01"""
FEWER = {"alcf-7b": "", "llama2-1b": "--lr-warmup-iters 1"}


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus_text_document")


@pytest.fixture
def command_line(reference_data, tmp_path, monkeypatch):
    """The words of a real job, in a folder that holds the files that they name."""
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(reference_data / "llama2-tokenizer.model", "tokenizer.model")
    for seed, name in enumerate(("corpus_text_document", "code")):
        write_corpus(tmp_path / name, seed, documents=1000)
    (tmp_path / "dolma-v1.7.txt").write_text("0.7 corpus_text_document web\n0.3 code code\n")

    def words(name, **sizes):
        settings = json.loads((reference_data / f"commands/{name}.ds_config.json").read_text())
        (tmp_path / "ds_config.json").write_text(json.dumps(settings | sizes))
        return (reference_data / f"commands/{name}.args").read_text().split()

    return words


@pytest.mark.parametrize(
    ("name", "ranks", "parameters"),
    [("alcf-7b", 48, 5_933_109_248), ("llama2-1b", 4, 1_194_428_416)],
)
def test_a_real_job_passes_a_dry_run_unchanged(command_line, capsys, name, ranks, parameters):
    assert main(["train", *command_line(name), "--dry-run", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["world_size"], plan["parameters"]) == (ranks, parameters)


@pytest.mark.parametrize(
    ("name", "ranks"), [("alcf-7b", 1), pytest.param("llama2-1b", 4, marks=pytest.mark.slow)]
)
def test_a_real_job_trains_once_it_is_smaller(command_line, tmp_path, name, ranks):
    words = command_line(name, train_batch_size=8) + f"{SMALL} {FEWER[name]}".split()
    if ranks == 1:
        train(words)
    else:
        train_on_ranks(ranks, [words], tmp_path / "logs")
    losses = series("run")
    assert len(losses) == 4 and losses[-1] < losses[0]
    assert records("run", "valid_loss") and any((tmp_path / "run/tensorboard").iterdir())


def test_a_growing_batch_survives_a_resume(corpus, tmp_path):
    ramp = {"rampup_batch_size": [2, 2, 12], "train_samples": 40, "train_iters": None}
    train(job(corpus, tmp_path / "whole", **ramp))
    for _ in range(3):
        train(job(corpus, tmp_path / "parts", **ramp, exit_interval=3))
    assert series(tmp_path / "whole", "batch_size") == [2, 2, 4, 6, 8, 8, 8]
    assert series(tmp_path / "parts") == series(tmp_path / "whole")


def test_skipped_steps_move_the_schedule_and_not_the_weights(corpus, tmp_path):
    run = tmp_path / "run"
    flags = {"train_iters": 4, "lr_decay_style": "linear", "lr": 4e-3, "save_interval": 1}
    train(job(corpus, run, train_range_to_skip=[2, 3], **flags))
    assert [loss is None for loss in series(run)] == [False, True, True, False]
    assert series(run, "update_lr") == pytest.approx([4e-3, 3e-3, 2e-3, 1e-3])
    before, after = weights(run, "iter_0000001"), weights(run, "iter_0000003")
    assert all(before[name].equal(after[name]) for name in before)


def test_a_finished_run_is_cooled_down_from_its_middle_and_extended(corpus, tmp_path, capsys):
    run, cooled = tmp_path / "run", tmp_path / "cooled"
    train(job(corpus, run, train_iters=4, lr_decay_style="linear", lr=4e-3, save_interval=2))
    same = ["--config", str(run / "config.yaml")]
    branch = f"--load {run} --load-tag iter_0000002 --save {cooled} --cooldown-style linear"
    train([*same, *branch.split(), "--train-iters", "6", "--cooldown-iters", "4"])
    assert series(cooled, "update_lr") == pytest.approx([2e-3, 1.5e-3, 1e-3, 0.5e-3])
    assert series(cooled)[0] == series(run)[2]

    assert main(["train", *same, "--train-iters", "8"]) == 2
    assert "--override-opt_param-scheduler" in capsys.readouterr().err
    train([*same, "--train-iters", "8", "--override-opt_param-scheduler"])
    assert series(run, "update_lr")[4:] == pytest.approx([2e-3, 1.5e-3, 1e-3, 0.5e-3])


def test_the_trace_covers_a_run(corpus, tmp_path):
    train(job(corpus, tmp_path / "run", train_iters=1, trace_dir=tmp_path))
    names = {event["name"] for event in json.loads((tmp_path / "rank0.trace.json").read_text())}
    assert {"dataset", "data", "forward", "backward", "optimizer", "checkpoint"} <= names
