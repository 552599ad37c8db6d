"""Mixtral: Mistral with experts in every layer."""

from megatron_lite.families import llama, mistral, mixture
from megatron_lite.families.family import NEUTRAL
from megatron_lite.families.names import NameTable

MODULES = llama.NAMES.modules | {
    "layers.{}.mlp.router": "model.layers.{}.block_sparse_moe.gate",
    "layers.{}.mlp.experts.{}.gate": "model.layers.{}.block_sparse_moe.experts.{}.w1",
    "layers.{}.mlp.experts.{}.up": "model.layers.{}.block_sparse_moe.experts.{}.w3",
    "layers.{}.mlp.experts.{}.down": "model.layers.{}.block_sparse_moe.experts.{}.w2",
}
KEYS = mistral.KEYS | {
    "rms_norm_eps": ("layernorm_epsilon", 1e-5),
    "sliding_window": ("sliding_window", None),
    "num_local_experts": ("num_experts", 8),
    "num_experts_per_tok": ("moe_router_topk", 2),
}
FAMILY = mixture.MixtureFamily(
    "MixtralForCausalLM",
    NameTable("model.", MODULES),
    KEYS,
    llama.FIXED,
    export_order=10,
    neutral=NEUTRAL | {"router_jitter_noise": (0,)},
    aliases={"num_experts": "num_local_experts"},
    theta=1e6,
)
