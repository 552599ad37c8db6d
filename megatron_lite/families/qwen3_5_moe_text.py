"""Qwen3.5's language model with experts, beside which each layer has a gated shared expert."""

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families import mixture, qwen3_5_text

MODULES = mixture.MODULES | {
    **qwen3_5_text.MODULES,
    **mixture.projections("shared", "shared_expert"),
    "layers.{}.mlp.shared_gate": "model.layers.{}.mlp.shared_expert_gate",
}
KEYS = {key: value for key, value in qwen3_5_text.KEYS.items() if key != "intermediate_size"} | {
    "hidden_size": ("hidden_size", 2048),
    "num_hidden_layers": ("num_layers", 40),
    "num_key_value_heads": ("num_key_value_heads", 2),
    "num_experts": ("num_experts", 256),
    "num_experts_per_tok": ("moe_router_topk", 8),
    "moe_intermediate_size": ("moe_ffn_hidden_size", 512),
    "shared_expert_intermediate_size": ("moe_shared_expert_intermediate_size", 512),
}


class Qwen3_5Moe(mixture.MixtureFamily, qwen3_5_text.Qwen3_5):
    def rejects(self, config: ModelConfig) -> list[str]:
        has_shared = config.moe_shared_expert_intermediate_size
        return [] if has_shared else ["no --moe-shared-expert-intermediate-size"]


FAMILY = Qwen3_5Moe(
    "Qwen3_5MoeForCausalLM",
    qwen3_5_text.HybridNames("model.", MODULES),
    KEYS,
    qwen3_5_text.FIXED | {"moe_shared_expert_gate": True},
    export_order=16,
    neutral=qwen3_5_text.NEUTRAL_HYBRID,
    forces_tokenizer_class=True,
    rotary_percent=0.25,
)
