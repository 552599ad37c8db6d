"""The presets of today's architectures, against the published models and transformers."""

import math

import pytest
import torch
import transformers

from megatron_lite.config.checks import resolve
from megatron_lite.config.options import override
from megatron_lite.families.registry import write_config
from megatron_lite.model.decoder_spec import count_parameters, tensor_specs
from tests.config.requests import request
from tests.formats.models import load_hf
from tests.support import series, train

PUBLISHED = {
    "llama3-8b": ("llama", 8_030_261_248),
    "llama3-70b": ("llama", 70_553_706_496),
    "llama3-405b": ("llama", 405_853_388_800),
    "mixtral-8x7b": ("mixtral", 46_702_792_704),
    "qwen3-30b-a3b": ("qwen3_moe", 30_532_122_624),
    "olmoe-1b-7b": ("olmoe", 6_919_161_856),
    "olmo2-7b": ("olmo2", 7_298_617_344),
    "deepseek-v3": ("deepseek_v3", 671_026_419_200),  # with the expert biases, and without MTP
}
# What each config.json states that the number of parameters does not show. Positions are those of
# pretraining, before any stage on longer sequences.
KEYS = ("num_attention_heads", "rms_norm_eps", "max_position_embeddings", "rope_theta")
STATED = {
    "llama3-8b": ((32, 1e-5, 8192, 5e5), {}),
    "llama3-70b": ((64, 1e-5, 8192, 5e5), {}),
    "llama3-405b": ((128, 1e-5, 8192, 5e5), {}),
    "olmo2-7b": ((32, 1e-6, 4096, 5e5), {}),
    "mixtral-8x7b": (
        (32, 1e-5, 32768, 1e6),
        {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.02, "sliding_window": None},
    ),
    "qwen3-30b-a3b": ((32, 1e-6, 32768, 1e6), {"num_experts_per_tok": 8, "norm_topk_prob": True}),
    "olmoe-1b-7b": (
        (16, 1e-5, 4096, 1e4),
        {"num_experts_per_tok": 8, "norm_topk_prob": False, "clip_qkv": None},
    ),
    "deepseek-v3": (
        (128, 1e-6, 4096, 1e4),
        {"num_experts_per_tok": 8, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
        | {"n_group": 8, "topk_group": 4, "first_k_dense_replace": 3, "n_shared_experts": 1}
        | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    ),
}


def model_of(preset):
    asked = request(f"--preset {preset} --dry-run")
    return resolve(asked.config(), asked.world_size).model


@pytest.mark.parametrize("preset", PUBLISHED)
def test_a_preset_is_the_published_model(preset):
    family, parameters = PUBLISHED[preset]
    model = override(model_of(preset), mtp_num_layers=0)
    assert sum(math.prod(spec.shape) for spec in tensor_specs(model).values()) == parameters
    config = transformers.AutoConfig.for_model(**write_config(model))
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    theirs = network.state_dict()
    assert (config.model_type, sum(map(torch.numel, theirs.values()))) == (family, parameters)
    assert count_parameters(model) == network.num_parameters()
    stated = dict(zip(KEYS, STATED[preset][0], strict=True), **STATED[preset][1], hidden_act="silu")
    written = config.to_dict() | config.rope_parameters
    assert {key: written[key] for key in stated} == stated


@pytest.mark.parametrize(
    "preset", [*(name for name in STATED if STATED[name][1]), "shakespeare-moe"]
)
def test_a_preset_balances_in_a_way_that_no_layout_changes(preset):
    model = model_of(preset)
    assert model.moe_router_load_balancing_type == ("seq_aux_loss",)
    assert model.moe_aux_loss_coeff[0] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "family"), [("shakespeare-moe", "qwen3_moe"), ("shakespeare-hybrid", "qwen3_5_text")]
)
def test_a_small_preset_learns_and_is_exported(preset, family, tmp_path):
    (tmp_path / "text.txt").write_text("To be, or not to be, that is the question.\n" * 200)
    flags = "--train-iters 8 --lr-warmup-iters 0 --eval-iters 0 --log-interval 1 --export-hf"
    places = f"--train-data {tmp_path}/text.txt --data-cache-path {tmp_path} --save {tmp_path}/run"
    train(f"--preset {preset} {flags} {places} --seq-length 16".split())
    losses = series(tmp_path / "run")
    assert losses[-1] < losses[0] - 1
    assert load_hf(tmp_path / "run/hf").config.model_type == family
