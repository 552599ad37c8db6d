"""Each family's config and tensor names in both directions, against transformers."""

import pytest
import torch
import transformers

from megatron_lite.families.registry import FAMILIES, NoNativeForm, read_config
from megatron_lite.formats.hf.export import export_hf
from megatron_lite.formats.sources import open_source
from megatron_lite.runtime.errors import UserError
from tests.formats.models import (
    LLAMA,
    RandomModel,
    assert_same_tensors,
    convert,
    edit_json,
    gap,
    hf_model,
    load_hf,
    read_json,
    stored_tensors,
)


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


ORIGINAL = {"original_max_position_embeddings": 16}
# A family and the settings of its tiny model. A new family needs one line here.
MODELS = {
    "llama": ("llama", rope("default")),
    "llama tied, wide heads": ("llama", {"tie_word_embeddings": True, "head_dim": 16}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    "linear": ("llama", rope("linear", factor=4.0)),
    "llama3": (
        "llama",
        rope("llama3", factor=4.0, low_freq_factor=0.3, high_freq_factor=3.0, **ORIGINAL),
    ),
    "yarn": ("qwen2", rope("yarn", factor=4.0, **ORIGINAL)),
    "yarn tuned": (
        "llama",
        rope("yarn", factor=4.0, beta_fast=2.0, beta_slow=0.1, attention_factor=1.5, **ORIGINAL),
    ),
    "yarn mscale": ("llama", rope("yarn", factor=4.0, mscale=3.0, mscale_all_dim=0.5, **ORIGINAL)),
    "mistral": ("mistral", {"sliding_window": 5}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "qwen2 half windowed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3 first windowed": (
        "qwen3",
        {
            "attention_bias": True,
            "use_sliding_window": True,
            "sliding_window": 5,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "starcoder2": ("starcoder2", {"sliding_window": 5}),
    "stablelm": ("stablelm", {"use_qkv_bias": True}),
    "gpt2": ("gpt2", {}),
    "gpt2 untied": ("gpt2", {"tie_word_embeddings": False, "activation_function": "gelu"}),
    "gpt2 square": ("gpt2", {"n_inner": 32, "layer_norm_epsilon": 0.1}),
    "mixtral": ("mixtral", {"sliding_window": 5}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1], "head_dim": 16}),
    "qwen3_moe in every other layer": (
        "qwen3_moe",
        {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 5},
    ),
    "olmoe": ("olmoe", {"clip_qkv": 1.0, "attention_bias": True}),
    "olmo2": ("olmo2", {}),
    "glm4_moe": ("glm4_moe", {"use_qk_norm": True, "attention_bias": True}),
    "glm4_moe without groups": ("glm4_moe", {"n_group": 1, "num_experts_per_tok": 3}),
    "deepseek_v3": (
        "deepseek_v3",
        rope("yarn", factor=4.0, mscale=0.7, mscale_all_dim=2.0, **ORIGINAL),
    ),
    "deepseek_v3 without a query latent": (
        "deepseek_v3",
        {"q_lora_rank": None, "attention_bias": True, "rms_norm_eps": 0.1}
        | rope("yarn", factor=4.0, mscale_all_dim=2.0, **ORIGINAL),
    ),
    "gemma3_text": (
        "gemma3_text",
        {
            "final_logit_softcapping": 3.0,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            },
        },
    ),
    "gemma3_text all local": ("gemma3_text", {"layer_types": None}),
    "qwen3_5_text": ("qwen3_5_text", {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", rope("yarn", factor=4.0, **ORIGINAL)),
}


def test_every_family_has_a_model_in_the_table():
    assert {family for family, _ in MODELS.values()} == set(FAMILIES)


@pytest.mark.parametrize("case", MODELS)
def test_a_model_goes_in_and_out_unchanged(case, tmp_path):
    """transformers gives the logits that the import and the export are both held to."""
    family, settings = MODELS[case]
    model = hf_model(tmp_path / "in", family, dtype=torch.bfloat16, **settings)
    assert convert(tmp_path / "in", tmp_path / "ours", "native", "--no-verify") == 0
    assert gap(open_source(str(tmp_path / "ours")), model) < 1e-4
    assert convert(tmp_path / "ours", tmp_path / "out") == 0

    assert_same_tensors(stored_tensors(tmp_path / "out"), stored_tensors(tmp_path / "in"))
    exported = load_hf(tmp_path / "out")
    assert type(exported) is type(model)
    assert gap(exported, model) < 1e-6


@pytest.mark.parametrize("family", FAMILIES)
def test_a_key_left_out_has_the_default_that_transformers_gives_it(family):
    spelled_out = transformers.AutoConfig.for_model(family).to_dict()
    bare, full = read_config({"model_type": family}, ""), read_config(spelled_out, "")
    assert (bare.kv_heads, bare.head_size) == (full.kv_heads, full.head_size)
    derived = {"num_key_value_heads": None, "kv_channels": None}
    assert vars(bare) | derived == vars(full) | derived


def test_a_null_dropout_is_none_at_all_and_a_whole_number_may_have_a_point():
    stated = {"model_type": "llama", "attention_dropout": None, "num_hidden_layers": 3.0}
    config = read_config(stated, "")
    assert (config.attention_dropout, config.num_layers) == (0, 3)


def test_the_rope_keys_of_transformers_4_are_read_and_written(llama, tmp_path):
    scaling = {"type": "linear", "factor": 2.0}
    edit_json(llama / "config.json", rope_parameters=None, rope_theta=77, rope_scaling=scaling)
    assert gap(open_source(str(llama)), load_hf(llama)) < 1e-4
    assert convert(llama, tmp_path / "out") == 0
    written = read_json(tmp_path / "out/config.json")
    assert written["rope_theta"] == 77
    assert written["rope_scaling"] == {"rope_type": "linear", "factor": 2.0}


EXPERTS = LLAMA | {"num_experts": 4}
SIGMOID = EXPERTS | {"moe_router_score_function": "sigmoid", "moe_ffn_hidden_size": 8}
SIGMOID |= {"moe_shared_expert_intermediate_size": 16, "moe_layer_freq": "[0,1]"}
LATENT = {"multi_latent_attention": True, "qk_layernorm": True, "layernorm_epsilon": 1e-6}
LATENT |= {"kv_lora_rank": 8, "qk_head_dim": 6, "qk_pos_emb_head_dim": 4, "v_head_dim": 8}
SCRATCH = {
    "gpt2 as Megatron's defaults give it": ("gpt2", {}),
    "gpt2 without biases": (
        "gpt2",
        {"disable_bias_linear": True, "disable_bias_norm": True, "openai_gelu": True},
    ),
    "gpt2 untied, grouped": (
        "gpt2",
        {"untie_embeddings_and_output_weights": True, "num_key_value_heads": 2},
    ),
    "llama with biases": ("llama", LLAMA | {"disable_bias_linear": False}),
    "llama with some biases": ("llama", LLAMA | {"add_qkv_bias": True}),
    "yarn from the start": (
        "llama",
        LLAMA | {"rope_scaling_type": "yarn", "rope_scaling_factor": 2.0},
    ),
    "a GPT with RoPE": ("starcoder2", {"use_rotary_position_embeddings": True, "kv_channels": 16}),
    "llama with LayerNorm": (
        "stablelm",
        LLAMA | {"normalization": "layernorm", "rotary_percent": 0.5},
    ),
    "windowed": ("mistral", LLAMA | {"sliding_window": 4}),
    "partly windowed": ("qwen2", LLAMA | {"sliding_window": 4, "full_attention_layers": (1,)}),
    "normalized heads": ("qwen3", LLAMA | {"qk_layernorm": True, "add_qkv_bias": True}),
    "experts, with further tokens": ("mixtral", EXPERTS | {"mtp_num_layers": 1}),
    "narrow experts": ("qwen3_moe", EXPERTS | {"qk_layernorm": True, "moe_layer_freq": "2"}),
    "sigmoid scores with no bias": ("glm4_moe", SIGMOID),
    "latent attention, dense": ("deepseek_v3", LLAMA | LATENT),
}


@pytest.mark.parametrize("case", SCRATCH)
def test_a_model_from_scratch_finds_a_family_that_holds_it(case, tmp_path):
    family, options = SCRATCH[case]
    source = RandomModel(**options)
    export_hf(source, tmp_path / "out")
    model = load_hf(tmp_path / "out")
    assert model.config.model_type == family
    assert gap(source, model) < 1e-4
    assert model.generation_config.eos_token_id == source.tokenizer().eod_id
    assert model.config.bos_token_id == source.tokenizer().bos_id


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (LLAMA | {"rotary_percent": 0.5}, "llama cannot hold --rotary-percent 0.5\n"),
        ({"kv_channels": 16}, "gpt2 cannot hold --kv-channels 16\n"),
        ({"normalization": "rmsnorm"}, "gpt2 cannot hold --normalization rmsnorm\n"),
        ({"sliding_window": 4}, "gpt2 cannot hold --sliding-window 4\n"),
        (LLAMA | {"qk_layernorm": True, "add_mlp_bias": True}, "qwen3 cannot hold --add-mlp-bias"),
        (LLAMA | {"softmax_scale": 0.5}, "llama cannot hold --softmax-scale 0.5\n"),
        (EXPERTS | {"moe_layer_freq": "2"}, "mixtral cannot hold --moe-layer-freq [1]*1+[0]*1\n"),
        (EXPERTS | {"moe_router_pre_softmax": True}, "mixtral cannot hold --moe-router-pre-soft"),
        (
            SIGMOID | {"moe_router_num_groups": 4, "moe_router_group_topk": 2},
            "glm4_moe cannot hold --moe-router-num-groups 4, --moe-router-group-topk 2\n",
        ),
        (
            SIGMOID | LATENT | {"layernorm_epsilon": 1e-5},
            "deepseek_v3 cannot hold --latent-norm-epsilon 1e-05\n",
        ),
    ],
)
def test_an_export_refuses_by_name_what_no_family_holds(options, named, tmp_path):
    with pytest.raises(UserError) as error:
        export_hf(RandomModel(**options), tmp_path / "out")
    assert named in str(error.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "unknown architecture: its model_type is 'mamba'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"sliding_window": 8}, "sliding_window = 8"),
        (rope("dynamic", factor=2.0), "rope_type = 'dynamic'"),
        (rope("yarn", factor=2.0, truncate=False), "truncate = False"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        ({"model_type": "stablelm", "use_parallel_residual": True}, "use_parallel_residual"),
        ({"model_type": "gpt2", "embd_pdrop": 0.3}, "embd_pdrop"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise"),
        ({"model_type": "mixtral", "num_experts_per_tok": 1}, "--moe-router-topk 1"),
        ({"model_type": "glm4_moe", "n_group": 4, "topk_group": 2}, "topk_group = 2"),
        ({"model_type": "glm4_moe", "norm_topk_prob": False}, "norm_topk_prob"),
        ({"model_type": "glm4_moe", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "deepseek_v3", "rope_interleave": False}, "rope_interleave"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
    ],
)
def test_an_import_refuses_by_name_what_we_cannot_represent(changes, named, llama):
    edit_json(llama / "config.json", **{"architectures": None} | changes)
    with pytest.raises(NoNativeForm, match=named):
        open_source(str(llama))
