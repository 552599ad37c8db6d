"""OLMo 2: Llama with its norms after the blocks, and query and key norms over all heads."""

from megatron_lite.families import llama
from megatron_lite.families.names import NameTable
from megatron_lite.families.rotary import RotaryFamily

MODULES = llama.NAMES.modules | {
    "layers.{}.attention_output_norm": "model.layers.{}.post_attention_layernorm",
    "layers.{}.mlp_norm": "model.layers.{}.pre_feedforward_layernorm",
    "layers.{}.mlp_output_norm": "model.layers.{}.post_feedforward_layernorm",
}
KEYS = llama.KEYS | {
    "vocab_size": ("vocab_size", 50304),
    "rms_norm_eps": ("layernorm_epsilon", 1e-5),
    "attention_bias": llama.ATTENTION_BIAS,
}
FIXED = llama.FIXED | {"qk_layernorm_all_heads": True, "norm_placement": "after"}
FAMILY = RotaryFamily("Olmo2ForCausalLM", NameTable("model.", MODULES), KEYS, FIXED, export_order=8)
