"""Interleaved and uneven pipelines compute what one rank does, holding only what is in flight."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.distributed.pipelining import ScheduleInterleaved1F1B
from torch.distributed.pipelining.schedules import _add_send_recv

from megatron_lite.engine.pipeline_schedule import actions_by_rank
from megatron_lite.parallel.pipeline_order import PipelineOrder
from tests.engine.layouts import MODELS, PIPELINE, assert_same_run, assert_same_weights
from tests.support import job, train, train_on_ranks, weights, write_corpus

CHUNKS = "num_virtual_stages_per_pipeline_rank"
GROUP = "microbatch_group_size_per_virtual_pipeline_stage"
LAYOUT = "pipeline_model_parallel_layout"
# The steps have 1, 2, ... 7 micro-batches.
RAMPED = {"micro_batch_size": 1, "global_batch_size": 7, "rampup_batch_size": [1, 1, 21]}
MTP = {"mtp_num_layers": 2}
ALL_MODELS = MODELS | {f"{name}-mtp": model | MTP for name, model in MODELS.items()}
CASES = {
    "mtp-alone": ("tied-mtp", {LAYOUT: "Et|tt|mm|L"}),
    "chunks": ("tied", {CHUNKS: 2}),
    "groups": ("untied", {CHUNKS: 2, GROUP: 3, "recompute_granularity": "full"}),
    "empty-stages": ("tied", {LAYOUT: "E|t||tt||L", "recompute_granularity": "selective"}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    write_corpus(folder / "corpus")
    for model in {model for model, _ in CASES.values()}:
        train(arguments(folder, model, model))
    return folder


def arguments(folder, name, model, **options):
    return job(folder / "corpus", folder / name, **ALL_MODELS[model] | RAMPED | options)


def assert_as_on_one_rank(folder, name, model):
    assert_same_run(folder / name, folder / model, 1e-5)
    assert_same_weights(folder / name, weights(folder / model), 1e-4)


@pytest.fixture(scope="module")
def two_ranks(folder):
    jobs = [
        arguments(folder, name, model, **PIPELINE | own) for name, (model, own) in CASES.items()
    ]
    long = {CHUNKS: 2, "global_batch_size": 40, "rampup_batch_size": None, "train_iters": 1}
    jobs.append(arguments(folder, "long", "tied", **PIPELINE | long, eval_iters=1))
    train_on_ranks(2, jobs, folder / "logs", Path(__file__).with_name("watch_stages.py"))
    return json.loads((folder / "logs" / "stages0.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_equal_one(folder, two_ranks, name):
    assert_as_on_one_rank(folder, name, CASES[name][0])


def test_the_flags_set_the_order_of_the_passes(two_ranks):
    assert two_ranks["last_order"]["chunks"] == [0, 0, 0, 2, 2, 2, 0, 0, 2, 2, 0, 0, 2, 2]
    assert two_ranks["last_order"]["groups"] == [0, 0, 0, 0, 2, 2, 2, 2, 0, 0, 0, 2, 2, 2]


def test_buffers_do_not_pile_up_over_a_long_step(two_ranks):
    assert 2 <= two_ranks["most_buffers"]["long"] <= 16  # of 240 that the step sends and receives


@pytest.mark.slow
def test_compiled_chunks_and_four_ranks_equal_one(folder):
    four = {"pipeline_model_parallel_size": 4}
    train(arguments(folder, "untied-mtp", "untied-mtp"))
    cases = {
        "compiled": ("untied", PIPELINE | {CHUNKS: 2, "compile": True}),
        "four": ("tied", four | {LAYOUT: "E|t|||t|t||L"}),
        "three-embeddings": ("tied-mtp", four | {LAYOUT: "Et|ttmm||L"}),
        "two-embeddings": ("untied-mtp", four | {LAYOUT: "Et|tt|mm|L"}),
    }
    for name, (model, layout) in cases.items():
        ranks = layout["pipeline_model_parallel_size"]
        train_on_ranks(ranks, [arguments(folder, name, model, **layout)], folder / f"{name}-logs")
        assert_as_on_one_rank(folder, name, model)


@pytest.mark.parametrize(
    ("ranks", "chunks", "count"), [(2, 2, 8), (4, 3, 12), (4, 2, 3), (3, 4, 8)]
)
def test_the_order_is_torchs_wherever_it_has_one(ranks, chunks, count):
    stage = SimpleNamespace(num_stages=ranks * chunks, group_size=ranks, group_rank=0)
    theirs = ScheduleInterleaved1F1B([stage] * chunks, count).pipeline_order
    expected = {rank: [action for action in line if action] for rank, line in theirs.items()}
    assert actions_by_rank(PipelineOrder(ranks, chunks, count)) == expected


@pytest.mark.parametrize("ranks", [2, 3, 4, 6])
def test_every_count_of_micro_batches_has_an_order_that_cannot_deadlock(ranks):
    for chunks, extra, count in itertools.product((2, 3), (0, 1, ranks), range(1, 4 * ranks)):
        actions = actions_by_rank(PipelineOrder(ranks, chunks, count, ranks + extra))
        assert all(len(set(line)) == len(line) == 2 * chunks * count for line in actions.values())
        # It plays the passes through, and raises if all ranks wait.
        _add_send_recv(actions, lambda stage: stage % ranks, ranks * chunks)
