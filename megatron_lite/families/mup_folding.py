"""A muP model as a standard one with the same logits, for formats that have no multipliers."""

import math
from dataclasses import replace

from megatron_lite.config.sections.model import MUP_OPTIONS, ModelConfig
from megatron_lite.model.decoder_spec import OUTPUT_MATRIX, POSITION_EMBEDDING, WORD_EMBEDDING


def fold_mup(config: ModelConfig) -> tuple[ModelConfig, dict[str, float]]:
    """The standard model, and the factors by which its tensors differ, if it has them.

    No factor goes into a zero-centered norm: 16 bits cannot hold a weight near -1 finely enough.
    """
    if not config.use_mup:
        return config, {}
    plain = replace(config, **{name: getattr(ModelConfig, name) for name in MUP_OPTIONS})
    factors = dict.fromkeys((WORD_EMBEDDING, POSITION_EMBEDDING), config.embedding_multiplier)

    def scale(module: str, factor: float) -> None:
        factors.update({f"{module}.weight": factor, f"{module}.bias": factor})

    beyond_embedding = config.output_multiplier / config.embedding_multiplier
    # Multi-token prediction's layers read the final norm's result too.
    can_scale_norm = not (config.apply_layernorm_1p or config.mtp_num_layers)
    if config.tied and (can_scale_norm or beyond_embedding == 1):
        scale("head.norm", beyond_embedding)
    else:
        plain = replace(plain, untie_embeddings_and_output_weights=True)
        factors[OUTPUT_MATRIX] = config.output_multiplier

    has_norm = config.qk_layernorm or config.qk_layernorm_all_heads
    if math.isclose(ratio := config.attention_scale / plain.attention_scale, 1):
        pass
    elif config.clip_qkv or (has_norm and config.apply_layernorm_1p):
        plain = replace(plain, softmax_scale=config.attention_scale)
    else:
        for layer in range(config.num_layers + config.mtp_num_layers):
            if not config.has_linear_attention(min(layer, config.num_layers - 1)):
                scale(f"layers.{layer}.attention.{'query_norm' if has_norm else 'query'}", ratio)
    return plain, {name: factor for name, factor in factors.items() if factor != 1}


def unfolded_scale_note(config: ModelConfig) -> str:
    """For a refusal, which would otherwise name a flag that the user never gave."""
    if fold_mup(config)[0].softmax_scale == config.softmax_scale:
        return ""
    return (
        "\nThe --softmax-scale is that of --use-mup, which cannot be folded into queries that are "
        "clipped or have a zero-centered norm. In a new run, --mup-attn-scale-power 0.5 gives the "
        "standard scale."
    )
