"""Sequence and context parallelism compute what one rank does."""

import re
from pathlib import Path

import pytest

from tests.backends import tiny_transformers
from tests.engine.layouts import (
    CONTEXT,
    MODELS,
    PIPELINE,
    SEQUENCE,
    TENSOR,
    assert_same_run,
    assert_same_weights,
    with_gathering,
)
from tests.support import (
    LLAMA,
    job,
    output_of,
    series,
    train,
    train_on_ranks,
    weights,
    write_corpus,
)

VARIANTS = MODELS | {
    "sophia": {"model": LLAMA | {"sliding_window": 5}, "optimizer": "sophiag"},
    "one-key-head": {"model": LLAMA | {"num_key_value_heads": 1}, "micro_batch_size": 1},
}
WATCHER = Path(__file__).with_name("watch_masks.py")
ZERO3_FULL = {"zero_stage": 3, "recompute_granularity": "full"}
ZERO2_SELECTIVE = {"zero_stage": 2, "recompute_granularity": "selective"}
COMPILED = {"compile": True}
LAUNCHES = {
    "two": (
        2,
        [
            ("tied", SEQUENCE | ZERO3_FULL),
            ("tied", CONTEXT | ZERO2_SELECTIVE),
            ("sophia", CONTEXT),
        ],
    ),
    "two-more": (
        2,
        [
            ("untied", SEQUENCE | ZERO2_SELECTIVE),
            ("sophia", SEQUENCE),
            ("untied", CONTEXT | ZERO3_FULL),
            ("one-key-head", CONTEXT),
        ],
    ),
    "four": (
        4,
        [
            ("untied", SEQUENCE | CONTEXT | {"zero_stage": 3}),
            ("sophia", TENSOR | CONTEXT),
            ("untied", {"context_parallel_size": 4}),
            ("tied", CONTEXT),
            ("tied", SEQUENCE | {"zero_stage": 3}),
            ("tied", SEQUENCE | PIPELINE),
            ("untied", CONTEXT | PIPELINE),
        ],
    ),
    "eight": (8, [("tied", SEQUENCE | CONTEXT | PIPELINE), ("untied", SEQUENCE | CONTEXT)]),
    "compiled": (
        2,
        [
            ("tied", SEQUENCE | COMPILED | {"zero_stage": 3}),
            ("untied", SEQUENCE | COMPILED | {"recompute_granularity": "selective"}),
            ("untied", CONTEXT | COMPILED),
        ],
    ),
}


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    corpora = [1, write_corpus(folder / "first"), 2, write_corpus(folder / "second", seed=1)]
    return lambda run, variant, layout: job(
        corpora, run, **VARIANTS[variant] | with_gathering(layout)
    )


@pytest.mark.slow  # The pairwise sample has these axes too.
@pytest.mark.parametrize("launch", LAUNCHES)
def test_ranks_that_split_the_sequence_equal_one(arguments, tmp_path, launch):
    ranks, cases = LAUNCHES[launch]
    runs = {tmp_path / f"{variant}-{n}": (variant, each) for n, (variant, each) in enumerate(cases)}
    train_on_ranks(ranks, [arguments(run, *case) for run, case in runs.items()], tmp_path / "logs")
    for variant in dict(cases):
        train(arguments(tmp_path / variant, variant, {}))
    for run, (variant, _) in runs.items():
        assert_same_run(run, tmp_path / variant, 1e-5)
        if variant != "sophia":  # It divides by a curvature that can be as small as rounding.
            assert_same_weights(run, weights(tmp_path / variant), 1e-4)
        found, expected = (series(r, "valid_loss_by_corpus")[-1] for r in (run, tmp_path / variant))
        assert len(expected) == 2 and found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("rows", ["packed", "alone"])
def test_fine_tuning_on_rows_of_uneven_length_equals_one_rank(tuned, rows):
    for name in ("sequence", "context"):
        for key in ("loss", "grad_norm", "valid_loss"):
            expected = series(tuned / f"{rows}-one", key)
            assert expected and series(tuned / f"{rows}-{name}", key) == pytest.approx(
                expected, rel=1e-5
            )


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    model, jobs = tiny_transformers.save_tiny(folder / "model", "llama"), []
    for rows, options in {"packed": {}, "alone": {"no_packing": True}}.items():
        train(tiny_transformers.job(model, folder / f"{rows}-one", **options))
        for name, layout in {"sequence": SEQUENCE, "context": CONTEXT}.items():
            jobs.append(tiny_transformers.job(model, folder / f"{rows}-{name}", **options | layout))
    train_on_ranks(2, jobs, folder / "logs", WATCHER)
    assert "padded" in output_of(folder / "logs"), "some rows must not divide among the ranks"
    return folder


def test_ranks_drop_the_same_places_only_where_they_have_the_same_values(arguments, tmp_path):
    dropout = {"hidden_dropout": 0.5, "attention_dropout": 0.5, "train_iters": 1, "eval_iters": 0}
    layouts = (TENSOR, SEQUENCE, CONTEXT)
    jobs = [arguments(None, "tied", layout | dropout) for layout in layouts]
    train_on_ranks(2, jobs, tmp_path, WATCHER)
    _, *logs = (tmp_path / "0.log").read_text().split("job:")
    for log, hidden in zip(logs, ("same", "other", "other"), strict=True):
        assert set(re.findall(r"(\w+) hidden masks", log)) == {hidden}
        assert set(re.findall(r"(\w+) attention masks", log)) == {"other"}
