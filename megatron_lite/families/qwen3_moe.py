"""Qwen3-MoE: Qwen3 with experts in chosen layers, and a window in all layers or in none."""

from collections.abc import Mapping
from typing import Any

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families import mixture, qwen3
from megatron_lite.families.names import NameTable

KEYS = qwen3.KEYS | {
    "hidden_size": ("hidden_size", 2048),
    "intermediate_size": ("ffn_hidden_size", 6144),
    "num_hidden_layers": ("num_layers", 24),
    "num_key_value_heads": ("num_key_value_heads", 4),
    "head_dim": ("kv_channels", None),
    "num_experts": ("num_experts", 128),
    "num_experts_per_tok": ("moe_router_topk", 8),
    "moe_intermediate_size": ("moe_ffn_hidden_size", 768),
    "norm_topk_prob": ("renormalized", False),
}


class Qwen3Moe(mixture.MixtureFamily):
    def has_experts(self, stated: Mapping[str, Any], layer: int) -> bool:
        is_in_step = (layer + 1) % stated.get("decoder_sparse_step", 1) == 0
        return is_in_step and layer not in (stated.get("mlp_only_layers") or ())

    def read_windows(
        self, stated: Mapping[str, Any], values: dict[str, Any], refused: dict[str, Any]
    ) -> dict[str, Any]:
        super().read_windows(stated, values, refused)
        return {} if stated.get("use_sliding_window") else {"sliding_window": None}

    def write(self, config: ModelConfig, activation: str | None) -> dict[str, Any]:
        return super().write(config, activation) | {
            "use_sliding_window": config.sliding_window is not None,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [i for i in range(config.num_layers) if not config.has_experts(i)],
        }


FAMILY = Qwen3Moe(
    "Qwen3MoeForCausalLM",
    NameTable("model.", mixture.MODULES),
    KEYS,
    qwen3.FIXED,
    export_order=11,
    aliases={"num_local_experts": "num_experts"},
)
