"""Megatron's saved `args`, to and from our ModelConfig."""

import logging
from collections.abc import Mapping
from typing import Any

from megatron_lite.config.layer_pattern import pattern_text
from megatron_lite.config.megatron.flavor import ENGINE_ACTIVATION
from megatron_lite.config.options import build, flag, flatten, options_of
from megatron_lite.config.sections.flavor import Flavor
from megatron_lite.config.sections.model import MUP_OPTIONS, OTHER_ACTIVATIONS, ModelConfig
from megatron_lite.runtime.errors import UserError

logger = logging.getLogger(__name__)

# Arguments that have the name and the meaning of an option of ours, in both code bases.
_SHARED = (
    *("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size", "kv_channels"),
    *("max_position_embeddings", "swiglu", "openai_gelu", "rotary_percent"),
    *("untie_embeddings_and_output_weights", "make_vocab_size_divisible_by"),
    *("hidden_dropout", "attention_dropout", "init_method_std"),
)
_FORK_ONLY = {"deepspeed", "zero_stage", "num_key_value_heads"}
# Arguments that make a model ours cannot be, unless they are unset or have one of these values.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        (
            *("apply_residual_connection_post_layernorm", "quick_geglu"),
            *("glu_linear_offset", "activation_func_clamp_value", "qk_l2_norm"),
            *("attention_output_gate", "experimental_attention_variant", "moe_latent_size"),
            *("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"),
            "use_grouped_gemm_for_dense_mlp",  # It may interleave the rows of gate and up.
            *("moe_apply_probs_on_input", "mtp_use_repeated_layer", "mtp_hsm"),
            *("window_attn_skip_freq", "enable_mhc_connections"),
            *("is_hybrid_model", "hybrid_layer_pattern", "hybrid_override_pattern", "spec"),
            *("heterogeneous_layers_config_path", "num_experts_switch", "retro_add_retriever"),
            *("decoder_num_layers", "embed_layernorm", "glu_activation", "parallel_attn"),
        ),
        (False,),
    ),
    "position_embedding_type": ("rope", "learned_absolute"),
    "softmax_type": ("vanilla",),
}
_INTERPOLATION, _ORIGINAL = (
    "rotary_seq_len_interpolation_factor",
    "original_max_position_embeddings",
)
_LATENT = ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")
_EXPERTS = [name for name in options_of(ModelConfig) if name.startswith(("num_experts", "moe_"))]


def read_args(args: Mapping[str, Any], vocab_size: int, where: str) -> ModelConfig:
    def stated(*names: str) -> Any:
        return next((args[name] for name in names if args.get(name) is not None), None)

    refused = [name for name, fine in _NEUTRAL.items() if args.get(name) not in (None, *fine)]
    values = {name: args.get(name) for name in _SHARED} | {
        "vocab_size": vocab_size,
        "num_key_value_heads": stated(
            "num_query_groups" if args.get("group_query_attention") else "num_key_value_heads"
        ),
        "normalization": args.get("normalization"),
        "layernorm_epsilon": stated("norm_epsilon", "layernorm_epsilon"),
        "disable_bias_linear": not args.get("add_bias_linear", True),
        "add_qkv_bias": args.get("add_qkv_bias"),
        "qk_layernorm": args.get("qk_layernorm"),
        "use_rotary_position_embeddings": args.get("position_embedding_type") == "rope"
        or args.get("use_rotary_position_embeddings"),
        "rotary_position_embeddings_theta": stated("rotary_base", "rope_theta"),
        "openai_gelu": _has_tanh_gelu(args),
        "squared_relu": args.get("squared_relu"),
        "rotary_interleaved": args.get("position_embedding_type") == "rope"
        and args.get("rotary_interleaved"),
        "apply_layernorm_1p": args.get("layernorm_zero_centered_gamma")
        or args.get("apply_layernorm_1p"),
    }
    values |= _experts(args, refused) | _latent_attention(args, refused)
    if args.get("use_mup"):
        values |= {name: args.get(name) for name in MUP_OPTIONS}
        if args.get("multi_latent_attention"):  # Megatron passes over these there.
            values |= {"mup_base_head_dim": None, "mup_attn_scale_power": None}
    if (skipped := args.get("no_rope_freq")) and values["use_rotary_position_embeddings"]:
        refused += ["no_rope_freq"] if args.get("multi_latent_attention") else []
        values["no_rope_freq"] = pattern_text(skipped) if isinstance(skipped, list) else skipped
    if args.get("mtp_num_layers"):
        values |= {name: args.get(name) for name in ("mtp_num_layers", "mtp_loss_scaling_factor")}
    if stretch := args.get(_INTERPOLATION):
        values |= {"rope_scaling_type": "linear", "rope_scaling_factor": stretch}
    if args.get("use_rope_scaling"):  # Llama 3's, with all but the factor fixed in NVIDIA's code
        refused += [_INTERPOLATION] if stretch else []
        values |= {
            "rope_scaling_type": "llama3",
            "rope_scaling_factor": args.get("rope_scaling_factor", 8.0),
            "rope_original_max_position_embeddings": 8192,
        }
    match args.get("window_size"):
        case (int(before), 0) if before >= 0:
            values["sliding_window"] = before + 1
        case None | (-1, 0):
            pass
        case _:
            refused.append("window_size")
    if refused:
        settings = ", ".join(f"{name} = {args[name]!r}" for name in refused)
        raise UserError(f"{where} has settings that cannot be imported: {settings}.")
    config = build(ModelConfig, {name: v for name, v in values.items() if v is not None})
    if not (config.num_layers and config.hidden_size and config.num_attention_heads):
        raise UserError(f"The args in {where} do not describe a GPT or Llama model.")
    return config


