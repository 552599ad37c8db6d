"""Tiny models that between them use every block and recipe option."""

from tests.support import GPT, LLAMA

GEMMA = LLAMA | {
    "swiglu": False,
    "geglu": True,
    "openai_gelu": True,
    "norm_placement": "both",
    "apply_layernorm_1p": True,
    "qk_layernorm": True,
    "scale_embeddings": True,
    "softmax_scale": 0.5,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
    "sliding_window": 4,
    "full_attention_layers": [1],
    "rotary_base_local": 100.0,
    "untie_embeddings_and_output_weights": False,
}
OLMO = LLAMA | {
    "norm_placement": "after",
    "qk_layernorm_all_heads": True,
    "clip_qkv": 1.5,
    "swiglu": False,
    "squared_relu": True,
    "attention_output_gate": True,
    "z_loss": 0.01,
}
# LayerNorm with biases, and learned positions, which MTP needs on the last stage.
BIASED = GPT | {
    "quick_geglu": True,
    "qk_layernorm_all_heads": True,
    "apply_layernorm_1p": True,
    "norm_placement": "both",
    "attention_output_gate": True,
}
LATENT = LLAMA | {
    "multi_latent_attention": True,
    "qk_layernorm": True,
    "num_key_value_heads": None,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_head_dim": 6,
    "qk_pos_emb_head_dim": 4,
    "v_head_dim": 8,
}
PLAIN_LATENT = LATENT | {"q_lora_rank": None, "qk_layernorm": False, "v_head_dim": 12}
HYBRID = LLAMA | {
    "experimental_attention_variant": "gated_delta_net",
    "linear_attention_freq": "[1,0,1]",
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_conv_kernel_dim": 3,
    "apply_layernorm_1p": True,
    "attention_output_gate": True,
}
MULTI_TOKEN = {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.3}
