"""OLMoE: Llama with experts in every layer, and query and key norms over all heads."""

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families import llama, mixture, olmo2
from megatron_lite.families.names import NameTable

KEYS = olmo2.KEYS | {
    "hidden_size": ("hidden_size", 2048),
    "intermediate_size": ("ffn_hidden_size", 2048),
    "num_hidden_layers": ("num_layers", 16),
    "num_attention_heads": ("num_attention_heads", 16),
    "max_position_embeddings": ("max_position_embeddings", 4096),
    "clip_qkv": ("clip_qkv", None),
    "num_experts": ("num_experts", 64),
    "num_experts_per_tok": ("moe_router_topk", 8),
    "norm_topk_prob": ("renormalized", False),
}


class Olmoe(mixture.MixtureFamily):
    def rejects(self, config: ModelConfig) -> list[str]:
        fills_width = config.head_size * config.num_attention_heads == config.hidden_size
        return [] if fills_width else [f"--kv-channels {config.head_size}"]


FAMILY = Olmoe(
    "OlmoeForCausalLM",
    NameTable("model.", mixture.MODULES),
    KEYS,
    llama.FIXED | {"qk_layernorm_all_heads": True},
    export_order=12,
    aliases={"num_local_experts": "num_experts"},
    balance=0.01,
)
