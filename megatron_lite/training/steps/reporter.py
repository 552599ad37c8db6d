"""Collecting the results of steps and evaluations from all ranks, for rank 0's TrainingMetrics."""

import dataclasses
import logging
import math
from collections import defaultdict
from typing import Literal

from megatron_lite.data.batch import Batch
from megatron_lite.engine.device import peak_memory_gb
from megatron_lite.engine.engine import Engine, StepResult
from megatron_lite.formats.source import Progress
from megatron_lite.monitoring.metrics import TrainingMetrics
from megatron_lite.monitoring.reports import Evaluation, RankUsage, StepReport
from megatron_lite.optim.sophia import Sophia
from megatron_lite.runtime.tracer import PerformanceTracer
from megatron_lite.training.plan.prepare import RunPlan
from megatron_lite.training.steps.validation import Validation

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Reporter:
    """All ranks call each method at the same step. Only rank 0 has `metrics`."""

    plan: RunPlan
    engine: Engine
    tracer: PerformanceTracer
    metrics: TrainingMetrics | None

    def __post_init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)  # by span, since the last line
        self._validation = Validation(self.plan, self.engine)
        self.tracer.take_seconds()  # What went before is no part of the first step.

    def step(
        self,
        before: Progress,
        after: Progress,
        batch: Batch,
        result: StepResult | None,
        *,
        leaving: bool,
    ) -> None:
        mesh, schedule = self.engine.mesh, self.plan.schedule
        if result is not None and not result.applied:
            _explain_skip(before, after, result)
        examples = None
        if batch.examples is not None:
            examples = int(mesh.total([batch.examples], mesh.batch)[0])
        extras, usage = {}, []
        layer_stats = result.layer_stats if result else {}
        if leaving or layer_stats or after.iteration % self.plan.config.logging.log_interval == 0:
            terms = result.other_terms if result else {}
            extras = {f"{name}_loss": mean for name, mean in terms.items()} | self._statistics()
            self._count_spans()
            own = RankUsage(dict(self._seconds), peak_memory_gb(mesh.device))
            self._seconds.clear()
            usage = mesh.world.gather_objects(own)
        if self.metrics is None:
            return
        self.metrics.step(
            StepReport(
                iteration=after.iteration,
                loss=None if result is None else result.loss,
                lr=schedule.lr(before.schedule_samples),
                next_lr=schedule.lr(after.schedule_samples),
                grad_norm=None if result is None else result.grad_norm,
                skipped=result is None or not result.applied,
                batch_size=after.consumed_samples - before.consumed_samples,
                consumed_samples=after.consumed_samples,
                consumed_tokens=after.consumed_tokens,
                loss_scale=self.engine.loss_scale,
                examples=examples,
                extras=extras,
                usage=tuple(usage),
                expert_loads=result.expert_loads if result else {},
                by_corpus=result.by_corpus if result else {},
                layer_stats=layer_stats,
            )
        )

    def evaluation(self, iteration: int, split: Literal["valid", "test"]) -> Evaluation | None:
        self._count_spans()
        with self.tracer.span("evaluation"):
            result = self._validation.run(split)
        self.tracer.take_seconds()  # A pipeline traces these passes as it does those of a step.
        if result is not None and self.metrics is not None:
            self.metrics.evaluation(iteration, split, result)
        return result

    def flush(self) -> None:
        if self.metrics is not None:
            self.metrics.flush()

    def _count_spans(self) -> None:
        for name, seconds in self.tracer.take_seconds().items():
            self._seconds[name] += seconds

    def _statistics(self) -> dict[str, float]:
        flags, state, optimizer = self.plan.config.logging, self.engine.state, self.engine.optimizer
        values = {}
        if flags.log_params_norm:
            values["params_norm"] = state.norm("weight")
        if flags.log_optimizer_states_to_tensorboard:
            own = {key for keys in state.describe_optimizer().tensor_keys.values() for key in keys}
            keys = set().union(*self.engine.mesh.pipeline.gather_objects(own))
            values |= {f"{key}_norm": state.norm(key) for key in sorted(keys)}
        if isinstance(optimizer, Sophia):
            clipped = state.total(lambda s: optimizer.count_clipped(s) if "hessian" in s else 0)
            values["sophia_clipped_share"] = clipped / state.parameter_count()
        return values


def _explain_skip(before: Progress, after: Progress, result: StepResult) -> None:
    if math.isfinite(result.grad_norm):
        logger.warning(
            "Step %d skipped: gradient norm %.4g is a spike.", after.iteration, result.grad_norm
        )
    elif after.skipped_in_a_row > before.skipped_in_a_row:  # Else the loss scale is settling.
        logger.warning("Step %d skipped: its gradient is not finite.", after.iteration)
