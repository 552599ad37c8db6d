"""A mixture of experts trains as on one rank, under expert parallelism and beside every axis."""

import pytest
import torch

from tests.engine.layouts import (
    CONTEXT,
    MASKED,
    OFFLOAD,
    PIPELINE,
    SEQUENCE,
    TENSOR,
    allow_fp16,
    assert_same_run,
    assert_same_weights,
    with_gathering,
)
from tests.reference import train_plainly
from tests.support import EXPERTS, job, series, train, train_on_ranks, weights, write_corpus

EXPERT = {"expert_model_parallel_size": 2}
BIAS = "layers.1.mlp.router.expert_bias"
ON_TWO = {
    "expert": EXPERT,
    "zero3": {"zero_stage": 3},
    "pipeline": PIPELINE | {"pipeline_model_parallel_layout": "Et|ttL"},  # no experts at first
}
ON_MORE = {
    "expert-selective": (2, EXPERT | {"recompute_granularity": "selective", "micro_batch_size": 1}),
    "expert-context": (2, EXPERT | CONTEXT),
    "sequence": (2, SEQUENCE),
    "expert-recomputed-offload": (2, EXPERT | OFFLOAD | {"recompute_granularity": "full"}),
    "zero1": (2, {}),
    "zero2": (2, {"zero_stage": 2}),
    "tensor": (2, TENSOR),
    "expert-4": (4, {"expert_model_parallel_size": 4}),
    "expert-data": (4, EXPERT),
    "expert-tensor": (4, EXPERT | TENSOR),
    "expert-sequence": (4, EXPERT | SEQUENCE | {"recompute_granularity": "selective"}),
    "expert-pipeline": (4, EXPERT | PIPELINE),
    "expert-chunks": (4, EXPERT | PIPELINE | {"pipeline_model_parallel_layout": "Et|t|t|L"}),
    "every-axis": (8, EXPERT | SEQUENCE | CONTEXT | PIPELINE),
}
# With its default epsilon Sophia steps by the sign of a gradient that is all rounding.
OPTIMIZERS = {"muon": {}, "sophiag": {"sophiag_eps": 1e-5, "sophiag_rho": 0.5}, "sgd": {}}
FIGURES = ("seq_load_balancing_loss", "router_z_loss", "max_expert_load")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("experts")


@pytest.fixture(scope="module")
def arguments(folder):
    corpus = write_corpus(folder / "corpus")
    common = MASKED | {"distributed_timeout_minutes": 3}
    return lambda name, **flags: job(
        corpus, folder / name, EXPERTS, **common | with_gathering(flags)
    )


@pytest.fixture(scope="module")
def one_rank(arguments):
    train(arguments("one", save_interval=5))


@pytest.fixture(scope="module")
def two_ranks(folder, arguments, one_rank):
    jobs = [arguments(name, **layout) for name, layout in ON_TWO.items()]
    jobs += [arguments("stopped", **EXPERT, exit_interval=5)]
    jobs += [arguments("resumed", **EXPERT, exit_interval=5), arguments("resumed", **EXPERT)]
    jobs += [arguments("widened", **EXPERT, load=folder / "one", load_tag="iter_0000005")]
    jobs += [arguments(f"bf16-{name}", bf16=True, **ON_TWO[name]) for name in ("expert", "zero3")]
    train_on_ranks(2, jobs, folder / "logs")


def assert_same_experts(run, expected):
    assert_same_run(run, expected, 1e-5)
    assert_same_weights(run, weights(expected), 1e-4)
    for key in FIGURES:
        assert series(run, key) == pytest.approx(series(expected, key), abs=1e-5), key
    assert series(run, "expert_load_percent") == series(expected, "expert_load_percent")
    assert weights(run)[BIAS].equal(weights(expected)[BIAS])


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_one_rank_equals_plain_pytorch_with_each_expert_a_matrix(folder, arguments, optimizer):
    unbalanced = {"moe_aux_loss_coeff": 0, "moe_z_loss_coeff": 0, "moe_router_bias_update_rate": 0}
    words = arguments(f"plain-{optimizer}", optimizer=optimizer, **unbalanced)
    expected = train_plainly(words)
    train(words)
    assert series(folder / f"plain-{optimizer}") == pytest.approx(expected["loss"], abs=1e-5)
    assert_same_weights(folder / f"plain-{optimizer}", expected["weights"], 1e-4)


