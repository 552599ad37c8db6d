"""Which samples each step of a run took, and whether the model learned from them."""

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

from megatron_lite.config.sections.batch import BatchConfig


class Outcome(StrEnum):
    TRAINED = "t"
    SKIPPED = "s"  # by --train-range-to-skip, or because no token had a loss
    CANCELLED = "c"  # its gradient was not finite, or was a spike
    UNRECORDED = "u"  # release 0.1.0 made it

    @property
    def is_idle(self) -> bool:
        return self in (Outcome.SKIPPED, Outcome.CANCELLED)


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps with one batch size and one outcome."""

    steps: range  # counted from 1
    first_sample: int
    size: int
    outcome: Outcome

    @property
    def samples(self) -> range:
        return range(self.first_sample, self.first_sample + len(self.steps) * self.size)


@dataclass(frozen=True)
class StepHistory:
    """The run's steps up to its last, run-length encoded. Another trainer's are not in it."""

    stretches: tuple[Stretch, ...] = ()

    def after(self, step: int, first_sample: int, size: int, outcome: Outcome) -> Self:
        kept, new = self.stretches, Stretch(range(step, step + 1), first_sample, size, outcome)
        if kept and (kept[-1].size, kept[-1].outcome) == (size, outcome):
            kept, new = kept[:-1], replace(kept[-1], steps=range(kept[-1].steps.start, step + 1))
        return replace(self, stretches=(*kept, new))

    def step(self, step: int) -> Stretch | None:
        """That step alone, if it is recorded."""
        place = bisect.bisect_right(self.stretches, step, key=lambda each: each.steps.stop)
        if place == len(self.stretches) or step not in (found := self.stretches[place]).steps:
            return None
        first = found.first_sample + (step - found.steps.start) * found.size
        return replace(found, steps=range(step, step + 1), first_sample=first)

    def step_of(self, sample: int) -> tuple[int, Outcome]:
        """The sample must be one of a recorded step."""
        place = bisect.bisect_right(self.stretches, sample, key=lambda each: each.first_sample)
        found = self.stretches[place - 1]
        return found.steps[found.samples.index(sample) // found.size], found.outcome

    def count(self, outcome: Outcome) -> int:
        return sum(len(each.steps) for each in self.stretches if each.outcome is outcome)

    def unrecorded_steps(self, last_step: int) -> int:
        """How many of the run's first steps may have been skipped without a record of it."""
        known = (each for each in self.stretches if each.outcome is not Outcome.UNRECORDED)
        return next((each.steps.start - 1 for each in known), last_step)

    def __str__(self) -> str:
        """Such as "100x8t 2x8s": a hundred trained steps of 8 samples, then two skipped ones."""
        return " ".join(f"{len(each.steps)}x{each.size}{each.outcome}" for each in self.stretches)

    @classmethod
    def parse(cls, text: str, last_step: int, consumed: int) -> Self:
        stretches, step = [], last_step + 1
        for count, size, outcome in reversed(re.findall(r"(\d+)x(\d+)(\w)", text)):
            steps, consumed = range(step - int(count), step), consumed - int(count) * int(size)
            stretches.append(Stretch(steps, consumed, int(size), Outcome(outcome)))
            step = steps.start
        return cls(tuple(reversed(stretches)))

    @classmethod
    def from_batch_sizes(cls, rows: Sequence[Sequence[int]], last_step: int, consumed: int) -> Self:
        """From release 0.1.0's [first sample, global batch size, *ramp-up] for each change."""
        words = []
        for (start, size, *ramp), stop in zip(
            rows, [*(row[0] for row in rows[1:]), consumed], strict=True
        ):
            batch = BatchConfig(global_batch_size=size, rampup_batch_size=tuple(ramp))
            words += [f"{n}x{each}{Outcome.UNRECORDED}" for n, each in _sizes(batch, start, stop)]
        history = cls.parse(" ".join(words), last_step, consumed)
        # A run on examples has only its last launch's sizes, which must then explain all of it.
        first = history.stretches[0] if history.stretches else None
        fits = first and first.first_sample == rows[0][0]
        return history if first and fits and (rows[0][0] or first.steps.start == 1) else cls()


def _sizes(batch: BatchConfig, position: int, stop: int) -> Iterator[tuple[int, int]]:
    """How many steps have each batch size."""
    while position < stop:
        size, start = batch.size_at(position), position
        if size == batch.global_batch_size:
            position += -((position - stop) // size) * size
        while position < stop and batch.size_at(position) == size:
            position += size
        yield (position - start) // size, size


def step_after(batch: BatchConfig, consumed: int, steps: int) -> range:
    """The samples of the step that follows `consumed` samples and `steps` more steps."""
    while steps and not batch.is_steady_at(consumed):
        consumed, steps = consumed + batch.size_at(consumed), steps - 1
    consumed += steps * batch.global_batch_size
    return range(consumed, consumed + batch.size_at(consumed))
