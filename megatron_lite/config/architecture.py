"""Checks of the options that choose a layer's blocks."""

import itertools
from collections.abc import Iterator

from megatron_lite.config.layer_pattern import layer_pattern
from megatron_lite.config.options import flag
from megatron_lite.config.sections.model import MUP_OPTIONS, OTHER_ACTIVATIONS, ModelConfig

ROPE, LATENT = "use_rotary_position_embeddings", "multi_latent_attention"
# A model may set at most one option of each group.
EXCLUSIVE = (
    OTHER_ACTIVATIONS,
    ("quick_geglu", "openai_gelu"),
    ("squared_relu", "openai_gelu"),
    ("qk_layernorm", "qk_layernorm_all_heads"),
    *((LATENT, name) for name in ("qk_layernorm_all_heads", "clip_qkv", "attention_output_gate")),
    (LATENT, "rotary_percent"),
    (LATENT, "no_rope_freq"),
    (LATENT, "rotary_interleaved"),
    (LATENT, "attention_block"),
    ("rope_attention_factor", "mscale"),
    *itertools.product((LATENT, "softmax_scale"), ("mup_base_head_dim", "mup_attn_scale_power")),
)
# Options that would do nothing without another one.
NEEDS = {
    ROPE: ("rotary_interleaved", "rotary_base_local", "no_rope_freq"),
    LATENT: (
        *("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"),
        *("latent_norm_epsilon", "mscale", "mscale_all_dim"),
    ),
    "qk_layernorm": ("latent_norm_epsilon",),
    "experimental_attention_variant": (
        *("linear_attention_freq", "linear_num_key_heads", "linear_num_value_heads"),
        *("linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"),
    ),
    "mtp_num_layers": ("mtp_loss_scaling_factor",),
    "use_mup": MUP_OPTIONS[1:],
}
_POSITIVE = (
    *("softmax_scale", "clip_qkv", "attn_logit_softcapping", "final_logit_softcapping"),
    *("mup_embedding_mult", "mup_output_mult", "mup_base_head_dim"),
)


def architecture_faults(model: ModelConfig, seq_length: int) -> Iterator[str]:
    for name in _POSITIVE:
        if (value := getattr(model, name)) is not None and value <= 0:
            yield f"{flag(name)} must be above 0, not {value:g}. Leave it out to turn it off."
    if model.rotary_base_local and not model.sliding_window:
        yield "--rotary-base-local is for layers with a --sliding-window. Add that, or drop it."
    if 0 < seq_length <= model.mtp_num_layers:
        yield f"--mtp-num-layers leaves no token to predict at --seq-length {seq_length}. Lower it."
    if model.no_rope_freq is not None and not _marks_layers(model.no_rope_freq, model.num_layers):
        yield (
            "--no-rope-freq takes a number N, so that every Nth layer has no RoPE, or a list of "
            f'{model.num_layers} zeros and ones, with 1 for such a layer, as in "[0,0,0,1]*6".'
        )
    if model.multi_latent_attention:
        yield from _latent_attention(model)
    if model.experimental_attention_variant:
        yield from _linear_attention(model)


def _marks_layers(text: str, layers: int) -> bool:
    """Whether it is a period, or a list with a 0 or 1 for each layer."""
    is_period = text.isdecimal() and len(text) < 10 and int(text) > 0
    return is_period or len(layer_pattern(text) or ()) == layers


def _latent_attention(model: ModelConfig) -> Iterator[str]:
    if not model.use_rotary_position_embeddings:
        yield "--multi-latent-attention needs RoPE. Pass --use-rotary-position-embeddings."
    if model.kv_heads != model.num_attention_heads:
        yield (
            "--multi-latent-attention gives every head its own keys and values. Drop "
            "--num-key-value-heads (or --group-query-attention)."
        )
    if model.kv_channels not in (None, model.v_head_dim, model.head_size):
        yield (
            "--multi-latent-attention takes a head's sizes from --qk-head-dim, "
            f"--qk-pos-emb-head-dim and --v-head-dim. Drop --kv-channels {model.kv_channels}."
        )
    if model.rope_scaling_type != "yarn" and (model.mscale, model.mscale_all_dim) != (1, 0):
        yield "--mscale and --mscale-all-dim belong to --rope-scaling-type yarn. Set that."


def _linear_attention(model: ModelConfig) -> Iterator[str]:
    text, layers = model.linear_attention_freq or "", range(model.num_layers)
    if not _marks_layers(text, len(layers)):
        yield (
            "--experimental-attention-variant needs --linear-attention-freq: a number N, so that "
            f"every Nth layer keeps attention, or a list of {len(layers)} zeros and ones, where "
            'each 1 is a DeltaNet layer, such as "([1]*3+[0])*6".'
        )
    elif layers and not any(map(model.has_linear_attention, layers)):
        yield f"--linear-attention-freq {text} leaves no DeltaNet layer. Change it, or drop both."
    if model.linear_num_value_heads % model.linear_num_key_heads:
        yield (
            f"--linear-num-key-heads {model.linear_num_key_heads} must divide "
            f"--linear-num-value-heads {model.linear_num_value_heads}."
        )