@pytest.mark.parametrize("name", ON_TWO)
def test_two_ranks_equal_one(folder, two_ranks, name):
    assert_same_experts(folder / name, folder / "one")
    assert weights(folder / name)[BIAS].any()


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_equals_one_rank(folder, arguments, tmp_path, optimizer):
    options = {"optimizer": optimizer, **OPTIMIZERS[optimizer]}
    train(arguments(optimizer, **options))
    train_on_ranks(2, [arguments(f"{optimizer}-2", **options, **EXPERT)], tmp_path)
    assert_same_experts(folder / f"{optimizer}-2", folder / optimizer)


@pytest.mark.parametrize("name", ["expert", "zero3"])
def test_bf16_tracks_fp32_and_keeps_the_bias_in_fp32(folder, two_ranks, name):
    run = folder / f"bf16-{name}"
    assert series(run) == pytest.approx(series(folder / "one"), abs=0.01)
    assert series(run, "grad_norm") == pytest.approx(series(folder / "one", "grad_norm"), rel=0.05)
    moves = weights(run)[BIAS] / EXPERTS["moe_router_bias_update_rate"]
    assert moves.any()
    torch.testing.assert_close(moves, moves.round())


def test_a_resume_is_bit_identical(folder, two_ranks):
    assert series(folder / "resumed") == series(folder / "expert")
    torch.testing.assert_close(
        weights(folder / "resumed"), weights(folder / "expert"), atol=0, rtol=0
    )


def test_a_checkpoint_resumes_at_another_expert_size(folder, arguments, two_ranks):
    train(arguments("stopped"))
    assert_same_experts(folder / "stopped", folder / "one")
    assert series(folder / "widened") == pytest.approx(series(folder / "one")[5:], abs=1e-5)
    assert_same_weights(folder / "widened", weights(folder / "one"), 1e-4)


def test_a_skipped_step_moves_no_bias_and_logs_no_load(folder, arguments, monkeypatch):
    allow_fp16(monkeypatch)
    scale = {"fp16": True, "initial_loss_scale": 2**40, "hysteresis": 1}
    train(arguments("overflowing", **scale, exit_interval=3))
    assert series(folder / "overflowing", "skipped_steps") == [1, 1, 1]
    assert not weights(folder / "overflowing")[BIAS].any()
    assert not series(folder / "overflowing", "max_expert_load")


def test_a_rank_whose_experts_get_no_token_equals_one_rank(folder, arguments, tmp_path):
    """A step of the bias that is larger than any score sends every token to the same experts."""
    skewed = {"num_experts": 2, "moe_router_topk": 1, "moe_router_bias_update_rate": 2}
    skewed |= {"moe_router_num_groups": None, "moe_router_group_topk": None}
    train(arguments("skewed", **skewed))
    train_on_ranks(2, [arguments("skewed-2", **skewed, **EXPERT)], tmp_path)
    assert max(series(folder / "skewed", "idle_experts")) > 0
    assert_same_experts(folder / "skewed-2", folder / "skewed")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_further_layouts_equal_one_rank(folder, arguments, one_rank, tmp_path, ranks):
    names = [name for name, (count, _) in ON_MORE.items() if count == ranks]
    train_on_ranks(ranks, [arguments(name, **ON_MORE[name][1]) for name in names], tmp_path)
    for name in names:
        assert_same_experts(folder / name, folder / "one")


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [None, "selective", "full"])
def test_compiled_experts_on_two_ranks_equal_one(folder, arguments, one_rank, tmp_path, recompute):
    words = arguments(
        f"compiled-{recompute}", **EXPERT, compile=True, recompute_granularity=recompute
    )
    train_on_ranks(2, [words], tmp_path)
    assert_same_experts(folder / f"compiled-{recompute}", folder / "one")
