"""The options of a mixture of experts, and Megatron's other flags for them."""

import pytest

from megatron_lite.config.checks import resolve
from megatron_lite.config.experts import balancing_warnings
from megatron_lite.runtime.errors import UserError
from tests.config.requests import request, resolved

EXPERTS = "--num-experts 8 --disable-bias-linear --num-layers 4"
KIND = "--moe-router-load-balancing-type"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{KIND} sinkhorn", "sinkhorn is not supported"),
        ("--moe-expert-capacity-factor 1", "dropless"),
        ("--moe-router-dtype fp64", "routing is in fp32"),
        ("--topk 2", "--topk: Megatron-DeepSpeed's expert layer"),
        ("--add-mlp-bias", "Experts have no biases"),
        ("--moe-router-topk 9", "more than --num-experts 8"),
        ("--moe-router-topk 1", "needs --moe-router-pre-softmax"),
        ("--moe-router-enable-expert-bias", "needs --moe-router-score-function sigmoid"),
        ("--moe-router-num-groups 3 --moe-router-group-topk 1", "must divide --num-experts"),
        ("--moe-router-num-groups 8 --moe-router-group-topk 1", "must hold 2 experts"),
        ("--moe-layer-freq [0,1]", "a list of 4 zeros and ones"),
        ("--moe-layer-freq 0", "--moe-layer-freq takes"),
        ("--moe-aux-loss-coeff 1 2", "one --moe-aux-loss-coeff for each"),
        ("--expert-model-parallel-size 3", "3 must divide --num-experts 8"),
        ("--num-experts 1 --moe-z-loss-coeff 1", "does nothing without --num-experts above 1"),
        ("--expert-parallel-size 2", "Did you mean --expert-model-parallel-size"),
        ("--tensor-parallel-size 2", "Did you mean --tensor-model-parallel-size"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(line, message):
    with pytest.raises(UserError, match=message):
        resolved(f"{EXPERTS} {line}", world_size=3)


@pytest.mark.parametrize(("text", "layers"), [("2", [0, 2]), ("[0]+[1]*3", [1, 2, 3])])
def test_the_layers_with_experts_are_megatrons(text, layers):
    assert resolved(f"{EXPERTS} --moe-layer-freq {text}").model.expert_layers == layers


def test_turning_a_block_off_drops_what_a_preset_says_of_it():
    asked = request("--preset deepseek-v3 --num-experts 1 --no-multi-latent-attention --dry-run")
    config = resolve(asked.config(), asked.world_size)
    assert (config.model.expert_layers, config.model.q_lora_rank) == ([], None)
    assert (config.parallel.expert_model_parallel_size, config.model.num_layers) == (1, 61)


def test_a_yaml_list_is_a_pattern_of_layers(tmp_path):
    (tmp_path / "run.yaml").write_text("moe_layer_freq: [0, 1, 0, 1]\n")
    asked = request(f"{EXPERTS} --config {tmp_path}/run.yaml")
    assert asked.config().model.expert_layers == [1, 3]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("", ["Nothing balances"]),
        ("--moe-aux-loss-coeff 1", ["depends on --micro-batch-size"]),
        (
            f"{KIND} seq_aux_loss global_aux_loss --moe-aux-loss-coeff 1 1",
            ["global_aux_loss"],
        ),
        (f"{KIND} seq_aux_loss --moe-aux-loss-coeff 1", []),
        ("--moe-router-score-function sigmoid --moe-router-enable-expert-bias", []),
    ],
)
def test_a_run_is_told_if_its_balancing_follows_the_layout_or_is_off(line, said):
    warnings = balancing_warnings(resolved(f"{EXPERTS} {line}").model)
    assert all(part in warning for part, warning in zip(said, warnings, strict=True))
