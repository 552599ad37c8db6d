"""What TrainingMetrics hands to each place that it writes to."""

from dataclasses import dataclass, field
from typing import Any, Literal

from megatron_lite.config.options import flatten
from megatron_lite.config.train import TrainConfig
from megatron_lite.runtime.errors import printable


@dataclass(frozen=True)
class LogEntry:
    # A "tick" is a step between logged ones.
    kind: Literal["step", "tick", "valid", "test"]
    iteration: int
    consumed_samples: int
    consumed_tokens: int
    values: dict[str, Any]  # under the keys of metrics.jsonl: numbers, or dicts of numbers
    extras: dict[str, float] = field(default_factory=dict)  # under names that the caller chose

    def numbers(self) -> dict[str, float]:
        """The values that are known, with those of a dict under `key/name`."""
        numbers: dict[str, float] = {}
        for key, value in self.values.items():
            if isinstance(value, dict):
                numbers |= {f"{key}/{name}": number for name, number in value.items()}
            elif value is not None:
                numbers[key] = value
        return numbers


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
