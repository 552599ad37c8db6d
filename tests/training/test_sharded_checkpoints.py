"""On real ranks: each writes and reads only its share, and damage in any share is found."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from megatron_lite import main
from megatron_lite.formats.checkpoint.store import find_checkpoint
from megatron_lite.formats.tensor_files.stored import StoredTensor
from tests.backends.tiny_transformers import save_tiny
from tests.engine.layouts import PIPELINE, TENSOR
from tests.support import job, output_of, series, train, train_on_ranks, write_corpus

COUNTING = Path(__file__).with_name("count_reads.py")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("data") / "corpus")


def shares(notes, rank):
    return list(map(json.loads, (notes / f"{rank}.jsonl").read_text().splitlines()))


def test_a_rank_draws_reads_and_writes_only_what_it_holds(corpus, tmp_path):
    run, alone = tmp_path / "run", tmp_path / "alone"
    layouts = [{"zero_stage": 3}, TENSOR | PIPELINE, {}, TENSOR | {"zero_stage": 3}]
    jobs = [job(corpus, run, train_iters=8, exit_interval=2, **layout) for layout in layouts]
    train_on_ranks(4, jobs, tmp_path / "logs", COUNTING, {"NOTES": str(tmp_path)})
    train(job(corpus, alone, train_iters=8))
    assert series(run) == pytest.approx(series(alone), abs=1e-5)

    for rank in range(4):
        # A resume reads Adam's two moments too. A rank also holds padding, and reads a tokenizer.
        assert shares(tmp_path, rank) == pytest.approx([1, 3, 3, 3], rel=0.05)
    for step in ("2", "4", "6", "8"):
        saved = find_checkpoint(run, step)
        parts = [load_file(path) for path in (saved.path / "weights").iterdir()]
        sizes = [sum(map(torch.numel, part.values())) for part in parts]
        assert sum(sizes) == sum(map(torch.numel, saved.weights().values()))
        assert len(sizes) == 4 and max(sizes) < 0.4 * sum(sizes)


@pytest.mark.slow
def test_a_rank_reads_only_what_it_holds_of_a_hugging_face_model(corpus, tmp_path):
    unset = {"vocab_size": None, "tokenizer_type": None, "no_export_hf": True}
    llama, neox = (save_tiny(tmp_path / family, family) for family in ("llama", "gpt_neox"))
    jobs = [job(corpus, None, {}, hf_model=llama, train_iters=1, **unset | TENSOR)]
    for stage in (3, 1):  # A transformers model starts, and then resumes.
        options = {"hf_model": neox, "zero_stage": stage, "exit_interval": 1}
        jobs.append(job(corpus, tmp_path / "run", {}, **unset | options))
    train_on_ranks(2, jobs, tmp_path / "logs", COUNTING, {"NOTES": str(tmp_path)})
    for rank in range(2):
        assert shares(tmp_path, rank) == pytest.approx([1, 1, 3], rel=0.15)


def test_damage_that_one_rank_meets_sends_all_back_to_the_checkpoint_before(corpus, tmp_path):
    first = job(corpus, tmp_path / "run", train_iters=3, save_interval=1, exit_interval=2)
    train(first)
    runs = [shutil.copytree(tmp_path / "run", tmp_path / name) for name in ("bit", "header")]
    train(first)
    for run, place in zip(runs, (-1, 8), strict=True):
        path = run / "iter_0000002/optimizer/exp_avg/part_00000.safetensors"
        data = bytearray(path.read_bytes())
        data[place] ^= 1
        path.write_bytes(data)
    jobs = [job(corpus, run, train_iters=3, **PIPELINE) for run in runs]
    train_on_ranks(2, jobs, tmp_path / "logs")
    assert output_of(tmp_path / "logs").count("part_00000.safetensors does not match") == 2
    for run in runs:
        assert (run / "iter_0000002.damaged").is_dir()
        assert series(run) == pytest.approx(series(tmp_path / "run"), abs=1e-5)


def test_a_host_that_misreads_stops_the_run_and_costs_no_checkpoint(
    corpus, tmp_path, monkeypatch, capsys
):
    flags = job(corpus, tmp_path, exit_interval=1)
    train(flags)
    read = StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda *arguments: read(*arguments).flip(0))
    assert main(["train", *flags]) == 1
    assert "are intact, but the ranks read something else" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("iter_*")] == ["iter_0000001"]
    assert len(series(tmp_path)) == 1
