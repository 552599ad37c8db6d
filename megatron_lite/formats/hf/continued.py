"""The architecture to train when a stored model is continued, perhaps at a longer context."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from megatron_lite.config.options import flag, options_of, override
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families.equivalence import ROPE_OPTIONS
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.runtime.errors import Problems, UserError

_ORIGINAL = "rope_original_max_position_embeddings"


def continued_model_config(
    stored: ModelConfig, given: Mapping[str, Any], seq_length: int
) -> ModelConfig:
    """`stored` under the model options in `given`. Other options in it are passed over."""
    given = {name: value for name, value in given.items() if name in options_of(ModelConfig)}
    if not given.get("vocab_size"):
        given.pop("vocab_size", None)
    config = override(stored, **given)
    problems = Problems()
    for name in _reshaping(stored, config, given):
        setting = "the default" if getattr(stored, name) is None else getattr(stored, name)
        problems.add(
            f"{flag(name)} {given[name]} does not fit the stored weights, whose setting is "
            f"{setting}. Leave the flag out."
        )
    with problems.collect():
        config = _fit_context(stored, config, given, seq_length)
    problems.raise_if_any()
    return config


def _reshaping(stored: ModelConfig, config: ModelConfig, given: Mapping[str, Any]) -> list[str]:
    """The given options to blame, if together they change what the weights are."""

    def form(of: ModelConfig) -> object:
        grown = of.vocab_size >= stored.vocab_size
        fits = grown and of.mtp_num_layers <= stored.mtp_num_layers  # which may be left out
        layers = min(config.mtp_num_layers, stored.mtp_num_layers)
        specs = tensor_specs(dataclasses.replace(of, vocab_size=0, mtp_num_layers=layers))
        mup = of.embedding_multiplier, of.output_multiplier, of.mup_attention_scale
        return (
            specs,
            fits,
            of.num_attention_heads,
            of.kv_heads,
            of.apply_layernorm_1p,
            of.rotary_interleaved,
            mup,
        )

    if form(config) == form(stored):
        return []
    changed = [name for name in given if getattr(config, name) != getattr(stored, name)]
    alone = [n for n in changed if form(override(stored, **{n: given[n]})) != form(stored)]
    return alone or changed


def trained_length(config: ModelConfig) -> int:
    """Some published models with YaRN leave their maximum at the length before the stretch."""
    length = config.max_position_embeddings or 0
    if config.rope_scaling_type != "yarn":
        return length
    original = config.rope_original_max_position_embeddings or 0
    return max(length, int(original * config.rope_scaling_factor))


def _fit_context(
    stored: ModelConfig, config: ModelConfig, given: Mapping[str, Any], seq_length: int
) -> ModelConfig:
    trained, kind = trained_length(stored), config.rope_scaling_type
    if not stored.use_rotary_position_embeddings:
        if seq_length > trained or kind != "none":
            raise UserError(
                f"The model has {trained} learned positions, which cannot be stretched. Pass "
                f"--seq-length {trained} or less, and no --rope-scaling-type."
            )
        return config
    if idle := [
        flag(name)
        for name, value in given.items()
        if name.startswith("rope_")
        and name not in ("rope_scaling_type", *ROPE_OPTIONS[kind])
        and value != getattr(stored, name)
    ]:
        raise UserError(f"{', '.join(idle)} has no effect with --rope-scaling-type {kind}.")

    stored_factor = 1 if stored.rope_scaling_type == "none" else stored.rope_scaling_factor
    unstretched = round(trained / stored_factor)
    # Where a stored scaling states no original length, its frequencies took the maximum for it.
    implied = trained if _ORIGINAL in ROPE_OPTIONS[stored.rope_scaling_type] else unstretched
    original = given.get(_ORIGINAL) or getattr(stored, _ORIGINAL) or implied
    factor = math.ceil(max(seq_length, trained) / min(original, unstretched))
    needed = f"--rope-scaling-factor {max(2, factor)}"
    limit = trained
    if kind != "none":
        if kind != stored.rope_scaling_type and "rope_scaling_factor" not in given:
            raise UserError(f"--rope-scaling-type {kind} needs a factor, such as {needed}.")
        if _ORIGINAL in ROPE_OPTIONS[kind]:
            config = override(config, **{_ORIGINAL: original})
        if (kind, config.rope_scaling_factor) != (stored.rope_scaling_type, stored_factor):
            limit = int(original * config.rope_scaling_factor)
            if kind == stored.rope_scaling_type:  # Llama 3.1 reaches further than its factor.
                limit = int(trained * config.rope_scaling_factor / stored_factor)
    elif stored_factor != 1:
        limit = original

    # A new base is the other way to a longer context, but says nothing about how long.
    rebased = config.rotary_position_embeddings_theta > stored.rotary_position_embeddings_theta
    stated = given.get("max_position_embeddings")
    if seq_length > limit and not (rebased and stated):
        scaling = "yarn" if kind == "none" else kind
        raise UserError(
            f"--seq-length {seq_length} is longer than the {limit} positions that the model "
            f"{'was trained for' if limit == trained else 'reaches with this scaling'}. Pass "
            f"--rope-scaling-type {scaling} {needed} (the types are linear, llama3 and yarn), "
            "or a larger --rotary-base with --max-position-embeddings, or a shorter --seq-length."
        )
    unchanged = limit == trained and seq_length <= (stored.max_position_embeddings or 0)
    return config if stated or unchanged else override(config, max_position_embeddings=limit)
