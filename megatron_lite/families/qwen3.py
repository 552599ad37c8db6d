"""Qwen3: Qwen2 with a norm on each query and key head, and with optional attention biases."""

from megatron_lite.families import llama, qwen2

KEYS = qwen2.KEYS | {"head_dim": ("kv_channels", 128), "attention_bias": llama.ATTENTION_BIAS}
FIXED = llama.FIXED | {"qk_layernorm": True}
FAMILY = qwen2.Qwen("Qwen3ForCausalLM", llama.NAMES, KEYS, FIXED, export_order=4)
