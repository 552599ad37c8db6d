"""What all stored models have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.data.history import StepHistory
from megatron_lite.runtime.boxes import Box, slices

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_lite.tokenizer import Tokenizer


@dataclass(frozen=True)
class StageSpan:
    """Where a recipe's stage lies in its run. Its length and its schedule count from there."""

    name: str
    steps_before: int
    samples_before: int
    tokens_before: int  # that were trained on
    last_step: int = 0  # as planned when the checkpoint was saved


@dataclass(frozen=True)
class Progress:
    """How far a run has come. Dropout is seeded from the iteration, so that is its random state."""

    iteration: int = 0
    consumed_samples: int = 0
    consumed_tokens: int = 0
    # The schedule's clock. It stands still on a step that a bad gradient cancelled.
    schedule_samples: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    recent_grad_norms: tuple[float, ...] = ()
    data: dict[str, Any] | None = None  # SampleStream.state; None where another trainer ran
    schedule: dict[str, Any] | None = None  # Schedule.state
    loss_scaler: dict[str, Any] | None = None
    history: StepHistory = field(default_factory=StepHistory)
    idle_tokens: int = 0  # those of `consumed_tokens` whose step is recorded to have made no update
    # The schedules that a resume replaced or restarted, by the last step that each applied to.
    earlier_schedules: dict[str, dict[str, Any]] = field(default_factory=dict)
    stage: StageSpan | None = None
    earlier_stages: list[dict[str, Any]] = field(default_factory=list)  # as `stages_of` gives them
    callback_states: dict[str, str] = field(default_factory=dict)  # by name, as JSON text
    fingerprints: dict[str, Any] = field(default_factory=dict)  # see training/plan/extensions.py
    # Each input of `average`: the number of its run, its step, and its share of the weights.
    averaged: Sequence[Mapping[str, Any]] = ()

    @property
    def is_average_of_runs(self) -> bool:
        """Then the counts are those of the latest input, and there is no position in the data."""
        return self.data is None and any(each["run"] > 1 for each in self.averaged)

    @property
    def origin(self) -> tuple[int, int]:
        """The steps and samples from which the run's length counts."""
        return (self.stage.steps_before, self.stage.samples_before) if self.stage else (0, 0)

    def has_applied_a_step_since(self, earlier: "Progress") -> bool:
        """Only an applied step adds a norm, and a restart of the optimizer clears them."""
        return self.recent_grad_norms not in ((), earlier.recent_grad_norms)


@dataclass(frozen=True)
class SavedOptimizer:
    name: str  # its key in OPTIMIZER_FACTORIES
    tensor_keys: dict[str, list[str]]  # by tensor name, such as ["exp_avg", "exp_avg_sq"]
    scalars: dict[str, float] = field(default_factory=dict)  # such as {"step": 1200}


@dataclass(frozen=True)
class HubDetails:
    """What has to survive training to reach an export."""

    transformers: Mapping[str, Any] | None = None  # that backend's own, versioned record
    family: str | None = None  # the `model_type` that the weights came as
    activation: str | None = None  # as their config spelled it
    base_model: str | None = None  # a hub id
    dtype: str | None = None  # that the weights came in
    config: Mapping[str, Any] | None = None  # the keys of config.json that we do not read
    generation_config: Mapping[str, Any] | None = None
    vision_tower: Mapping[str, Any] | None = None  # the `identity` of the files that hold one
    # Of fine-tuning data, for the model card.
    datasets: Sequence[str] = ()
    licenses: Sequence[str] = ()
    sources: Sequence[str] = ()

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value not in (None, ())}


class ModelSource(ABC):
    """A stored model, read one unsharded tensor at a time, or one box of a tensor."""

    description: str  # for messages: a path or a hub id
    model_config: ModelConfig
    progress: Progress | None = None
    optimizer: SavedOptimizer | None = None
    _last_read: "tuple[tuple[str, str | None], Tensor] | None" = None

    def fetch(self) -> None:
        """Download the weights if need be, and check that they are those of the config."""
        self.weight("head.norm.weight")

    @abstractmethod
    def weight(self, name: str) -> "Tensor":
        """On the CPU, in the most precise form stored."""

    def optimizer_tensor(self, name: str, key: str) -> "Tensor":
        """State of the weight's own shape. Only for sources whose `optimizer` lists it."""
        raise KeyError(f"{self.description} has no optimizer state {key} for {name}")

    def read(self, name: str, box: Box, key: str | None = None) -> "Tensor":
        """A box of a weight, or of its optimizer state. A format that can read less does so."""
        if self._last_read is None or self._last_read[0] != (name, key):
            tensor = self.weight(name) if key is None else self.optimizer_tensor(name, key)
            self._last_read = (name, key), tensor
        return self._last_read[1][slices(box)]

    @abstractmethod
    def tokenizer(self) -> "Tokenizer | None":
        """The tokenizer stored with the model, if there is one."""

    def hub_details(self) -> HubDetails:
        return HubDetails()

    def reference_logits(self, tokens: "Tensor", rows: int, dtype: str | None) -> "Tensor | None":
        """What transformers computes from these files for the first `rows` ids, if it can."""
        return None


def with_rows_for_new_tokens(source: ModelSource, name: str, box: Box) -> "Tensor":
    """A box of an embedding or output layer that may have outgrown the stored one.

    New rows start at the mean of the old, which leaves predictions nearly as they were.
    """
    import torch

    rows, stored = box[0], source.model_config.vocab_size
    if rows.stop <= stored:
        return source.read(name, box)
    old = [source.read(name, (range(rows.start, stored), box[1]))] if rows.start < stored else []
    mean = source.weight(name).float().mean(dim=0)[slices(box[1:])]
    return torch.cat([*old, mean.expand(rows.stop - max(rows.start, stored), -1)])
