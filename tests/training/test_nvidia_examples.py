"""The command lines of NVIDIA's Llama 3 and Mixtral examples: planned whole, and trained shrunk."""

import json
import math
import shutil
from pathlib import Path

import pytest

from megatron_lite import main
from megatron_lite.data.blend.split import Split
from tests.support import series, train, train_on_ranks, write_corpus

SHRUNK = (
    "--num-layers 2 --hidden-size 32 --ffn-hidden-size 64 --num-attention-heads 4 --kv-channels 8 "
    "--num-query-groups 2 --seq-length 32 --global-batch-size 4 --eval-iters 1 --lr 1e-2 "
    "--distributed-timeout-minutes 3"
)


@pytest.fixture
def example(reference_data, tmp_path, monkeypatch):
    """An example's words and more, in a folder with the files that they name."""
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(reference_data / "llama2-tokenizer.model", "tokenizer.model")
    write_corpus(tmp_path / "corpus_text_document", documents=3000)

    def words(name, more):
        return [
            *(reference_data / f"commands/nvidia-{name}.args").read_text().split(),
            *more.split(),
        ]

    return words


@pytest.fixture
def plan(example, capsys):
    def printed(name, ranks, more=""):
        flags = f"--dry-run --world-size {ranks} --gpu-type h100 {more}"
        assert main(["train", *example(name, flags)]) == 0
        return capsys.readouterr().out

    return printed


def test_mixtral_fits_as_it_is(plan):
    facts = json.loads(plan("mixtral-8x7b", 32, "--json"))
    assert (facts["parameters"], facts["fits"]) == (46_702_792_704, True)
    assert facts["flags_to_fit"] is None


def test_llama_3_fits_with_what_the_dry_run_says_to_add(plan):
    text = plan("llama3-8b-fp8", 8)
    added = text.partition("To make it fit, add ")[2].partition(" (")[0]
    assert "8,030,261,248" in text and "DOES NOT FIT" in text and added == "--zero-stage 2"
    fitted = json.loads(plan("llama3-8b-fp8", 8, f"{added} --json"))
    assert fitted["fits"] and f"and {fitted['seconds'] / 86400:,.1f} days, for the same" in text


def test_a_pipeline_is_made_to_fit_without_another_zero_stage(plan):
    longer = "--seq-length 16384 --json"
    added = json.loads(plan("mixtral-8x7b", 32, longer))["flags_to_fit"]
    assert added.startswith("--recompute-granularity")
    assert json.loads(plan("mixtral-8x7b", 32, f"{added} {longer}"))["fits"]


def test_a_split_may_keep_the_quotes_that_the_example_scripts_leave_on_it():
    assert Split.parse("'99,1,0'") == Split.parse("99,1,0") != Split()


def assert_learns(run):
    losses = series(run)
    assert len(losses) == 8 and all(map(math.isfinite, losses)) and losses[-1] < losses[0] - 0.1
    assert (Path(run) / "iter_0000008").is_dir()


@pytest.mark.slow
def test_llama_3_trains_once_shrunk(example):
    length = "--train-samples 32 --lr-decay-samples 32 --lr-warmup-samples 4 --decoupled-lr 3e-2"
    train(example("llama3-8b-fp8", f"{SHRUNK} {length} --vocab-size 16"))
    assert_learns("run")


@pytest.mark.slow
def test_mixtral_trains_once_shrunk(example, tmp_path):
    layout = "--pipeline-model-parallel-size 2 --expert-model-parallel-size 2"
    length = "--train-iters 8 --lr-decay-iters 8 --lr-warmup-iters 1"
    paths = f"--save {tmp_path}/run --load {tmp_path}/run --tensorboard-dir {tmp_path}/board"
    paths += f" --data-path {tmp_path}/corpus_text_document"
    paths += f" --tokenizer-model {tmp_path}/tokenizer.model"
    words = example("mixtral-8x7b", f"{SHRUNK} {layout} {length} {paths}")
    train_on_ranks(4, [words], tmp_path / "logs")
    assert_learns(tmp_path / "run")
