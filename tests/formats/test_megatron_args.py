"""The model that the arguments in a Megatron checkpoint describe."""

import pytest

from megatron_lite.formats.megatron.args import read_args
from megatron_lite.runtime.errors import UserError

SIZES = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4}


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ({"num_query_groups": 1, "group_query_attention": False}, {"num_key_value_heads": None}),
        ({"norm_epsilon": 0.5}, {"layernorm_epsilon": 0.5}),
        ({"rotary_base": 77}, {"rotary_position_embeddings_theta": 77}),
        ({"rotary_percent": 0.5}, {"rotary_percent": 0.5}),
        ({"add_bias_linear": False, "add_qkv_bias": True}, {"add_qkv_bias": True}),
        ({"qk_layernorm": True}, {"qk_layernorm": True}),
        ({"window_size": (7, 0)}, {"sliding_window": 8}),
        ({"bias_gelu_fusion": False}, {"openai_gelu": False}),
        (
            {"rotary_seq_len_interpolation_factor": 2},
            {"rope_scaling_type": "linear", "rope_scaling_factor": 2},
        ),
        (
            {"use_rope_scaling": True, "rope_scaling_factor": 32.0},
            {"rope_scaling_type": "llama3", "rope_scaling_factor": 32},
        ),
    ],
)
def test_nvidias_settings_cross(args, options):
    assert options.items() <= vars(read_args(SIZES | args, 300, "")).items()


@pytest.mark.parametrize(
    ("version", "is_core"),
    [
        ({"zero_stage": 1}, False),
        ({"use_mcore_models": False}, False),
        ({"use_mcore_models": True}, True),
        ({"deprecated_use_mcore_models": False, "use_legacy_models": True}, False),
        ({"deprecated_use_mcore_models": False, "use_legacy_models": False}, True),
        ({"deprecated_use_mcore_models": False}, True),
    ],
)
def test_gelu_has_the_form_that_the_run_computed(version, is_core):
    def is_tanh(**args):
        return read_args(SIZES | version | args, 300, "").openai_gelu

    assert is_tanh(bias_gelu_fusion=True) and not is_tanh(bias_gelu_fusion=False)
    assert is_tanh(openai_gelu=True) != is_core
    assert is_tanh(bias_gelu_fusion=True, onnx_safe=True) == is_core
    assert is_tanh(use_te_activation_func=True) == is_core


def test_zero_centred_norms_and_squared_relu_keep_their_meaning():
    for name in ("apply_layernorm_1p", "layernorm_zero_centered_gamma"):
        config = read_args(SIZES | {name: True, "squared_relu": True}, 300, "")
        assert config.apply_layernorm_1p and config.squared_relu and not config.openai_gelu


@pytest.mark.parametrize(
    "args",
    [
        {"attention_output_gate": True},
        {"apply_residual_connection_post_layernorm": True},
        {"moe_latent_size": 8},
        {"num_experts": [8]},
        {"position_embedding_type": "alibi"},
        {"window_size": (7, 7)},
    ],
)
def test_a_setting_that_we_cannot_represent_is_refused_by_name(args):
    with pytest.raises(UserError, match=f"cannot be imported: {next(iter(args))} ="):
        read_args(SIZES | args, 300, "")
