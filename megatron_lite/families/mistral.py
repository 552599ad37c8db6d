"""Mistral: Llama without biases, and with a sliding window in every layer."""

from megatron_lite.families import llama
from megatron_lite.families.rotary import RotaryFamily

KEYS = llama.KEYS | {
    "intermediate_size": ("ffn_hidden_size", 14336),
    "num_key_value_heads": ("num_key_value_heads", 8),
    "max_position_embeddings": ("max_position_embeddings", 131072),
    "sliding_window": ("sliding_window", 4096),
}
FAMILY = RotaryFamily("MistralForCausalLM", llama.NAMES, KEYS, llama.FIXED, export_order=2)
