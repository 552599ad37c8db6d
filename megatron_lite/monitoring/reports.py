"""What the loop tells TrainingMetrics."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class RankUsage:
    """One rank's costs since the last logged step."""

    seconds: dict[str, float]  # by the tracer's span names
    peak_memory_gb: float


@dataclass(frozen=True)
class StepReport:
    iteration: int
    loss: float | None  # None on a step whose data was passed over
    lr: float  # the rate of this step's update
    next_lr: float  # the rate of the next one, which is what Megatron logs
    grad_norm: float | None
    skipped: bool  # no update was made
    batch_size: int
    consumed_samples: int
    consumed_tokens: int
    loss_scale: float | None = None
    examples: int | None = None  # fine-tuning examples in this step
    extras: dict[str, float] = field(default_factory=dict)  # such as params_norm
    usage: tuple[RankUsage, ...] = ()  # by rank; only on steps that are logged


@dataclass(frozen=True)
class Evaluation:
    loss: float
    loss_by_corpus: dict[str, float]
    seconds: float  # how long it took

    @property
    def perplexity(self) -> float:
        """Capped as in Megatron, but a loss that is not finite stays so."""
        return math.exp(min(20.0, self.loss)) if math.isfinite(self.loss) else self.loss
