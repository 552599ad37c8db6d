"""What the loop tells TrainingMetrics, and its sum over a logging interval."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from megatron_lite.monitoring.stragglers import Stragglers
from megatron_lite.runtime.errors import printable

# The keys of --log-layer-stats, and their titles.
LAYER_STATS = {
    "grad_norm_by_layer": "Gradient norm",
    "update_ratio_by_layer": "Update over weight",
    "activation_rms_by_layer": "Activation RMS",
    "max_attention_logit_by_layer": "Largest attention logit",
}
_IN_THE_BACKGROUND = {"checkpoint write"}  # spans that hold no step up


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
    expert_loads: dict[int, list[int]] = field(default_factory=dict)  # by layer: each one's tokens
    by_corpus: dict[str, tuple[float, int]] = field(default_factory=dict)  # summed loss, and tokens
    layer_stats: dict[str, dict[str, float]] = field(default_factory=dict)  # by statistic and layer


@dataclass(frozen=True)
class Evaluation:
    loss: float | None  # None if only tasks were scored
    loss_by_corpus: dict[str, float]
    seconds: float  # how long it took
    bits_per_byte: float | None = None  # None where tokens stand for no text
    tasks: dict[str, dict[str, float]] = field(default_factory=dict)  # by task, by metric

    def values(self, split: str) -> dict[str, Any]:
        """Under the keys of metrics.jsonl."""
        values: dict[str, Any] = {}
        if (loss := self.loss) is not None:
            by_corpus = {printable(name): each for name, each in self.loss_by_corpus.items()}
            # Capped as in Megatron, but a loss that is not finite stays so.
            perplexity = math.exp(min(20.0, loss)) if math.isfinite(loss) else loss
            values = {"loss": loss, "ppl": perplexity, "loss_by_corpus": by_corpus}
        if self.bits_per_byte is not None:
            values["bits_per_byte"] = self.bits_per_byte
        values = {f"{split}_{key}": value for key, value in values.items()}
        return values | ({"tasks": self.tasks} if self.tasks else {})


class Interval:
    """The steps since the last logged one, summed up into that line's values."""

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self._steps = self._samples = self._tokens = self._skipped = self._not_finite = 0
        self._losses: list[float] = []
        self._spikes: dict[str, float] = {}
        self._by_corpus: dict[str, tuple[float, int]] = {}

    def add(self, report: StepReport, tokens: int) -> None:
        self._steps += 1
        self._skipped += report.skipped
        if report.loss is None:  # Its data was passed over, so it adds nothing to the throughput.
            return
        self._samples += report.batch_size
        self._tokens += tokens
        self._not_finite += not math.isfinite(report.loss + (report.grad_norm or 0))
        self._note_spikes(report)
        if not report.skipped:
            self._losses.append(report.loss)
            for corpus, (loss, count) in report.by_corpus.items():
                earlier = self._by_corpus.get(corpus, (0.0, 0))
                self._by_corpus[corpus] = earlier[0] + loss, earlier[1] + count

    def _note_spikes(self, report: StepReport) -> None:
        """Cancelled steps count. A value that is not finite is noted apart, or each of fp16's
        routine overflows would hide a real spike.
        """
        spikes = self._spikes
        for key, value in (("loss_max", report.loss), ("grad_norm_max", report.grad_norm)):
            if value is not None and not math.isfinite(value):
                spikes.setdefault("first_nan_step", report.iteration)
            elif value is not None and value > spikes.get(key, -math.inf):
                spikes |= {key: value, f"{key}_step": report.iteration}

    def leave_out(self, seconds: float) -> None:
        """Do not count this much of the time, such as an evaluation's."""
        self._began += seconds

    def summary(self, usage: tuple[RankUsage, ...], stragglers: Stragglers) -> dict[str, Any]:
        elapsed = time.perf_counter() - self._began
        names = sorted({name for rank in usage for name in rank.seconds} - _IN_THE_BACKGROUND)
        totals = {name: sum(rank.seconds.get(name, 0) for rank in usage) for name in names}
        values = {
            "loss_avg": math.fsum(self._losses) / len(self._losses) if self._losses else None,
            **self._spikes,
            "skipped_steps": self._skipped,
            "nan_steps": self._not_finite,
            "seconds_per_step": elapsed / self._steps,
            "samples_per_second": self._samples / elapsed,
            "tokens_per_second": self._tokens / elapsed,
            "tokens_per_second_per_rank": self._tokens / elapsed / len(usage),
            "peak_memory_gb": max(rank.peak_memory_gb for rank in usage),
            "seconds": {name: total / len(usage) / self._steps for name, total in totals.items()},
        }
        if self._by_corpus:
            by_corpus = self._by_corpus.items()
            values["loss_by_corpus"] = {printable(name): loss / n for name, (loss, n) in by_corpus}
        by_rank = [
            {name: rank.seconds.get(name, 0) / self._steps for name in names} for rank in usage
        ]
        return values | stragglers.summary(by_rank, self._steps, elapsed / self._steps)
