"""The training loop."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from megatron_lite.checkpoint.source import Progress
from megatron_lite.data.batch import Batch
from megatron_lite.data.loader import prefetch
from megatron_lite.engine.engine import Engine, StepResult
from megatron_lite.runtime.errors import RunFailure
from megatron_lite.runtime.tracer import PerformanceTracer
from megatron_lite.training.monitoring.profiler import TorchProfiler
from megatron_lite.training.monitoring.reporter import Reporter
from megatron_lite.training.prepare import RunPlan
from megatron_lite.training.progress import after_step, norm_limit
from megatron_lite.training.saving import Saver
from megatron_lite.training.stopping import URGENT_REASONS, StopConditions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loop:
    plan: RunPlan
    engine: Engine
    reporter: Reporter
    saver: Saver | None
    stop: StopConditions
    tracer: PerformanceTracer
    profiler: TorchProfiler

    def run(self) -> bool:
        """Train until the end or a reason to stop, and say whether it was the end."""
        progress = self.plan.start.progress
        if self.plan.start.source is not None:  # A kill may have cut this step's evaluation short.
            self._evaluate_if_due(progress.iteration)

        with prefetch(self.plan.datasets.train, self._own_samples()) as batches:
            for samples in self._own_samples():
                with self.tracer.span("data"):
                    batch = next(batches)
                before = progress
                progress, result = self._step(progress, batch, samples)

                reason = self.stop.reason(progress.iteration, self.engine.mesh)
                finished = progress.iteration == self.plan.batches.total_iterations
                leaving = finished or reason is not None
                self.reporter.step(before, progress, batch, result, leaving=leaving)
                self._fail_if_stuck(progress)
                self._checkpoint(progress, leaving)
                if finished or reason not in URGENT_REASONS:
                    self._evaluate_if_due(progress.iteration)
                if leaving and not finished:
                    logger.info("Stopped after step %d: %s.", progress.iteration, reason)
                    return False
        return True

    def _own_samples(self) -> Iterator[range]:
        """This rank's samples of each remaining step."""
        batches, ranks = self.plan.batches, self.engine.mesh.data
        consumed = self.plan.start.progress.consumed_samples
        for _ in range(self.plan.start.progress.iteration, batches.total_iterations):
            each = batches.size_at(consumed) // ranks.size
            yield range(consumed + ranks.rank * each, consumed + (ranks.rank + 1) * each)
            consumed += each * ranks.size

    def _step(
        self, progress: Progress, batch: Batch, samples: range
    ) -> tuple[Progress, StepResult | None]:
        config, iteration, result = self.plan.config, progress.iteration + 1, None
        loss_scale = self.engine.loss_scale  # An overflow changes it.
        self.profiler.step(iteration)
        if not self.plan.batches.is_skipped(iteration):
            lr = self.plan.schedule.lr(progress.schedule_samples)
            limit = norm_limit(progress, config)
            result = self.engine.train_step(batch, samples, iteration, lr, limit)
        size = len(samples) * self.engine.mesh.data.size
        return after_step(progress, config, size, result, loss_scale), result

    def _evaluate_if_due(self, iteration: int) -> None:
        finished = iteration >= self.plan.batches.total_iterations
        if finished or iteration % self.plan.config.batch.eval_interval == 0:
            self.reporter.evaluation(iteration, "valid")
        if finished:
            self.reporter.evaluation(iteration, "test")

    def _checkpoint(self, progress: Progress, leaving: bool) -> None:
        if self.saver is None:
            return
        interval = self.plan.config.checkpoint.save_interval
        if not (leaving or (interval and progress.iteration % interval == 0)):
            self.saver.poll()
            return
        with self.tracer.span("checkpoint"):
            self.reporter.flush()
            self.saver.save(
                replace(
                    progress,
                    data=self.plan.datasets.train.state(progress.consumed_samples),
                    schedule=self.plan.schedule.state(),
                    loss_scaler=self.engine.loss_scaler_state(),
                )
            )
            if leaving:
                self.saver.wait()

    def _fail_if_stuck(self, progress: Progress) -> None:
        if progress.skipped_in_a_row < self.plan.config.optimizer.max_skipped_steps:
            return
        if self.saver is not None:
            self.saver.wait()
        raise RunFailure(
            f"{progress.skipped_in_a_row} steps in a row, up to step {progress.iteration}, were "
            "skipped for a bad gradient. Resume with a lower --lr, pass over the data with "
            "--train-range-to-skip, or raise --max-skipped-steps."
        )
