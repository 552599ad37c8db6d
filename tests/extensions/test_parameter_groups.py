"""Multipliers by name: the update follows the formula, also within a fused parameter."""

import pytest
import torch

from megatron_lite import OPTIMIZER_FACTORIES, PARAMETER_GROUPS, ParameterGroup, main
from megatron_lite.formats.checkpoint.store import find_checkpoint
from tests.engine.layouts import PIPELINE, SEQUENCE, assert_same_weights, with_gathering
from tests.reference import random_decoder, tensors_of
from tests.support import EXPERTS, job, train, train_on_ranks, weights

GROUPS = [
    "layers.* lr_mult=2",
    "*.key.weight lr_mult=0.25 wd_mult=3",  # between the query and the value, in one parameter
    "*.gate.weight wd_mult=0",
    "embedding.* lr_mult=0",
]
STEP = {"train_iters": 1, "lr_decay_style": "constant", "eval_iters": 0, "adam_eps": 1e-6}


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_an_update_follows_the_multipliers(corpus, tmp_path, optimizer):
    options = STEP | {"optimizer": optimizer, "lr": 0.01}
    train(job(corpus, tmp_path / "plain", **options, weight_decay=0))
    train(job(corpus, tmp_path / "run", **options, weight_decay=0.5, parameter_groups=GROUPS))
    stored = find_checkpoint(tmp_path / "run")
    start = tensors_of(random_decoder(stored.model_config, stored.config["seed"]))
    plain = weights(tmp_path / "plain")
    for name, found in weights(tmp_path / "run").items():
        lr, decay = {"layers": 2, "embedding": 0, "head": 1}[name.split(".")[0]], found.ndim - 1
        if name.endswith(".key.weight"):
            lr, decay = 0.25, 3
        if name.endswith(".gate.weight"):
            decay = 0
        step = plain[name] - start[name] - 0.01 * 0.5 * decay * start[name]
        torch.testing.assert_close(found, start[name] + lr * step, atol=1e-6, rtol=0, msg=name)


def test_yaml_and_a_script_give_groups_which_a_resume_must_keep(corpus, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text('parameter_groups:\n  - "*.key.weight wd_mult=3"\n')
    arguments = job(corpus, tmp_path / "run", **STEP, config=tmp_path / "run.yaml")
    PARAMETER_GROUPS.append(ParameterGroup("head.*", lr_mult=2))
    try:
        train(arguments)
    finally:
        PARAMETER_GROUPS.clear()
    stored = find_checkpoint(tmp_path / "run").config["parameter_groups"]
    assert stored == ["head.* lr_mult=2.0", "*.key.weight wd_mult=3.0"]
    assert main(["train", *arguments]) == 2
    assert "holds another run, at step 1: --parameter-groups head.*" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ("attention lr_mult=2", "matches no trained tensor"),
        ("*norm.weight wd_mult=2", "no weight decay to multiply"),
        ("*.experts.3.* lr_mult=2", "apart from the other experts"),
        ("*.expert_bias lr_mult=2", "matches no trained tensor"),
        ("*.key.weight lr_mult=2", "that Muon joins it with"),
        ("*.experts.*.up.weight wd_mult=2", "that Muon joins it with"),
        *((f"head.* {rest}", "cannot read") for rest in ("", "lr=2", "lr_mult=-1", "wd_mult=nan")),
    ],
)
def test_a_dry_run_refuses(corpus, tmp_path, capsys, group, message):
    options = {"optimizer": "muon", "no_muon_split_qkv": True, "no_muon_split_gate_up": True}
    options |= {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    arguments = job(
        corpus, tmp_path / "run", EXPERTS, **options, parameter_groups=[group], dry_run=True
    )
    assert main(["train", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_factory_may_not_merge_them(corpus, tmp_path, monkeypatch, capsys):
    def merging(groups, _):
        return torch.optim.SGD([p for group in groups for p in group["params"]])

    monkeypatch.setitem(OPTIMIZER_FACTORIES, "merging", merging)
    arguments = job(corpus, tmp_path / "run", optimizer="merging", parameter_groups=GROUPS)
    assert main(["train", *arguments]) == 2
    assert "merges groups" in capsys.readouterr().err


@pytest.mark.slow
def test_the_layout_changes_nothing(corpus, tmp_path):
    options = {"optimizer": "muon", "parameter_groups": GROUPS, "train_iters": 3, "adam_eps": 1e-6}
    layouts = {
        "zero2": {"zero_stage": 2},
        "zero3": with_gathering({"zero_stage": 3}),
        "sequence": SEQUENCE | {"recompute_granularity": "selective"},
        "pipeline": PIPELINE,
        "experts": {"expert_model_parallel_size": 2},
    }
    dense = {"num_experts": None} | {key: None for key in EXPERTS if key.startswith("moe_")}
    jobs = []
    for name, layout in layouts.items():
        model = EXPERTS | dense if "zero" in name else EXPERTS
        jobs.append(job(corpus, tmp_path / name, model, **options | layout))
    train_on_ranks(2, jobs, tmp_path / "logs")
    train(job(corpus, tmp_path / "dense", EXPERTS | dense, **options))
    train(job(corpus, tmp_path / "sparse", EXPERTS, **options))
    for name in layouts:
        expected = weights(tmp_path / ("dense" if "zero" in name else "sparse"))
        assert_same_weights(tmp_path / name, expected, 1e-4)
