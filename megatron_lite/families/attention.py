"""RoPE and sliding windows in config.json. Readers add what they cannot take to `refused`."""

import math
from collections.abc import Mapping
from typing import Any

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.formats.fitting import ROPE_OPTIONS, behaviour

ATTENTION_KEYS = (
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
    *("original_max_position_embeddings", "use_sliding_window", "max_window_layers", "layer_types"),
)
_ROPE_KEYS = {
    "rope_scaling_factor": "factor",
    "rope_original_max_position_embeddings": "original_max_position_embeddings",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_beta_fast": "beta_fast",
    "rope_beta_slow": "beta_slow",
    "rope_attention_factor": "attention_factor",
}


def read_rope(stated: Mapping[str, Any], length: int, refused: dict[str, Any]) -> dict[str, Any]:
    """Takes transformers 4's form and 5's, with 5's precedence."""
    rope = dict(stated.get("rope_scaling") or stated.get("rope_parameters") or {})
    old_kind = rope.pop("type", "default")
    kind = rope.pop("rope_type", old_kind)
    theta = rope.pop("rope_theta", stated.get("rope_theta", 10000))
    share = rope.pop("partial_rotary_factor", stated.get("partial_rotary_factor"))
    if stated["model_type"] == "stablelm":  # the one family that can turn part of a head
        share = 0.25 if share is None else share
    elif share not in (None, 1):
        refused["partial_rotary_factor"] = share
    if kind not in ("default", "linear", "llama3", "yarn"):
        refused["rope_type"] = kind
        return {}
    kind = "none" if kind == "default" else kind

    original = rope.pop("original_max_position_embeddings", length)
    original = stated.get("original_max_position_embeddings", original)
    values = {ours: rope.pop(_ROPE_KEYS[ours], None) for ours in ROPE_OPTIONS[kind]}
    if "rope_original_max_position_embeddings" in values:
        values["rope_original_max_position_embeddings"] = original
    if kind == "yarn":
        factor = values["rope_scaling_factor"] = values["rope_scaling_factor"] or length / original
        over, under = rope.pop("mscale", None), rope.pop("mscale_all_dim", None)
        if over and under and values["rope_attention_factor"] is None:
            step = 0.1 * math.log(factor)
            values["rope_attention_factor"] = (step * over + 1) / (step * under + 1)
        rope.pop("finetuned", None)  # a note that early YaRN models carry
        if rope.get("truncate") is True:
            del rope["truncate"]
    elif None in values.values():
        refused["rope_scaling (incomplete)"] = kind
    refused |= {f"rope_scaling.{key}": value for key, value in rope.items() if value is not None}
    return values | {
        "rope_scaling_type": kind,
        "rotary_position_embeddings_theta": theta,
        "rotary_percent": share,
    }


def read_windows(
    stated: Mapping[str, Any], kind: str, values: dict[str, Any], refused: dict[str, Any]
) -> dict[str, Any]:
    kinds, layers = stated.get("layer_types"), range(values["num_layers"])
    if not kind.startswith("qwen"):
        unread = ["layer_types"] + ["sliding_window"] * ("sliding_window" not in values)
        refused |= {key: stated[key] for key in unread if stated.get(key)}
        return {}
    window = values["sliding_window"] if stated.get("use_sliding_window") else None
    if kinds is None:
        full = [i for i in layers if not window or i < stated.get("max_window_layers", 28)]
    else:
        full = [i for i, name in enumerate(kinds) if name == "full_attention"]
        known = {"full_attention", "sliding_attention"} if window else {"full_attention"}
        if len(kinds) != len(layers) or set(kinds) - known:
            refused["layer_types"] = kinds
    if len(full) == len(layers):
        return {"sliding_window": None}
    return {"sliding_window": window, "full_attention_layers": full}


def write_attention(kind: str, config: ModelConfig) -> dict[str, Any]:
    values = behaviour(config)
    scaling = {
        _ROPE_KEYS[ours]: values[ours]
        for ours in ROPE_OPTIONS[config.rope_scaling_type]
        if values.get(ours) is not None
    }
    # transformers 5 reads this older form, while 4 would pass over the newer without a word.
    written: dict[str, Any] = {
        "rope_theta": config.rotary_position_embeddings_theta,
        "rope_scaling": {"rope_type": config.rope_scaling_type} | scaling if scaling else None,
    }
    if kind == "stablelm":
        written["partial_rotary_factor"] = config.rotary_percent
    if kind.startswith("qwen"):
        sliding = [config.window_of(layer) is not None for layer in range(config.num_layers)]
        written |= {
            "use_sliding_window": any(sliding),
            "max_window_layers": [*sliding, True].index(True),
            "layer_types": ["sliding_attention" if yes else "full_attention" for yes in sliding],
        }
    return written
