"""What the families with RoPE share in config.json: the scaling, and sliding windows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families.equivalence import ROPE_OPTIONS, behaviour
from megatron_lite.families.family import Family

ATTENTION_KEYS = (
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
    *("original_max_position_embeddings", "use_sliding_window", "max_window_layers", "layer_types"),
)
# They give an image's rows and columns positions of their own. For text, all three are the same.
MROPE_KEYS = ("mrope_section", "mrope_interleaved")


@dataclass(frozen=True)
class RotaryFamily(Family):
    rotary_percent: float | None = None  # transformers' default, if part of a head can be turned
    theta: float = 10000.0  # transformers' default

    def read(self, stated: Mapping[str, Any], refused: dict[str, Any]) -> dict[str, Any]:
        values = super().read(stated, refused) | {"use_rotary_position_embeddings": True}
        values |= self._read_rope(stated, values["max_position_embeddings"], refused)
        return values | self.read_windows(stated, values, refused)

    def read_windows(
        self, stated: Mapping[str, Any], values: dict[str, Any], refused: dict[str, Any]
    ) -> dict[str, Any]:
        """A family whose layers can differ in their windows replaces this."""
        unread = ["layer_types"] + ["sliding_window"] * ("sliding_window" not in values)
        refused |= {key: stated[key] for key in unread if stated.get(key)}
        return {}

    def _read_rope(
        self, stated: Mapping[str, Any], length: int, refused: dict[str, Any]
    ) -> dict[str, Any]:
        """Takes transformers 4's form and 5's, with 5's precedence."""
        rope = dict(stated.get("rope_scaling") or stated.get("rope_parameters") or {})
        old_kind = rope.pop("type", "default")
        kind = rope.pop("rope_type", old_kind)
        theta = rope.pop("rope_theta", stated.get("rope_theta", self.theta))
        share = rope.pop("partial_rotary_factor", stated.get("partial_rotary_factor"))
        if self.rotary_percent is not None:
            share = self.rotary_percent if share is None else share
        elif share not in (None, 1):
            refused["partial_rotary_factor"] = share
        if kind not in ("default", "linear", "llama3", "yarn"):
            refused["rope_type"] = kind
            return {}
        kind = "none" if kind == "default" else kind

        original = rope.pop("original_max_position_embeddings", length)
        original = stated.get("original_max_position_embeddings", original)
        values = {ours: rope.pop(_rope_key(ours), None) for ours in ROPE_OPTIONS[kind]}
        if "rope_original_max_position_embeddings" in values:
            values["rope_original_max_position_embeddings"] = original
        if kind == "yarn":
            factor = values["rope_scaling_factor"] = (
                values["rope_scaling_factor"] or length / original
            )
            over, under = rope.pop("mscale", None), rope.pop("mscale_all_dim", None)
            if over and under and values["rope_attention_factor"] is None:
                step = 0.1 * math.log(factor)
                values["rope_attention_factor"] = (step * over + 1) / (step * under + 1)
            rope.pop("finetuned", None)  # a note that early YaRN models carry
            if rope.get("truncate") is True:
                del rope["truncate"]
        elif None in values.values():
            refused["rope_scaling (incomplete)"] = kind
        refused |= {
            f"rope_scaling.{key}": value for key, value in rope.items() if value is not None
        }
        return values | {
            "rope_scaling_type": kind,
            "rotary_position_embeddings_theta": theta,
            "rotary_percent": share,
        }

    def write(self, config: ModelConfig, activation: str | None) -> dict[str, Any]:
        values = behaviour(config) | {"rope_attention_factor": config.rope_attention_factor}
        kind = config.rope_scaling_type
        scaling = {
            _rope_key(ours): values[ours]
            for ours in ROPE_OPTIONS[kind]
            if values.get(ours) is not None
        }
        # transformers 5 reads this older form, while 4 would pass over the newer without a word.
        written = super().write(config, activation) | {
            "rope_theta": config.rotary_position_embeddings_theta,
            "rope_scaling": {"rope_type": kind} | scaling if scaling else None,
        }
        if self.rotary_percent is not None:
            written["partial_rotary_factor"] = config.rotary_percent
        return written


def _rope_key(option: str) -> str:
    """Our options are named after transformers' keys: rope_beta_fast is its beta_fast."""
    return option.removeprefix("rope_").removeprefix("scaling_")
