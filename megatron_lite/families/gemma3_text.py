"""Gemma 3's language model: norms on both sides of a block, GeGLU, and local and global layers."""

from collections.abc import Mapping
from typing import Any

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families import llama, olmo2
from megatron_lite.families.family import NEUTRAL

KEYS = {key: value for key, value in llama.KEYS.items() if key != "hidden_act"} | {
    "vocab_size": ("vocab_size", 262208),
    "hidden_size": ("hidden_size", 2304),
    "intermediate_size": ("ffn_hidden_size", 9216),
    "num_hidden_layers": ("num_layers", 26),
    "num_attention_heads": ("num_attention_heads", 8),
    "num_key_value_heads": ("num_key_value_heads", 4),
    "head_dim": ("kv_channels", 256),
    "hidden_activation": ("activation", "gelu_pytorch_tanh"),
    "max_position_embeddings": ("max_position_embeddings", 131072),
    "tie_word_embeddings": ("tied", True),
    "attention_bias": llama.ATTENTION_BIAS,
    "sliding_window": ("sliding_window", 4096),
    "final_logit_softcapping": ("final_logit_softcapping", None),
}
FIXED = {name: value for name, value in llama.FIXED.items() if name != "swiglu"} | {
    "geglu": True,
    "norm_placement": "both",
    "apply_layernorm_1p": True,
    "qk_layernorm": True,
    "scale_embeddings": True,
}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"


class Gemma3(llama.Llama):
    def read(self, stated: Mapping[str, Any], refused: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 has RoPE's settings by kind of layer. 4 had them for the global ones."""
        ropes = stated.get("rope_parameters") or {}
        local = dict(ropes.get(_LOCAL) or {})
        base = local.pop("rope_theta", stated.get("rope_local_base_freq", 10000.0))
        if local not in ({}, {"rope_type": "default"}) or ropes.keys() - {_LOCAL, _GLOBAL}:
            refused["rope_parameters"] = ropes
        rope = (ropes.get(_GLOBAL) or {}) | (stated.get("rope_scaling") or {})
        values = super().read({**stated, "rope_scaling": rope, "rope_parameters": None}, refused)
        if (scalar := stated.get("query_pre_attn_scalar", 256)) != values["kv_channels"]:
            values["softmax_scale"] = scalar**-0.5
        return values | {"rotary_base_local": values["sliding_window"] and base}

    def read_windows(
        self, stated: Mapping[str, Any], values: dict[str, Any], refused: dict[str, Any]
    ) -> dict[str, Any]:
        layers, period = range(values["num_layers"]), stated.get("sliding_window_pattern", 6)
        kinds = stated.get("layer_types") or [
            _LOCAL if (i + 1) % period else _GLOBAL for i in layers
        ]
        known = {_LOCAL, _GLOBAL} if values["sliding_window"] else {_GLOBAL}
        if len(kinds) != len(layers) or set(kinds) - known:
            refused["layer_types"] = kinds
        if _LOCAL not in kinds:
            return {"sliding_window": None}
        return {"full_attention_layers": [i for i, kind in enumerate(kinds) if kind == _GLOBAL]}

    def write(self, config: ModelConfig, activation: str | None) -> dict[str, Any]:
        layers, base = range(config.num_layers), config.rotary_position_embeddings_theta
        return super().write(config, activation) | {
            # transformers makes a local mask even for a model with no local layer.
            "sliding_window": config.sliding_window or config.max_position_embeddings,
            "layer_types": [_LOCAL if config.window_of(i) else _GLOBAL for i in layers],
            "rope_local_base_freq": config.rotary_base_local or base,
            "query_pre_attn_scalar": max(round(config.attention_scale**-2), 1),
        }


FAMILY = Gemma3(
    "Gemma3ForCausalLM",
    olmo2.FAMILY.names,
    KEYS,
    FIXED,
    export_order=9,
    # transformers reads the soft cap and never applies it, while other programs do.
    neutral=NEUTRAL | {"use_bidirectional_attention": (False,), "attn_logit_softcapping": ()},
    theta=1e6,
)
