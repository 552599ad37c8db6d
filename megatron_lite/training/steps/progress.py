"""How a step moves a run's counters, and which steps count as bad."""

import math
import statistics
from dataclasses import replace
from typing import Any

from megatron_lite.config.train import TrainConfig
from megatron_lite.data.history import Outcome
from megatron_lite.engine.engine import StepResult
from megatron_lite.formats.source import Progress
from megatron_lite.training.plan.start import Start

NORM_HISTORY = 50
NORMS_BEFORE_JUDGING = 10


def norm_limit(progress: Progress, config: TrainConfig) -> float:
    """The gradient norm above which the next step is a spike."""
    factor, norms = config.optimizer.skip_grad_spike, progress.recent_grad_norms
    if factor is None or len(norms) < NORMS_BEFORE_JUDGING:
        return math.inf
    return factor * statistics.median(norms)


def after_step(
    progress: Progress,
    config: TrainConfig,
    batch_size: int,
    tokens: int,
    result: StepResult | None,  # None: the step's data was passed over
    loss_scale: float | None,  # that the step ran with
) -> Progress:
    outcome, step = Outcome.SKIPPED, progress.iteration + 1
    if result is not None:
        outcome = Outcome.TRAINED if result.applied else Outcome.CANCELLED
    progress = replace(
        progress,
        iteration=step,
        history=progress.history.after(step, progress.consumed_samples, batch_size, outcome),
        idle_tokens=progress.idle_tokens + tokens * outcome.is_idle,
        consumed_samples=progress.consumed_samples + batch_size,
        consumed_tokens=progress.consumed_tokens + tokens,
    )
    if result is not None and not result.applied:
        # Overflows are how a dynamic loss scale finds its level, so they are no sign of trouble.
        precision = config.precision
        can_fall = not precision.loss_scale and (loss_scale or 0) > precision.min_loss_scale
        is_searching = can_fall and math.isinf(result.grad_norm)
        return replace(
            progress,
            skipped_steps=progress.skipped_steps + 1,
            skipped_in_a_row=progress.skipped_in_a_row + (not is_searching),
        )
    progress = replace(progress, schedule_samples=progress.schedule_samples + batch_size)
    if result is None:
        return progress
    norms = (*progress.recent_grad_norms, result.grad_norm)[-NORM_HISTORY:]
    return replace(progress, skipped_in_a_row=0, recent_grad_norms=norms)


def earlier_schedules(start: Start, today: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Those of the start, and its own if this launch replaces or restarts that."""
    saved = start.source.progress if start.source and start.continues else None
    if saved is None or not saved.schedule:
        return start.progress.earlier_schedules
    # A cool-down that is added to a schedule says itself where it begins.
    is_kept = start.progress.schedule and all(
        today.get(name, value) == value
        for name, value in saved.schedule.items()
        if saved.schedule.get("cooldown_samples") or not name.startswith("cooldown_")
    )
    return saved.earlier_schedules | ({} if is_kept else {str(saved.iteration): saved.schedule})


def bad_last_step(before: Progress, after: Progress, result: StepResult | None) -> str | None:
    """A run can end before it has skipped enough steps to count as stuck."""
    if result is None or result.applied:
        return None
    is_counted = after.skipped_in_a_row > before.skipped_in_a_row  # Else fp16's scale is settling.
    if not math.isfinite(result.loss) or (is_counted and not math.isfinite(result.grad_norm)):
        what = "gradient" if math.isfinite(result.loss) else "loss"
        return f"The run is not finished: the {what} of step {after.iteration} is not finite."
    return None