def _has_tanh_gelu(args: Mapping[str, Any]) -> bool:
    """The fused bias-and-GELU kernel, which is on by default, computes the tanh form, and so does
    Transformer Engine's. Megatron Core's models read neither `openai_gelu` nor `onnx_safe`.
    """
    if any(args.get(name) for name in OTHER_ACTIVATIONS):
        return False
    is_fused = args.get("bias_gelu_fusion") and args.get("add_bias_linear", True)
    is_core_by_default = "deprecated_use_mcore_models" in args  # from version 0.8
    if args.get("use_mcore_models") or (is_core_by_default and not args.get("use_legacy_models")):
        return bool(is_fused or any(args.get(name) for name in ENGINE_ACTIVATION))
    return bool(args.get("openai_gelu") or (is_fused and not args.get("onnx_safe")))


def _experts(args: Mapping[str, Any], refused: list[str]) -> dict[str, Any]:
    if args.get("num_experts") in (None, 1, [1]):
        return {}
    if not isinstance(args["num_experts"], int):  # Megatron-DeepSpeed's is another layer.
        refused.append("num_experts")
        return {}
    refused += ["add_bias_linear"] if args.get("add_bias_linear") else []
    for name in filter(args.get, ("moe_expert_capacity_factor", "moe_input_jitter_eps")):
        logger.warning("The job had %s. Our router adds no noise and drops no token.", flag(name))
    values = {name: args.get(name) for name in _EXPERTS}
    if isinstance(layers := values["moe_layer_freq"], list):
        values["moe_layer_freq"] = pattern_text(layers)
    if not values["moe_router_group_topk"]:  # Megatron then passes over the number of groups.
        del values["moe_router_num_groups"]
    if not values["moe_router_enable_expert_bias"]:
        del values["moe_router_bias_update_rate"]
    return values


def _latent_attention(args: Mapping[str, Any], refused: list[str]) -> dict[str, Any]:
    is_latent = args.get("multi_latent_attention")
    kind = args.get("rope_type") or ("yarn" if is_latent else "rope")
    if not is_latent:
        refused += ["rope_type"] if kind != "rope" else []
        return {}
    values = {name: args.get(name) for name in _LATENT} | {"multi_latent_attention": True}
    values |= {"kv_channels": None, "num_key_value_heads": None}
    refused += [name for name in ("use_rope_scaling", _INTERPOLATION) if args.get(name)]
    factor, over_all = args.get("rotary_scaling_factor", 1), args.get("mscale_all_dim", 0)
    if factor > 1 and kind == "yarn":
        # Megatron has no flags for YaRN's other settings here, and their defaults are ours.
        values |= {
            "rope_scaling_type": "yarn",
            "rope_scaling_factor": factor,
            "rope_original_max_position_embeddings": args.get(_ORIGINAL) or 4096,
            "mscale": args.get("mscale"),
            "mscale_all_dim": over_all,
        }
    elif factor > 1 and over_all:  # Megatron would scale the softmax without YaRN.
        refused.append("mscale_all_dim")
    return values


def flavor_of(args: Mapping[str, Any]) -> Flavor:
    return "deepspeed" if args.keys() & _FORK_ONLY else "nvidia"


def adam_name(args: Mapping[str, Any]) -> str | None:
    """Ours for the run's optimizer, if that is a form of Adam."""
    name = str(args.get("optimizer")).lower()
    if name not in ("adam", "adamw", "apex.adam"):
        return None
    is_fused = flavor_of(args) == "nvidia" or args.get("ds_fused_adam") or args.get("cpu_optimizer")
    return "adam" if name == "adam" and not is_fused else "adamw"


def has_nvidias_tokenizer(args: Mapping[str, Any]) -> bool:
    """NVIDIA's tokenizer types had the fork's meanings before 0.15, NullTokenizer before 0.18."""
    if args.get("tokenizer_type") == "NullTokenizer":
        return "null_tokenizer_eod_id" in args
    return not args.get("legacy_tokenizer", "tokenizer_sentencepiece_legacy" not in args)


def write_args(config: ModelConfig) -> dict[str, Any]:
    """The architecture in Megatron-DeepSpeed's arguments, as far as they reach."""
    values = flatten(config)
    theta = config.rotary_position_embeddings_theta
    return {name: values[name] for name in _SHARED} | {
        "encoder_num_layers": config.num_layers,
        "ffn_hidden_size": config.ffn_size,
        "kv_channels": config.head_size,
        "num_key_value_heads": config.kv_heads,
        "normalization": config.normalization,
        "layernorm_epsilon": config.layernorm_epsilon,
        "add_bias_linear": config.qkv_bias or config.attention_output_bias or config.mlp_bias,
        "use_rotary_position_embeddings": config.use_rotary_position_embeddings,
        "add_position_embedding": not config.use_rotary_position_embeddings,
        "rope_theta": int(theta),
        "bias_gelu_fusion": False,
        "num_experts": [1],
    }
