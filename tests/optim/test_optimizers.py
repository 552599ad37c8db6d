"""Each optimizer against a plain one-process implementation of its rule."""

import pytest
import torch

from megatron_lite import OPTIMIZER_FACTORIES, main
from tests.engine.layouts import ON_TWO_RANKS, PIPELINE, TENSOR, assert_same_weights, with_gathering
from tests.reference import train_plainly
from tests.support import LLAMA, job, series, train, train_on_ranks, weights, write_corpus

TIED_LLAMA = LLAMA | {"untie_embeddings_and_output_weights": False}
# With the default epsilon a coordinate whose momentum is nearly 0 takes a full step by its sign,
# so rounding alone would part two correct runs.
SOPHIA = {"optimizer": "sophiag", "sophiag_eps": 1e-5, "sophiag_rho": 0.5, "sophiag_beta1": 0.8}
OPTIMIZERS = {
    "adam": {"optimizer": "adam", "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_eps": 1e-5},
    "sgd": {"optimizer": "sgd", "sgd_momentum": 0.7, "lr": 0.3},
    "sophia": SOPHIA | {"sophiag_hessian_interval": 4, "sophiag_beta2": 0.9},
    "sign-momentum": SOPHIA | {"sophiag_hessian_interval": 0},
    "muon": {"optimizer": "muon", "muon_momentum": 0.9, "muon_ns_steps": 5},
    "nvidias-muon": {
        "optimizer": "muon",
        "no_muon_nesterov": True,
        "muon_extra_scale_factor": 1.0,
        "muon_coefficient_type": "quintic",
        "muon_ns_steps": 6,
        "lr": 6e-4,
        "no_muon_split_gate_up": True,
    },
    "joined-muon": {
        "optimizer": "muon",
        "no_muon_split_qkv": True,
        "no_muon_split_gate_up": True,
        "muon_scale_mode": "unit_rms_norm",
        "muon_extra_scale_factor": 1.0,
    },
    "muon-and-lion": {
        "optimizer": "muon",
        "muon_scalar_optimizer": "lion",
        "muon_scale_mode": "shape_scaling",
    },
    "lion": {"optimizer": "lion", "lion_beta1": 0.8, "lion_beta2": 0.9, "lr": 1e-3},
}
LAYOUTS = ("zero1", "zero2", "zero3", "zero2-offload", "pipeline", "tensor")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("optimizers")


@pytest.fixture(scope="module")
def arguments(folder):
    corpus = write_corpus(folder / "corpus")

    def of(run, name, **options):
        common = {"eod_mask_loss": True, "eval_iters": 0, "micro_batch_size": 4}
        settings = common | OPTIMIZERS.get(name, {"optimizer": name}) | with_gathering(options)
        return job(corpus, folder / run, TIED_LLAMA, **settings)

    return of


@pytest.fixture(scope="module")
def expected(arguments):
    return {name: train_plainly(arguments("unused", name)) for name in OPTIMIZERS}


@pytest.fixture(scope="module")
def two_ranks(folder, arguments):
    """Each run stops halfway, so a resume is part of every comparison."""
    jobs = [
        arguments(f"{name}-{layout}", name, exit_interval=6, **ON_TWO_RANKS[layout])
        for name in ("sophia", "muon")
        for layout in LAYOUTS
        for _ in range(2)
    ]
    jobs += [arguments(f"{name}-bf16", name, bf16=True) for name in ("sophia", "muon")]
    train_on_ranks(2, jobs, folder / "logs")


def assert_follows_the_rule(run, expected):
    for key in ("loss", "grad_norm"):
        assert series(run, key) == pytest.approx(expected[key], abs=1e-4)
    assert_same_weights(run, expected["weights"], 2e-4)
    if expected["clipped"][0] is not None:
        assert series(run, "sophia_clipped_share") == pytest.approx(expected["clipped"], abs=1e-3)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_rank_follows_the_rule_across_a_resume(folder, arguments, expected, name):
    for _ in range(2):
        train(arguments(name, name, exit_interval=6))
    assert_follows_the_rule(folder / name, expected[name])


def test_the_hessian_estimate_leaves_some_coordinates_unclipped(expected):
    assert 0.05 < expected["sophia"]["clipped"][-1] < expected["sign-momentum"]["clipped"][-1] - 0.1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["sophia", "muon"])
def test_two_ranks_follow_the_rule_across_a_resume(folder, expected, two_ranks, name, layout):
    assert_follows_the_rule(folder / f"{name}-{layout}", expected[name])


@pytest.mark.parametrize("name", ["sophia", "muon"])
def test_bf16_tracks_the_rule(folder, expected, two_ranks, name):
    assert series(folder / f"{name}-bf16") == pytest.approx(expected[name]["loss"], abs=0.01)


@pytest.mark.slow
def test_joined_matrices_follow_the_rule_on_every_layout(folder, arguments):
    experts = {"num_experts": 4, "moe_shared_expert_intermediate_size": 8}
    experts |= {"moe_router_load_balancing_type": "none"}
    runs = {layout: ON_TWO_RANKS[layout] for layout in LAYOUTS}
    runs["experts"] = experts | {"expert_model_parallel_size": 2}
    jobs = [arguments(f"joined-{name}", "joined-muon", **flags) for name, flags in runs.items()]
    train_on_ranks(2, jobs, folder / "logs")
    dense, sparse = (train_plainly(arguments("unused", "joined-muon", **f)) for f in ({}, experts))
    for name in runs:
        assert_follows_the_rule(folder / f"joined-{name}", sparse if name == "experts" else dense)


@pytest.mark.slow
def test_eight_ranks_follow_the_rule(folder, arguments, expected):
    names = ("sophia", "muon")
    jobs = [arguments(f"{name}-eight", name, **PIPELINE, **TENSOR) for name in names]
    train_on_ranks(8, jobs, folder / "logs")
    for name in names:
        assert_follows_the_rule(folder / f"{name}-eight", expected[name])


def test_a_registered_optimizer_trains_and_resumes_with_its_own_rates(
    folder, arguments, monkeypatch
):
    def rmsprop(groups, config):
        frozen = [g | {"lr": 0.0} if g["name"] == "embeddings" else g for g in groups]
        return torch.optim.RMSprop(frozen, alpha=config.adam_beta2, momentum=0.5)

    monkeypatch.setitem(OPTIMIZER_FACTORIES, "rmsprop", rmsprop)
    train(arguments("whole", "rmsprop", save_interval=1))
    for _ in range(2):
        train(arguments("halves", "rmsprop", exit_interval=6))
    assert series(folder / "halves") == series(folder / "whole")
    first, last = weights(folder / "whole", "1"), weights(folder / "whole")
    assert [name for name in last if last[name].equal(first[name])] == ["embedding.words.weight"]


def test_an_optimizer_that_is_not_element_wise_is_refused_at_once(arguments, monkeypatch, capsys):
    class KeepsNorms(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                self.state[group["params"][0]]["norm"] = group["params"][0].grad.norm()

    monkeypatch.setitem(OPTIMIZER_FACTORIES, "norms", lambda groups, _: KeepsNorms(groups))
    assert main(["train", *arguments("norms", "norms")]) == 2
    assert "keeps 'norm'" in capsys.readouterr().err
