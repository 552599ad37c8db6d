"""GPT-2, which is also the model of Megatron's default flags."""

from megatron_lite.families.family import Family
from megatron_lite.families.names import NameTable

NAMES = NameTable(
    "transformer.",
    {
        "embedding.words": "transformer.wte",
        "embedding.positions": "transformer.wpe",
        "layers.{}.attention_norm": "transformer.h.{}.ln_1",
        "layers.{}.attention.query": "transformer.h.{}.attn.c_attn",
        "layers.{}.attention.key": "transformer.h.{}.attn.c_attn",
        "layers.{}.attention.value": "transformer.h.{}.attn.c_attn",
        "layers.{}.attention.output": "transformer.h.{}.attn.c_proj",
        "layers.{}.mlp_norm": "transformer.h.{}.ln_2",
        "layers.{}.mlp.up": "transformer.h.{}.mlp.c_fc",
        "layers.{}.mlp.down": "transformer.h.{}.mlp.c_proj",
        "head.norm": "transformer.ln_f",
        "head.output": "lm_head",
    },
    transposed=True,
    buffers=(".attn.bias", ".attn.masked_bias"),
)
KEYS = {
    "vocab_size": ("vocab_size", 50257),
    "n_embd": ("hidden_size", 768),
    "n_inner": ("ffn_hidden_size", None),
    "n_layer": ("num_layers", 12),
    "n_head": ("num_attention_heads", 12),
    "n_positions": ("max_position_embeddings", 1024),
    "layer_norm_epsilon": ("layernorm_epsilon", 1e-5),
    "resid_pdrop": ("hidden_dropout", 0.1),
    "embd_pdrop": ("hidden_dropout", 0.1),
    "attn_pdrop": ("attention_dropout", 0.1),
    "initializer_range": ("init_method_std", 0.02),
    "activation_function": ("activation", "gelu_new"),
    "tie_word_embeddings": ("tied", True),
}
FAMILY = Family("GPT2LMHeadModel", NAMES, KEYS, {}, export_order=5)
