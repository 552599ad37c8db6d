"""StarCoder2, which also holds Megatron's models with RoPE, LayerNorm and GELU."""

from megatron_lite.families import llama
from megatron_lite.families.names import NameTable
from megatron_lite.families.rotary import RotaryFamily

MODULES = llama.NAMES.modules | {
    "layers.{}.mlp.up": "model.layers.{}.mlp.c_fc",
    "layers.{}.mlp.down": "model.layers.{}.mlp.c_proj",
}
KEYS = llama.COMMON_KEYS | {
    "vocab_size": ("vocab_size", 49152),
    "hidden_size": ("hidden_size", 3072),
    "intermediate_size": ("ffn_hidden_size", 12288),
    "num_hidden_layers": ("num_layers", 30),
    "num_attention_heads": ("num_attention_heads", 24),
    "num_key_value_heads": ("num_key_value_heads", 2),
    "head_dim": ("kv_channels", None),
    "max_position_embeddings": ("max_position_embeddings", 4096),
    "hidden_act": ("activation", "gelu_pytorch_tanh"),
    "tie_word_embeddings": ("tied", True),
    "initializer_range": ("init_method_std", 0.018042),
    "norm_epsilon": ("layernorm_epsilon", 1e-5),
    "sliding_window": ("sliding_window", None),
    "use_bias": ("add_qkv_bias add_attention_output_bias add_mlp_bias", True),
    "residual_dropout": ("hidden_dropout", 0.0),
    "embedding_dropout": ("hidden_dropout", 0.0),
}
FIXED = {"disable_bias_linear": True}
FAMILY = RotaryFamily(
    "Starcoder2ForCausalLM", NameTable("model.", MODULES), KEYS, FIXED, export_order=6
)
