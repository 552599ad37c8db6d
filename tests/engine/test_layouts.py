"""Every layout computes what one rank does, and one rank what plain PyTorch does."""

import pytest
import torch

from megatron_lite.model.kernels import linear as matmul
from tests.engine.layouts import (
    MODELS,
    ON_TWO_RANKS,
    PIPELINE,
    TENSOR,
    assert_same_run,
    assert_same_weights,
    with_gathering,
)
from tests.reference import train_plainly
from tests.support import job, series, train, train_on_ranks, weights, write_corpus

RAMP_UP = {"rampup_batch_size": [4, 4, 24], "global_batch_size": 12}
MORE_ON_TWO_RANKS = {
    "zero3-recomputed": {"zero_stage": 3, "recompute_granularity": "full"},
    "zero3-selective": {"zero_stage": 3, "recompute_granularity": "selective"},
    "pipeline-recomputed": PIPELINE | {"recompute_granularity": "full", "micro_batch_size": 1},
    "tensor-recomputed": TENSOR | {"recompute_granularity": "selective"},
}
CASES = {
    f"{model}-{name}": (model, layout)
    for model in MODELS
    for name, layout in (ON_TWO_RANKS | MORE_ON_TWO_RANKS).items()
}
# Offloading and recomputation are in the pairwise sample too.
QUICK = [f"{m}-{n}" for m in MODELS for n in ("zero1", "zero2", "zero3", "pipeline", "tensor")]
FURTHER = [name for name in CASES if name not in QUICK]
BF16_LAYOUTS = (
    "zero1",
    "zero2",
    "zero3",
    "zero1-offload",
    "pipeline",
    "tensor",
)
RAMPED_LAYOUTS = ("zero1", "zero2", "zero3", "pipeline")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


@pytest.fixture(scope="module")
def arguments(folder):
    corpus = write_corpus(folder / "corpus")

    def of(name, model, **options):
        return job(corpus, folder / name, **MODELS[model] | with_gathering(options))

    return of


@pytest.fixture(scope="module")
def one_rank(arguments):
    for model in MODELS:
        train(arguments(model, model))
    train(arguments("ramped", "tied", **RAMP_UP))


@pytest.fixture(scope="module")
def two_ranks(folder, arguments, one_rank):
    jobs = [arguments(name, CASES[name][0], **CASES[name][1]) for name in QUICK]
    jobs += [arguments(f"bf16-{n}", "tied", bf16=True, **ON_TWO_RANKS[n]) for n in BF16_LAYOUTS]
    jobs += [arguments(f"ramped-{n}", "tied", **RAMP_UP, **ON_TWO_RANKS[n]) for n in RAMPED_LAYOUTS]
    train_on_ranks(2, jobs, folder / "logs")


@pytest.mark.parametrize("name", ["tied", "untied", "ramped"])
def test_one_rank_equals_plain_pytorch(folder, arguments, one_rank, name):
    model, options = ("tied", RAMP_UP) if name == "ramped" else (name, {})
    expected = train_plainly(arguments("unused", model, **options))
    assert min(expected["grad_norm"]) > 0.3, "clipping has to be active"
    assert expected["loss"][-1] < expected["loss"][0] - 0.1
    for key in ("loss", "grad_norm"):
        assert series(folder / name, key) == pytest.approx(expected[key], abs=1e-5)
    assert_same_weights(folder / name, expected["weights"], 1e-4)


@pytest.mark.parametrize("size", [1, 8])
def test_the_micro_batch_size_changes_nothing(folder, arguments, one_rank, size):
    train(arguments(f"micro-{size}", "untied", micro_batch_size=size))
    assert_same_run(folder / f"micro-{size}", folder / "untied")


@pytest.fixture(scope="module")
def further(folder, arguments, one_rank):
    jobs = [arguments(name, CASES[name][0], **CASES[name][1]) for name in FURTHER]
    train_on_ranks(2, jobs, folder / "further-logs")


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in FURTHER)]
)
def test_two_ranks_equal_one(request, folder, name):
    request.getfixturevalue("two_ranks" if name in QUICK else "further")
    assert_same_run(folder / name, folder / CASES[name][0])
    assert_same_weights(folder / name, weights(folder / CASES[name][0]), 1e-4)


