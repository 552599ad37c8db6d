"""Qwen3.5's dense language model: Gated DeltaNet layers among layers of gated attention."""

from collections.abc import Mapping
from typing import Any

from megatron_lite.config.layer_pattern import pattern_text
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families import llama, qwen3
from megatron_lite.families.family import NEUTRAL
from megatron_lite.families.names import NameTable, layer_of, locate
from megatron_lite.families.rotary import MROPE_KEYS, RotaryFamily

MODULES = llama.NAMES.modules | {
    "layers.{}.attention.gate": "model.layers.{}.self_attn.q_proj",
    "layers.{}.embedding_norm": "mtp.pre_fc_norm_embedding",
    "layers.{}.hidden_norm": "mtp.pre_fc_norm_hidden",
    "layers.{}.projection": "mtp.fc",
    "layers.{}.final_norm": "mtp.norm",
}
_DELTA_NET = {
    f"layers.{{}}.attention.{ours}": f"model.layers.{{}}.linear_attn.{theirs}"
    for ours, theirs in {
        **dict.fromkeys(("query", "key", "value"), "in_proj_qkv"),
        **dict.fromkeys(("convolution.query", "convolution.key", "convolution.value"), "conv1d"),
        "gate": "in_proj_z",
        "beta": "in_proj_b",
        "decay": "in_proj_a",
        "decay_log_rate": "A_log",
        "decay_bias": "dt_bias",
        "norm": "norm",
        "output": "out_proj",
    }.items()
}
KEYS = llama.KEYS | {
    "vocab_size": ("vocab_size", 248320),
    "intermediate_size": ("ffn_hidden_size", 12288),
    "num_attention_heads": ("num_attention_heads", 16),
    "num_key_value_heads": ("num_key_value_heads", 4),
    "head_dim": ("kv_channels", 256),
    "max_position_embeddings": ("max_position_embeddings", 32768),
    "attention_bias": llama.ATTENTION_BIAS,
    "linear_conv_kernel_dim": ("linear_conv_kernel_dim", 4),
    "linear_key_head_dim": ("linear_key_head_dim", 128),
    "linear_value_head_dim": ("linear_value_head_dim", 128),
    "linear_num_key_heads": ("linear_num_key_heads", 16),
    "linear_num_value_heads": ("linear_num_value_heads", 32),
    "mtp_num_hidden_layers": ("mtp_num_layers", 0),
}
FIXED = qwen3.FIXED | {"apply_layernorm_1p": True, "attention_output_gate": True}
NEUTRAL_HYBRID = NEUTRAL | {
    "attn_output_gate": (True,),
    "mlp_only_layers": ([],),
    "mtp_use_dedicated_embeddings": (False,),
}
_LINEAR, _FULL = "linear_attention", "full_attention"


class HybridNames(NameTable):
    def locate(self, name: str, config: ModelConfig) -> tuple[str, int]:
        layer = layer_of(name)
        if ".attention." in name and config.has_linear_attention(min(layer, config.num_layers - 1)):
            return locate(_DELTA_NET, name)
        theirs, order = locate(self.modules, name)
        if layer >= config.num_layers:
            theirs = theirs.replace(f"model.layers.{layer}.", "mtp.layers.0.")
        return theirs, order

    def row_groups(self, their_name: str, config: ModelConfig) -> int:
        """Each head's query is followed by its gate."""
        return config.num_attention_heads if ".q_proj." in their_name else 1


class Qwen3_5(RotaryFamily):
    def suits(self, config: ModelConfig) -> bool:
        return config.num_experts == 1

    def read(self, stated: Mapping[str, Any], refused: dict[str, Any]) -> dict[str, Any]:
        key = "rope_scaling" if stated.get("rope_scaling") else "rope_parameters"
        rope = {k: v for k, v in (stated.get(key) or {}).items() if k not in MROPE_KEYS}
        values = super().read({**stated, key: rope, "layer_types": None}, refused)
        layers, period = range(values["num_layers"]), stated.get("full_attention_interval", 4)
        regular = [_LINEAR if (layer + 1) % period else _FULL for layer in layers]
        kinds = stated.get("layer_types") or regular
        if len(kinds) != len(layers) or set(kinds) - {_LINEAR, _FULL}:
            refused["layer_types"] = kinds
        if values["mtp_num_layers"] > (kinds[-1:] == [_FULL]):  # Ours is of the last layer's kind.
            refused["mtp_num_hidden_layers"] = values["mtp_num_layers"]
        if _LINEAR not in kinds:
            return {name: v for name, v in values.items() if not name.startswith("linear_")}
        pattern = str(period) if kinds == regular else pattern_text([k == _LINEAR for k in kinds])
        return values | {
            "experimental_attention_variant": "gated_delta_net",
            "linear_attention_freq": pattern,
        }

    def write(self, config: ModelConfig, activation: str | None) -> dict[str, Any]:
        written = super().write(config, activation)
        rope = written.pop("rope_scaling") or {"rope_type": "default"}
        rope |= {key: written.pop(key) for key in ("rope_theta", "partial_rotary_factor")}
        layers = range(config.num_layers)
        kinds = [_LINEAR if config.has_linear_attention(layer) else _FULL for layer in layers]
        return written | {
            "rope_parameters": rope,
            "layer_types": kinds,
            "mtp_num_hidden_layers": min(config.mtp_num_layers, int(kinds[-1] == _FULL)),
        }


FAMILY = Qwen3_5(
    "Qwen3_5ForCausalLM",
    HybridNames("model.", MODULES),
    KEYS,
    FIXED,
    export_order=15,
    neutral=NEUTRAL_HYBRID,
    forces_tokenizer_class=True,
    rotary_percent=0.25,
)
