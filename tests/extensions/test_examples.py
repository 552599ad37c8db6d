"""The scripts in examples/."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import megatron_lite
from megatron_lite import BLOCKS, main
from tests.engine.layouts import MASKED, PIPELINE, TENSOR, assert_same_run, assert_same_weights
from tests.extensions.example_ranks import run_script
from tests.support import ROOT, job, series, train, train_on_ranks, weights

SCRIPTS = {name: ROOT / f"examples/own_{name}.py" for name in ("block", "loss", "callback")}
LOGGED = {
    "block": [],
    "loss": ["smoothing_loss", "activation_loss"],
    "callback": ["watch/largest_weight", "watch/best_loss"],
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_it_is_short_and_uses_only_public_names(script):
    assert len(script.read_text().splitlines()) < 60
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("megatron_lite"):
            assert node.module == "megatron_lite"
            assert {alias.name for alias in node.names} <= {*megatron_lite.__all__}


def test_the_block_and_the_loss_change_the_model(corpus, tmp_path):
    short = {"train_iters": 2, "eval_iters": 0}
    train(job(corpus, tmp_path / "plain", **short))
    plain = weights(tmp_path / "plain")["head.output.weight"]
    for name in ("block", "loss"):
        assert run_script(SCRIPTS[name], *job(corpus, tmp_path / name, **short)) == 0
        assert (weights(tmp_path / name)["head.output.weight"] - plain).abs().max() > 1e-4


def test_a_checkpoint_names_its_block_and_only_the_script_opens_it(corpus, tmp_path, capsys):
    run, options = tmp_path / "run", {"tokenizer_type": "ByteTokenizer", "vocab_size": None}
    arguments = job(corpus, run, **options, train_iters=2, exit_interval=1, eval_iters=0)
    assert run_script(SCRIPTS["block"], *arguments) == 0
    (tmp_path / "text.txt").write_text("Some text to score.")
    commands = [
        ["generate", "--model", str(run), "--prompt", "a", "--max-new-tokens", "2"],
        ["evaluate", "perplexity", "--model", str(run), "--data", str(tmp_path / "text.txt")],
    ]
    for command in commands:
        assert run_script(SCRIPTS["block"], *command) == 0
    export = ["convert", "--input", str(run), "--to", "hf", "--output", str(tmp_path / "hf")]
    assert run_script(SCRIPTS["block"], *export) == 2
    assert "a block of your own (--attention-block tempered)" in capsys.readouterr().err

    BLOCKS.clear()
    for command in (*commands, ["train", *arguments]):
        assert main(command) == 2
        assert "--attention-block tempered is not registered" in capsys.readouterr().err
    for form in ("hf", "megatron"):
        assert main([form if word == "hf" else word for word in export]) == 2
        assert "--attention-block tempered" in capsys.readouterr().err


@pytest.mark.slow
def test_one_rank_and_tensor_by_pipeline_agree(corpus, tmp_path):
    jobs = [
        [str(script), *job(corpus, tmp_path / f"{name}-4", **MASKED | TENSOR | PIPELINE)]
        for name, script in SCRIPTS.items()
    ]
    train_on_ranks(4, jobs, tmp_path / "logs", Path(__file__).with_name("example_ranks.py"))
    for name, script in SCRIPTS.items():
        alone, split = tmp_path / name, tmp_path / f"{name}-4"
        assert run_script(script, *job(corpus, alone, **MASKED, micro_batch_size=4)) == 0
        assert_same_run(split, alone)
        assert_same_weights(split, weights(alone), 1e-4)
        for key in LOGGED[name]:
            assert series(alone, key)
            assert series(split, key) == pytest.approx(series(alone, key), abs=1e-4)


@pytest.mark.slow
def test_a_launch_script_starts_one(corpus, tmp_path):
    variables = {"PROGRAM": "examples/own_loss.py", "RANKS_PER_HOST": "1", "PYTHON": sys.executable}
    command = [ROOT / "scripts/launch_local.sh", *job(corpus, tmp_path / "run", train_iters=1)]
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True)
    assert series(tmp_path / "run", "smoothing_loss")
