"""Whether another format can hold a model exactly.

An exporter writes its format's settings, reads them back, and asks here what got lost. So a
setting that a writer forgets is refused, and cannot be dropped.
"""

import math
from typing import Any

from megatron_lite.config.layer_pattern import pattern_text
from megatron_lite.config.options import flag, flatten, options_of
from megatron_lite.config.sections.model import (
    BALANCING_OPTIONS,
    MUP_OPTIONS,
    OWN_ROPE_OPTIONS,
    ModelConfig,
)

ROPE_OPTIONS: dict[str, tuple[str, ...]] = {
    "none": (),
    "linear": ("rope_scaling_factor",),
} | {
    kind: ("rope_scaling_factor", "rope_original_max_position_embeddings", *own)
    for kind, own in OWN_ROPE_OPTIONS.items()
}

_LATENT = ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")
_LINEAR = tuple(name for name in options_of(ModelConfig) if name.startswith("linear_"))
_EXPERTS = tuple(name for name in options_of(ModelConfig) if name.startswith("moe_"))

# Any other option, and so each new one, must come back from a format as it went in.
_NOT_ALWAYS_COMPARED = {
    # These decide no logit, or only whether a bias is zero.
    *("hidden_dropout", "attention_dropout", "make_vocab_size_divisible_by", "init_method_std"),
    *("adjust_word_embedding_init", "word_embedding_init_std", "disable_bias_norm"),
    *("z_loss", "mtp_num_layers", "mtp_loss_scaling_factor"),
    # `behaviour` and `obstacles` compare these by their effect.
    *("openai_gelu", "rotary_position_embeddings_theta", "rotary_percent", "rope_scaling_type"),
    *(name for names in ROPE_OPTIONS.values() for name in names),
    *("num_key_value_heads", "disable_bias_linear", "ffn_hidden_size", "kv_channels"),
    *("add_qkv_bias", "add_attention_output_bias", "add_mlp_bias"),
    *("latent_norm_epsilon", "mscale", "mscale_all_dim", *_LATENT, *_LINEAR, *_EXPERTS),
    *MUP_OPTIONS,
}


def behaviour(config: ModelConfig) -> dict[str, Any]:
    """By option, all that decides the logits, apart from the biases and the key/value heads."""
    values = flatten(config)
    found = {name: value for name, value in values.items() if name not in _NOT_ALWAYS_COMPARED}
    if not config.swiglu:
        found["openai_gelu"] = config.openai_gelu
    if not all(map(config.has_experts, range(config.num_layers))):
        found["ffn_hidden_size"] = config.ffn_size
    multipliers = {"embedding": config.embedding_multiplier, "output": config.output_multiplier}
    found |= {f"mup_{end}_mult": None if by == 1 else by for end, by in multipliers.items()}
    found |= _attention(config, values)
    if config.use_rotary_position_embeddings:
        found |= _rope(config, values)
    return found | (_experts(config, values) if config.num_experts > 1 else {})


def _attention(config: ModelConfig, values: dict[str, Any]) -> dict[str, Any]:
    layers, scale = range(config.num_layers), config.attention_scale
    full = [layer for layer in layers if not config.window_of(layer)]
    found: dict[str, Any] = {
        "sliding_window": config.sliding_window if len(full) < len(layers) else None,
        "full_attention_layers": full if 0 < len(full) < len(layers) else None,
        "softmax_scale": None if math.isclose(scale, config.head_size**-0.5) else round(scale, 12),
    }
    if config.multi_latent_attention:
        found |= {name: values[name] for name in _LATENT}
        found["latent_norm_epsilon"] = config.latent_norm_epsilon or config.layernorm_epsilon
    else:
        found["kv_channels"] = config.head_size
    if config.experimental_attention_variant:
        found |= {name: values[name] for name in _LINEAR} | {
            "experimental_attention_variant": "gated_delta_net",
            "linear_attention_freq": pattern_text(map(config.has_linear_attention, layers)),
        }
    return found


def _rope(config: ModelConfig, values: dict[str, Any]) -> dict[str, Any]:
    kind, local = config.rope_scaling_type, config.rotary_base_local
    values = values | {
        "rope_attention_factor": round(config.rotary_scale, 12),
        "rope_original_max_position_embeddings": config.rope_original_max_position_embeddings
        or config.max_position_embeddings,
    }
    names = ("rotary_position_embeddings_theta", "rotary_percent", "rope_scaling_type")
    is_apart = any(map(config.window_of, range(config.num_layers))) and (
        kind != "none" or local != config.rotary_position_embeddings_theta
    )
    found = {name: values[name] for name in (*names, *ROPE_OPTIONS[kind])}
    return found | {"rotary_base_local": local if is_apart else None}


def _experts(config: ModelConfig, values: dict[str, Any]) -> dict[str, Any]:
    found = {name: values[name] for name in _EXPERTS if name not in BALANCING_OPTIONS}
    del found["moe_router_enable_expert_bias"]
    if config.moe_router_score_function != "softmax":
        del found["moe_router_pre_softmax"]
    if config.moe_router_group_topk == config.moe_router_num_groups:
        found |= {"moe_router_group_topk": None, "moe_router_num_groups": None}
    return found | {
        "moe_layer_freq": pattern_text(map(config.has_experts, range(config.num_layers))),
        "moe_ffn_hidden_size": config.expert_ffn_size,
    }


def obstacles(wanted: ModelConfig, held: ModelConfig) -> list[str]:
    """The settings of `wanted` that `held` cannot reproduce, even with zeros for extra biases."""
    ours, theirs = behaviour(wanted), behaviour(held)
    found = [
        _setting(name, value) for name, value in ours.items() if theirs.get(name, value) != value
    ]
    if held.kv_heads % wanted.kv_heads:
        found.append(_setting("num_key_value_heads", wanted.kv_heads))
    for name in ("qkv_bias", "attention_output_bias", "mlp_bias"):
        if getattr(wanted, name) and not getattr(held, name):
            biased = wanted.disable_bias_linear
            found.append(flag(f"add_{name}") if biased else "no --disable-bias-linear")
    if wanted.moe_router_enable_expert_bias and not held.moe_router_enable_expert_bias:
        found += ["--moe-router-enable-expert-bias"] * (held.num_experts > 1)
    return list(dict.fromkeys(found))


def _setting(name: str, value: Any) -> str:
    if isinstance(value, bool) or value is None:
        return flag(name) if value else f"no {flag(name)}"
    return f"{flag(name)} {' '.join(map(str, value)) if isinstance(value, list) else value}"
