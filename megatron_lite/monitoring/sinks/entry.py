"""What TrainingMetrics hands to each place that it writes to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from megatron_lite.config.options import flatten
from megatron_lite.config.train import TrainConfig
from megatron_lite.monitoring.reports import LAYER_STATS
from megatron_lite.runtime.errors import printable

_SPIKES = ("loss_max", "loss_max_step", "grad_norm_max", "grad_norm_max_step", "first_nan_step")
# What TensorBoard and W&B both call these keys.
DIAGNOSTIC_NAMES = {
    **{key: f"spikes/{key}" for key in _SPIKES},
    **{key: key.replace("_", "-") for key in LAYER_STATS},
    "max_attention_logit": "max_attention_logit",  # as in Megatron
}


@dataclass(frozen=True)
class LogEntry:
    # A "tick" is a step between logged ones.
    kind: Literal["step", "tick", "valid", "test", "callback"]
    iteration: int
    consumed_samples: int
    consumed_tokens: int
    values: dict[str, Any]  # under the keys of metrics.jsonl: numbers, or dicts of numbers
    extras: dict[str, float] = field(default_factory=dict)  # under names that the caller chose

    def named(self, names: Mapping[str, str | tuple[str, ...]]) -> dict[str, float]:
        """The known values under a dashboard's names for their keys, and all extras.

        The numbers of a dict go under `name/its own key`.
        """
        numbers: dict[str, float] = {}
        known = [(key, value) for key, value in self.values.items() if key in names]
        for key, value in [*known, *self.extras.items()]:
            name_or_names = names.get(key, key)
            for name in [name_or_names] if isinstance(name_or_names, str) else name_or_names:
                numbers |= flattened(name, value)
        return numbers


def flattened(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {} if value is None else {name: value}
    parts = (flattened(f"{name}/{key}", part) for key, part in value.items())
    return {key: number for part in parts for key, number in part.items()}


def printable_options(config: TrainConfig) -> dict[str, Any]:
    """The run's options for a dashboard, which takes only UTF-8."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(cleaned, value))
        return printable(value) if isinstance(value, str) else value

    return {name: cleaned(value) for name, value in flatten(config).items()}


class Sink:
    def write(self, entry: LogEntry) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Put what was written on disk."""

    def close(self, failed: bool) -> None:
        """Called once; `failed` says whether an error ended the run."""
