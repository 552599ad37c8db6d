"""How many steps a run has, and how many samples each takes."""

import bisect
import math

from megatron_lite.config.sections.batch import BatchConfig
from megatron_lite.runtime.errors import UserError


class BatchSchedule:
    def __init__(
        self,
        batch: BatchConfig,
        samples_per_epoch: int | None = None,
        start: tuple[int, int] = (0, 0),
        origin: tuple[int, int] = (0, 0),
    ) -> None:
        """`start` is a resume's step and samples, which another batch size may have reached.

        The length counts from the step and samples of `origin`, where a recipe's stage began.
        """
        self._origin = origin
        self._batch, self._first = batch, start[0]
        # Samples consumed before each step of the ramp-up, and before the first full one.
        self._starts = [start[1]]
        while not batch.is_steady_at(self._starts[-1]):
            self._starts.append(self._starts[-1] + batch.size_at(self._starts[-1]))
        self.total_iterations = self._count_iterations(samples_per_epoch)
        self.total_samples = self.samples_before(self.total_iterations)
        self.own_samples = self.total_samples - origin[1]

    def size_at(self, consumed_samples: int) -> int:
        return self._batch.size_at(consumed_samples)

    def samples_before(self, iteration: int) -> int:
        """Samples consumed once `iteration` steps are done: where step `iteration + 1` starts."""
        steps = max(iteration - self._first, 0)
        ramp_steps = min(steps, len(self._starts) - 1)
        return self._starts[ramp_steps] + (steps - ramp_steps) * self._batch.global_batch_size

    def is_skipped(self, iteration: int) -> bool:
        return self._batch.is_skipped(iteration)

    def _count_iterations(self, samples_per_epoch: int | None) -> int:
        batch, (steps, before) = self._batch, self._origin
        limits = [steps + batch.train_iters] if batch.train_iters else []
        if (
            batch.train_samples and batch.size_schedule
        ):  # Megatron rounds up here, and down otherwise.
            limits.append(self._steps_to_reach(before + batch.train_samples))
        elif batch.train_samples:
            limits.append(self._steps_within(before + batch.train_samples))
        if batch.train_tokens:
            limits.append(self._steps_to_reach(before - (-batch.train_tokens // batch.seq_length)))
        if batch.epochs:
            if samples_per_epoch is None:
                raise UserError("--epochs needs training data to measure. Give some.")
            # Rounded first, or 1.1 x 100 samples would be a little more than 110.
            samples = math.ceil(round(batch.epochs * samples_per_epoch, 6))
            limits.append(self._steps_to_reach(before + max(samples, 1)))
        return min(limits)

    def _steps_within(self, samples: int) -> int:
        beyond_ramp = max(0, samples - self._starts[-1]) // self._batch.global_batch_size
        return self._first + max(bisect.bisect_right(self._starts, samples) - 1, 0) + beyond_ramp

    def _steps_to_reach(self, samples: int) -> int:
        return self._first if samples <= self._starts[0] else self._steps_within(samples - 1) + 1
