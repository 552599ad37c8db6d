"""Whether another format can hold a model exactly.

An exporter writes its format's settings, reads them back, and asks here what got lost. So a
setting that a writer forgets is refused, and cannot be dropped.
"""

from typing import Any

from megatron_lite.config.options import flag, flatten
from megatron_lite.config.sections.model import BALANCING_OPTIONS, OWN_ROPE_OPTIONS, ModelConfig

ROPE_OPTIONS: dict[str, tuple[str, ...]] = {
    "none": (),
    "linear": ("rope_scaling_factor",),
} | {
    kind: ("rope_scaling_factor", "rope_original_max_position_embeddings", *own)
    for kind, own in OWN_ROPE_OPTIONS.items()
}

# Any other option, and so each new one, must come back from a format as it went in.
_NOT_ALWAYS_COMPARED = {
    # These decide no logit, or only whether a bias is zero.
    *("hidden_dropout", "attention_dropout", "make_vocab_size_divisible_by", "init_method_std"),
    *("adjust_word_embedding_init", "word_embedding_init_std", "disable_bias_norm"),
    *("z_loss", "mtp_loss_scaling_factor"),
    *BALANCING_OPTIONS,
    # `behaviour` and `obstacles` compare these by their effect.
    *("openai_gelu", "rotary_position_embeddings_theta", "rotary_percent", "rope_scaling_type"),
    *(name for names in ROPE_OPTIONS.values() for name in names),
    *("num_key_value_heads", "disable_bias_linear"),
    *("add_qkv_bias", "add_attention_output_bias", "add_mlp_bias"),
}


def behaviour(config: ModelConfig) -> dict[str, Any]:
    """By option, all that decides the logits, apart from the biases and the key/value heads."""
    names = [name for name in flatten(config) if name not in _NOT_ALWAYS_COMPARED]
    if not config.swiglu:
        names.append("openai_gelu")
    if config.use_rotary_position_embeddings:
        names += ["rotary_position_embeddings_theta", "rotary_percent", "rope_scaling_type"]
        names += ROPE_OPTIONS[config.rope_scaling_type]
    values = flatten(config)
    values["rope_original_max_position_embeddings"] = (
        config.rope_original_max_position_embeddings or config.max_position_embeddings
    )
    windowed = [layer for layer in range(config.num_layers) if config.window_of(layer)]
    full = [layer for layer in range(config.num_layers) if layer not in windowed]
    return {name: values[name] for name in names} | {
        "kv_channels": config.head_size,
        "ffn_hidden_size": config.ffn_size,
        "sliding_window": config.sliding_window if windowed else None,
        "full_attention_layers": full if windowed and full else None,
    }


def obstacles(wanted: ModelConfig, held: ModelConfig) -> list[str]:
    """The settings of `wanted` that `held` cannot reproduce, even with zeros for extra biases."""
    ours, theirs = behaviour(wanted), behaviour(held)
    found = [
        _setting(name, value) for name, value in ours.items() if theirs.get(name, value) != value
    ]
    if held.kv_heads % wanted.kv_heads:
        found.append(_setting("num_key_value_heads", wanted.kv_heads))
    for name in ("qkv_bias", "attention_output_bias", "mlp_bias"):
        if getattr(wanted, name) and not getattr(held, name):
            biased = wanted.disable_bias_linear
            found.append(flag(f"add_{name}") if biased else "no --disable-bias-linear")
    return list(dict.fromkeys(found))


def _setting(name: str, value: Any) -> str:
    if isinstance(value, bool) or value is None:
        return flag(name) if value else f"no {flag(name)}"
    return f"{flag(name)} {' '.join(map(str, value)) if isinstance(value, list) else value}"
