"""DeepSeek-V3 and R1: latent attention, with the experts that `glm4_moe` describes."""

import math
from collections.abc import Mapping
from typing import Any

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families import glm4_moe, llama
from megatron_lite.families.family import NEUTRAL
from megatron_lite.families.names import NameTable

MODULES = glm4_moe.MODULES | {
    "layers.{}.attention.query_down": "model.layers.{}.self_attn.q_a_proj",
    "layers.{}.attention.query_norm": "model.layers.{}.self_attn.q_a_layernorm",
    "layers.{}.attention.query_up": "model.layers.{}.self_attn.q_b_proj",
    "layers.{}.attention.key_value_down": "model.layers.{}.self_attn.kv_a_proj_with_mqa",
    "layers.{}.attention.key_value_norm": "model.layers.{}.self_attn.kv_a_layernorm",
    "layers.{}.attention.key_value_up": "model.layers.{}.self_attn.kv_b_proj",
}
KEYS = {k: v for k, v in glm4_moe.KEYS.items() if k not in ("head_dim", "use_qk_norm")} | {
    "vocab_size": ("vocab_size", 129280),
    "hidden_size": ("hidden_size", 7168),
    "intermediate_size": ("ffn_hidden_size", 18432),
    "num_hidden_layers": ("num_layers", 61),
    "num_attention_heads": ("num_attention_heads", 128),
    "num_key_value_heads": ("num_key_value_heads", 128),
    "max_position_embeddings": ("max_position_embeddings", 4096),
    "rms_norm_eps": ("layernorm_epsilon", 1e-6),
    "attention_bias": llama.ATTENTION_BIAS,
    "q_lora_rank": ("q_lora_rank", 1536),
    "kv_lora_rank": ("kv_lora_rank", 512),
    "qk_nope_head_dim": ("qk_head_dim", 128),
    "qk_rope_head_dim": ("qk_pos_emb_head_dim", 64),
    "v_head_dim": ("v_head_dim", 128),
    "n_routed_experts": ("num_experts", 256),
    "moe_intermediate_size": ("moe_ffn_hidden_size", 2048),
    "routed_scaling_factor": ("moe_router_topk_scaling_factor", 2.5),
    "n_group": ("moe_router_num_groups", 8),
    "topk_group": ("moe_router_group_topk", 4),
}
FIXED = llama.FIXED | {
    "multi_latent_attention": True,
    "qk_layernorm": True,
    "latent_norm_epsilon": 1e-6,
}
# The published folders name this code, which transformers' own class stands in for.
OWN_CODE = ("configuration_deepseek.DeepseekV3", "modeling_deepseek.DeepseekV3")


class DeepseekV3(glm4_moe.SigmoidRouted):
    dense_layers = 3

    def suits(self, config: ModelConfig) -> bool:
        return config.multi_latent_attention

    def read(self, stated: Mapping[str, Any], refused: dict[str, Any]) -> dict[str, Any]:
        """Here YaRN's mscale_all_dim also scales the softmax."""
        values = super().read(stated, refused)
        if values["num_key_value_heads"] == values["num_attention_heads"]:
            del values["num_key_value_heads"]
        if not stated.get("rope_interleave", True):
            refused["rope_interleave"] = stated["rope_interleave"]
        rope = stated.get("rope_scaling") or stated.get("rope_parameters") or {}
        if values.get("rope_scaling_type") == "yarn" and rope.get("mscale_all_dim"):
            values["mscale_all_dim"] = rope["mscale_all_dim"]
            if rope.get("mscale") and rope.get("attention_factor") is None:
                values |= {"mscale": rope["mscale"], "rope_attention_factor": None}
            elif values["rope_attention_factor"] is None:
                values["rope_attention_factor"] = 0.1 * math.log(values["rope_scaling_factor"]) + 1
        return values

    def write(self, config: ModelConfig, activation: str | None) -> dict[str, Any]:
        written = super().write(config, activation)
        if config.rope_scaling_type == "yarn":
            rope = written["rope_scaling"]
            if config.mscale_all_dim:
                rope |= {"mscale": config.mscale, "mscale_all_dim": config.mscale_all_dim}
            if not (config.mscale and config.mscale_all_dim):  # Only the pair is heeded.
                rope["attention_factor"] = config.rotary_scale
        return written


FAMILY = DeepseekV3(
    "DeepseekV3ForCausalLM",
    NameTable("model.", MODULES, mtp_copies=glm4_moe.MTP_COPIES),
    KEYS,
    FIXED,
    export_order=14,
    neutral=NEUTRAL | glm4_moe.NEUTRAL_ROUTER,
    aliases=glm4_moe.ALIASES,
    derived=("head_dim", "qk_head_dim"),
    own_code=OWN_CODE,
)
