"""Llama, whose tables most other families start from."""

from typing import Any

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families.names import NameTable
from megatron_lite.families.rotary import RotaryFamily

NAMES = NameTable(
    "model.",
    {
        "embedding.words": "model.embed_tokens",
        "layers.{}.attention_norm": "model.layers.{}.input_layernorm",
        "layers.{}.attention.query": "model.layers.{}.self_attn.q_proj",
        "layers.{}.attention.key": "model.layers.{}.self_attn.k_proj",
        "layers.{}.attention.value": "model.layers.{}.self_attn.v_proj",
        "layers.{}.attention.output": "model.layers.{}.self_attn.o_proj",
        "layers.{}.attention.query_norm": "model.layers.{}.self_attn.q_norm",
        "layers.{}.attention.key_norm": "model.layers.{}.self_attn.k_norm",
        "layers.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
        "layers.{}.mlp.gate": "model.layers.{}.mlp.gate_proj",
        "layers.{}.mlp.up": "model.layers.{}.mlp.up_proj",
        "layers.{}.mlp.down": "model.layers.{}.mlp.down_proj",
        "head.norm": "model.norm",
        "head.output": "lm_head",
    },
)
COMMON_KEYS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", 32000),
    "hidden_size": ("hidden_size", 4096),
    "intermediate_size": ("ffn_hidden_size", 11008),
    "num_hidden_layers": ("num_layers", 32),
    "num_attention_heads": ("num_attention_heads", 32),
    "num_key_value_heads": ("num_key_value_heads", None),
    "max_position_embeddings": ("max_position_embeddings", 2048),
    "hidden_act": ("activation", "silu"),
    "tie_word_embeddings": ("tied", False),
    "attention_dropout": ("attention_dropout", 0.0),
    "initializer_range": ("init_method_std", 0.02),
}
KEYS = COMMON_KEYS | {
    "head_dim": ("kv_channels", None),
    "rms_norm_eps": ("layernorm_epsilon", 1e-6),
}
FIXED = {
    "swiglu": True,
    "normalization": "rmsnorm",
    "disable_bias_linear": True,
    "hidden_dropout": 0.0,
}
ATTENTION_BIAS = ("add_qkv_bias add_attention_output_bias", False)


class Llama(RotaryFamily):
    def rejects(self, config: ModelConfig) -> list[str]:
        if config.hidden_size % config.num_attention_heads:
            return ["a --hidden-size that is no multiple of --num-attention-heads"]
        return []


FAMILY = Llama(
    "LlamaForCausalLM",
    NAMES,
    KEYS | {"attention_bias": ATTENTION_BIAS, "mlp_bias": ("add_mlp_bias", False)},
    FIXED,
    export_order=1,
)
