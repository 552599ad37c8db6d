"""bf16 gradients that are reduced during the backward pass add up to one rank's."""

import re
from pathlib import Path

import pytest

from tests.engine.layouts import MODELS, PIPELINE
from tests.support import job, series, train, train_on_ranks, write_corpus

CASES = {
    "tied-data": ("tied", {}),
    "untied-data": ("untied", {}),
    "tied-pipeline": ("tied", PIPELINE),
    "untied-pipeline": ("untied", PIPELINE),
}
STEPS = 3
# The weights stay as they are, so no rounding of theirs comes between the runs. The batch grows.
COMMON = {"bf16": True, "lr": 1e-30, "micro_batch_size": 1, "eval_iters": 0}
COMMON |= {"rampup_batch_size": [4, 4, 8], "global_batch_size": 12, "train_iters": STEPS}
SMALL_BUCKETS = {"zero_tuning": '{"reduce_bucket_size": 1000}'}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sums")
    corpus = write_corpus(folder / "corpus")
    for model, options in MODELS.items():
        train(job(corpus, folder / model, **options | COMMON))
    jobs = [
        job(corpus, folder / name, **MODELS[model] | COMMON | SMALL_BUCKETS | layout)
        for name, (model, layout) in CASES.items()
    ]
    train_on_ranks(4, jobs, folder / "logs", Path(__file__).with_name("count_early_buckets.py"))
    return folder


@pytest.mark.parametrize("name", CASES)
def test_four_ranks_have_the_gradient_of_one(folder, name):
    assert len(set(series(folder / name, "batch_size"))) > 1
    expected = series(folder / CASES[name][0], "grad_norm")
    # One rank adds a tied weight's two gradients in bf16, and a pipeline in fp32.
    tolerance = 1e-3 if name == "tied-pipeline" else 1e-5
    assert series(folder / name, "grad_norm") == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("rank", [0, 3])
def test_only_a_pipelines_tied_weight_waits_for_the_end_of_the_pass(folder, rank):
    log = (folder / "logs" / f"{rank}.log").read_text()
    counts = [tuple(map(int, pair)) for pair in re.findall(r"early buckets: (\d+) of (\d+)", log)]
    assert min(total for _, total in counts) > 3
    late = [total - early for early, total in counts]
    assert late == [name == "tied-pipeline" for name in CASES for _ in range(STEPS)]
