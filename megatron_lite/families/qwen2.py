"""Qwen2 and Qwen2.5: Llama with query, key and value biases, and a window in chosen layers."""

from collections.abc import Mapping
from typing import Any

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families import llama
from megatron_lite.families.rotary import RotaryFamily

KEYS = llama.KEYS | {
    "vocab_size": ("vocab_size", 151936),
    "intermediate_size": ("ffn_hidden_size", 22016),
    "num_key_value_heads": ("num_key_value_heads", 32),
    "max_position_embeddings": ("max_position_embeddings", 32768),
    "sliding_window": ("sliding_window", 4096),
}


class Qwen(RotaryFamily):
    def read_windows(
        self, stated: Mapping[str, Any], values: dict[str, Any], refused: dict[str, Any]
    ) -> dict[str, Any]:
        kinds, layers = stated.get("layer_types"), range(values["num_layers"])
        window = values["sliding_window"] if stated.get("use_sliding_window") else None
        if kinds is None:
            full = [i for i in layers if not window or i < stated.get("max_window_layers", 28)]
        else:
            full = [i for i, name in enumerate(kinds) if name == "full_attention"]
            known = {"full_attention", "sliding_attention"} if window else {"full_attention"}
            if len(kinds) != len(layers) or set(kinds) - known:
                refused["layer_types"] = kinds
        if len(full) == len(layers):
            return {"sliding_window": None}
        return {"sliding_window": window, "full_attention_layers": full}

    def write(self, config: ModelConfig, activation: str | None) -> dict[str, Any]:
        sliding = [config.window_of(layer) is not None for layer in range(config.num_layers)]
        return super().write(config, activation) | {
            "use_sliding_window": any(sliding),
            "max_window_layers": [*sliding, True].index(True),
            "layer_types": ["sliding_attention" if yes else "full_attention" for yes in sliding],
        }


FIXED = llama.FIXED | {"add_qkv_bias": True}
FAMILY = Qwen(
    "Qwen2ForCausalLM", llama.NAMES, KEYS, FIXED, export_order=3, forces_tokenizer_class=True
)
