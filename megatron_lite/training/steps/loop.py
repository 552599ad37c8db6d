"""The training loop."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NoReturn

from megatron_lite.data.batch import Batch
from megatron_lite.data.loader import prefetch
from megatron_lite.engine.engine import Engine, StepResult
from megatron_lite.formats.checkpoint.format import folder_name
from megatron_lite.formats.source import Progress
from megatron_lite.monitoring.profiler import Profiler
from megatron_lite.monitoring.reports import Evaluation
from megatron_lite.runtime.errors import RunFailure, counted
from megatron_lite.runtime.tracer import PerformanceTracer
from megatron_lite.training.callbacks import CallbackRunner
from megatron_lite.training.plan.prepare import RunPlan
from megatron_lite.training.steps.progress import (
    after_step,
    bad_last_step,
    earlier_schedules,
    norm_limit,
)
from megatron_lite.training.steps.reporter import Reporter
from megatron_lite.training.steps.saving import Saver
from megatron_lite.training.stopping import URGENT_REASONS, StopConditions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loop:
    plan: RunPlan
    engine: Engine
    reporter: Reporter
    callbacks: CallbackRunner
    saver: Saver | None
    stop: StopConditions
    tracer: PerformanceTracer
    profiler: Profiler

    def run(self) -> bool:
        """Train until the end or a reason to stop, and say whether it was the end."""
        progress = self.plan.start.progress
        if self.plan.start.is_own:
            self._after_save(progress)
        if self.plan.start.source is not None:  # A kill may have cut this step's evaluation short.
            self._evaluate_if_due(progress)
        if self.stop.asked and progress.iteration < self.plan.batches.total_iterations:
            return self._leave(progress)

        ahead = prefetch(self.plan.datasets.train, self._own_samples())
        with self.stop.catching_ctrl_c(), ahead as batches:
            for samples in self._own_samples():
                self.tracer.step = progress.iteration + 1
                with self.tracer.span("data"):
                    batch = next(batches)
                before = progress
                progress, result = self._step(progress, batch, samples)
                self.callbacks.after_step(progress, result)

                overdue = self.saver is not None and self.saver.is_overdue()
                requested = self.saver is not None and self.saver.take_request()
                reason, (overdue, requested) = self.stop.vote(
                    progress.iteration, self.engine.mesh, overdue, requested
                )
                finished = progress.iteration == self.plan.batches.total_iterations
                leaving = finished or reason is not None
                self.reporter.step(before, progress, batch, result, leaving=leaving)
                self._fail_if_stuck(progress)
                if finished:
                    self._check_last_step(before, progress, batch, result)
                self._checkpoint(progress, leaving, requested, overdue)
                if finished or reason not in URGENT_REASONS:
                    self._evaluate_if_due(progress)
                if self.stop.reason and not finished:
                    return self._leave(progress)
        if self.saver is not None:
            self.saver.finish()
        return True

    def _leave(self, progress: Progress) -> bool:
        if self.saver is not None:
            if self.saver.saved_step < progress.iteration:  # A callback asked after the evaluation.
                self._checkpoint(progress, leaving=True, requested=False, overdue=False)
            self.saver.wait()
        logger.info("Stopped after step %d: %s.", progress.iteration, self.stop.reason)
        return False

    def _own_samples(self) -> Iterator[range]:
        """This rank's samples of each remaining step."""
        batches, ranks = self.plan.batches, self.engine.mesh.batch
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
        self.profiler.step(iteration, self.engine.finish_gathering)
        if not self.plan.batches.is_skipped(iteration):
            lr = self.plan.schedule.lr(progress.schedule_samples)
            decoupled_lr = self.plan.schedule.decoupled().lr(progress.schedule_samples)
            limit = norm_limit(progress, config)
            corpora = self.plan.datasets.train.corpora
            result = self.engine.train_step(
                batch, samples, iteration, lr, limit, decoupled_lr, corpora
            )
            if result is None:
                logger.warning("Step %d skipped: all its tokens are excluded or masked.", iteration)
        size = len(samples) * self.engine.mesh.batch.size
        first = progress.consumed_samples
        tokens = self.plan.datasets.train.token_count(range(first, first + size))
        return after_step(progress, config, size, tokens, result, loss_scale), result

    def _evaluate_if_due(self, progress: Progress) -> None:
        if progress.iteration >= self.plan.batches.total_iterations:
            splits: tuple[Literal["valid", "test"], ...] = ("valid", "test")
            for split in splits:
                if result := self._evaluate(progress, split):
                    self._check_final_loss(progress, result.loss)
        elif progress.iteration % self.plan.config.batch.eval_interval == 0:
            self._evaluate(progress, "valid")

    def _evaluate(self, progress: Progress, split: Literal["valid", "test"]) -> Evaluation | None:
        if result := self.reporter.evaluation(progress.iteration, split):
            self.callbacks.after_evaluation(result.values(split))
        return result

    def _checkpoint(
        self, progress: Progress, leaving: bool, requested: bool, overdue: bool
    ) -> None:
        if self.saver is None:
            return
        interval = self.plan.config.checkpoint.save_interval
        asked_for = leaving or requested or bool(interval and progress.iteration % interval == 0)
        if not (asked_for or overdue):
            self.saver.poll(progress)
            return
        retain = self.plan.config.checkpoint.save_retain_interval
        is_kept = requested or (asked_for and progress.iteration % (retain or 1) == 0)
        with self.tracer.span("checkpoint"):
            self.reporter.flush()
            self.saver.save(self._with_states(progress), rolling=not is_kept)
            if leaving:
                self.saver.wait()
        self._after_save(progress)

    def _after_save(self, progress: Progress) -> None:
        if self.saver is not None and self.callbacks.watches_saves:
            self.saver.wait()
            self.callbacks.after_save(self.saver.folder / folder_name(progress.iteration))

    def _with_states(self, progress: Progress) -> Progress:
        last_step = self.plan.batches.total_iterations
        return replace(
            progress,
            stage=progress.stage and replace(progress.stage, last_step=last_step),
            data=self.plan.datasets.train.state(progress.consumed_samples),
            schedule=self.plan.schedule.state(),
            earlier_schedules=earlier_schedules(self.plan.start, self.plan.schedule.state()),
            callback_states=self.callbacks.states,
            fingerprints=self.plan.extensions.fingerprints,
            loss_scaler=self.engine.loss_scaler_state(),
        )

    def _fail_if_stuck(self, progress: Progress) -> None:
        if progress.skipped_in_a_row >= self.plan.config.optimizer.max_skipped_steps:
            skipped = f"{counted(progress.skipped_in_a_row, 'step')} in a row"
            cause = f"{skipped}, up to step {progress.iteration}, had a bad gradient"
            self._fail(progress, f"{cause}, which reaches --max-skipped-steps.")

    def _check_last_step(
        self, before: Progress, after: Progress, batch: Batch, result: StepResult | None
    ) -> None:
        if cause := bad_last_step(before, after, result):
            is_lone = before.recent_grad_norms and not before.skipped_in_a_row
            if is_lone and self.saver is not None and self.saver.saved_step < before.iteration:
                # It may be one bad batch. The step changed no weight, so the work is still here.
                states = self.callbacks.states_before_step
                kept = replace(self._with_states(before), callback_states=states)
                self.saver.save(kept, rolling=True)
            self._fail(after, cause)
        if after.skipped_steps == after.iteration:
            raise RunFailure(
                "Nothing was trained: the fp16 gradient overflowed in the run's "
                f"{counted(after.iteration, 'step')}. Lower --initial-loss-scale, or pass --bf16."
            )
        if not (self.plan.datasets.valid or self.plan.datasets.test):
            # No evaluation will show what the last update did to the weights.
            mesh, own = self.engine.mesh, float(self.engine.evaluate(batch).sum())
            self._check_final_loss(after, mesh.total([own], mesh.world)[0])

    def _check_final_loss(self, progress: Progress, loss: float | None) -> None:
        if loss is not None and not math.isfinite(loss):
            step = progress.iteration
            self._fail(progress, f"The run is not finished: the loss after step {step} is {loss}.")

    def _fail(self, progress: Progress, cause: str) -> NoReturn:
        """All ranks come to the same verdict, and name the same checkpoint to go back to."""
        start = self.plan.start
        good: object = self.saver.last_good(progress) if self.saver else None
        if good is None and start.source is not None and start.continues and not start.is_own:
            good = start.source.description
        way_out = "start again, in a new --save with a lower --lr"
        if good is not None:
            cause += f" The last good checkpoint is {good}."
            way_out = (
                "go back to that checkpoint with --load, a new --save, a lower --lr and "
                "--override-opt_param-scheduler"
            )
        if start.stage:
            back = "take the recipe back with `megatron-lite rollback`, and " * (good is not None)
            raise RunFailure(
                f"{cause} If bad data is the cause, give stage {start.stage.name} "
                f"`train_range_to_skip: [FIRST, LAST]`. Otherwise {back}give it a lower lr and "
                "`override_opt_param_scheduler: true`."
            )
        raise RunFailure(
            f"{cause} If bad data is the cause, run the same command with --train-range-to-skip "
            f"FIRST LAST. Otherwise {way_out}."
        )
