"""Telling that a run has gone wrong, and what to go back to. All ranks come to the same verdict."""

import math
from pathlib import Path

import numpy as np

from megatron_lite.data.batch import Batch
from megatron_lite.engine.engine import Engine, StepResult
from megatron_lite.formats.source import Progress
from megatron_lite.runtime.errors import RunFailure, counted


def stuck(progress: Progress, max_skipped_steps: int) -> str | None:
    if progress.skipped_in_a_row < max_skipped_steps:
        return None
    if progress.skipped_in_a_row == 1:
        return (
            f"Step {progress.iteration} was skipped for a bad gradient, and --max-skipped-steps "
            "is 1."
        )
    return (
        f"{progress.skipped_in_a_row} steps in a row, up to step {progress.iteration}, were "
        "skipped for a bad gradient, which reaches --max-skipped-steps."
    )


def bad_last_step(before: Progress, after: Progress, result: StepResult | None) -> str | None:
    """A run can end before it has skipped enough steps to count as stuck."""
    if result is None or result.applied:
        return None
    is_counted = after.skipped_in_a_row > before.skipped_in_a_row  # Else fp16's scale is settling.
    if not math.isfinite(result.loss) or (is_counted and not math.isfinite(result.grad_norm)):
        what = "gradient" if math.isfinite(result.loss) else "loss"
        return f"The run is not finished: the {what} of step {after.iteration} is not finite."
    return None


def fail_if_untrained(progress: Progress) -> None:
    if progress.skipped_steps == progress.iteration > 0:
        raise RunFailure(
            f"Nothing was trained: the fp16 gradient overflowed in the run's "
            f"{counted(progress.iteration, 'step')}. Lower --initial-loss-scale, or pass --bf16."
        )


def loss_of(engine: Engine, batch: Batch) -> float:
    """The summed loss of a batch under the present weights."""
    return engine.mesh.total([float(np.sum(engine.evaluate(batch)))], engine.mesh.world)[0]


def failure(cause: str, good: Path | str | None) -> RunFailure:
    """`good` is the last checkpoint from which training went on to apply a step."""
    skip = "If bad data is the cause, run the same command with --train-range-to-skip FIRST LAST."
    if good is None:
        return RunFailure(
            f"{cause} {skip} Otherwise start again, in a new --save with a lower --lr."
        )
    return RunFailure(
        f"{cause} The last good checkpoint is {good}. {skip} Otherwise go back to that checkpoint "
        "with --load, a new --save, a lower --lr and --override-opt_param-scheduler."
    )
