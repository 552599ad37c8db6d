"""StableLM, which also holds Megatron's models with RoPE, LayerNorm and SwiGLU."""

from megatron_lite.families import llama
from megatron_lite.families.rotary import RotaryFamily

KEYS = llama.COMMON_KEYS | {
    "vocab_size": ("vocab_size", 50304),
    "hidden_size": ("hidden_size", 2560),
    "intermediate_size": ("ffn_hidden_size", 6912),
    "num_key_value_heads": ("num_key_value_heads", 32),
    "max_position_embeddings": ("max_position_embeddings", 4096),
    "layer_norm_eps": ("layernorm_epsilon", 1e-5),
    "use_qkv_bias": ("add_qkv_bias", False),
}
FIXED = llama.FIXED | {"normalization": "layernorm"}
FAMILY = RotaryFamily(
    "StableLmForCausalLM", llama.NAMES, KEYS, FIXED, export_order=7, rotary_percent=0.25
)