@pytest.mark.parametrize("name", BF16_LAYOUTS)
def test_bf16_tracks_fp32_within_its_rounding(folder, two_ranks, name):
    run, expected = folder / f"bf16-{name}", folder / "tied"
    assert series(run) != series(expected)
    assert series(run) == pytest.approx(series(expected), abs=0.01)
    assert series(run, "grad_norm") == pytest.approx(series(expected, "grad_norm"), rel=0.02)
    master = weights(run)["layers.0.mlp.up.weight"]
    assert (master != master.bfloat16().float()).float().mean() > 0.9


@pytest.mark.slow
def test_a_compiled_layer_equals_an_eager_one(folder, arguments, one_rank, tmp_path):
    torch.compiler.reset()
    train(arguments(tmp_path, "untied", compile=True, recompute_granularity="selective"))
    assert_same_run(tmp_path, folder / "untied")


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_bf16_tracks_fp32_with_or_without_instructions_for_it(
    folder, arguments, one_rank, tmp_path, monkeypatch, native, compiled
):
    monkeypatch.setattr(matmul, "cpu_multiplies", lambda _: native)
    torch.compiler.reset()
    train(arguments(tmp_path, "untied", bf16=True, compile=compiled))
    assert series(tmp_path) == pytest.approx(series(folder / "untied"), abs=0.01)


@pytest.mark.parametrize("name", RAMPED_LAYOUTS)
def test_a_growing_batch_equals_one_ranks(folder, two_ranks, name):
    assert_same_run(folder / f"ramped-{name}", folder / "ramped")


@pytest.mark.parametrize(
    "moves",
    [
        pytest.param([(2, TENSOR), (1, {}), (2, {"zero_stage": 3}), (2, PIPELINE)], id="two-ranks"),
        pytest.param(
            [(8, PIPELINE | TENSOR), (1, {}), (2, {"zero_stage": 3}), (2, PIPELINE)],
            id="from-eight",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_run_that_moves_between_layouts_equals_an_unbroken_one(
    folder, arguments, one_rank, moves, tmp_path
):
    for (ranks, layout), last_step in zip(moves, [3, 5, 8, 10], strict=True):
        jobs = [arguments(tmp_path / m, m, exit_interval=last_step, **layout) for m in MODELS]
        if ranks > 1:
            train_on_ranks(ranks, jobs, tmp_path / "logs")
        for words in jobs if ranks == 1 else ():
            train(words)
    for model in MODELS:
        assert len(list((tmp_path / model).glob("iter_*"))) == 4
        assert_same_run(tmp_path / model, folder / model)


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        pytest.param(8, [PIPELINE | TENSOR], id="2x2x2", marks=pytest.mark.slow),
        pytest.param(
            4,
            [TENSOR | ON_TWO_RANKS[n] for n in ("zero2", "zero3", "zero3-offload")] + [PIPELINE],
            id="four",
            marks=pytest.mark.slow,
        ),
        pytest.param(4, [PIPELINE | TENSOR], id="pipeline-and-tensor"),
        pytest.param(3, [{"pipeline_model_parallel_size": 3}], id="three-stages"),
    ],
)
def test_more_ranks_equal_one(folder, arguments, one_rank, tmp_path, ranks, layouts):
    runs = {tmp_path / f"{m}-{i}": (m, layout) for m in MODELS for i, layout in enumerate(layouts)}
    jobs = [arguments(run, model, **layout) for run, (model, layout) in runs.items()]
    train_on_ranks(ranks, jobs, tmp_path / "logs")
    for run, (model, _) in runs.items():
        assert_same_run(run, folder / model)


@pytest.mark.slow
def test_compiled_layers_equal_eager_ones(folder, arguments, one_rank, tmp_path):
    layouts = [
        {"zero_stage": 3},
        {"zero_stage": 3, "recompute_granularity": "selective"},
        PIPELINE | {"recompute_granularity": "full"},
        TENSOR,
    ]
    runs = {tmp_path / f"{m}-{i}": (m, layout) for m in MODELS for i, layout in enumerate(layouts)}
    jobs = [arguments(run, m, compile=True, **layout) for run, (m, layout) in runs.items()]
    train_on_ranks(2, jobs, tmp_path / "logs")
    assert "Compiling the layers" in (tmp_path / "logs" / "0.log").read_text()
    for run, (model, _) in runs.items():
        assert_same_run(run, folder / model)
