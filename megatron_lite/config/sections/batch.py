"""The size of a step and the length of the run."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from megatron_lite.config.options import option
from megatron_lite.runtime.errors import UserError

LENGTHS = ("train_iters", "train_samples", "train_tokens", "epochs")
MAX_SEQ_LENGTH, MAX_BATCH = 100_000_000, 10_000_000
MAX_RAMP_STEPS, MAX_EVAL_ITERS, MAX_EPOCHS = 1_000_000, 10_000_000, 1_000_000
_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_ENTRY = re.compile(":".join([r"(\d{1,19}(?:\.\d{1,19})?(?:E\d\d?)?)([KMBT]?)"] * 2))


@dataclass(frozen=True)
class BatchConfig:
    """Batches and length."""

    seq_length: int = option(0, "Tokens in a sample.", minimum=0, maximum=MAX_SEQ_LENGTH)
    micro_batch_size: int = option(
        0, "Samples in one forward pass of one rank.", minimum=0, maximum=MAX_BATCH
    )
    global_batch_size: int = option(
        0, "Samples in a step; 0 is micro-batch x data-parallel size.", minimum=0, maximum=MAX_BATCH
    )
    rampup_batch_size: tuple[int, ...] = option(
        (), "START INCREMENT SAMPLES: grow the batch over that many samples.", minimum=0
    )
    step_batch_size_schedule: tuple[str, ...] = option(
        (), "TOKENS:BATCH ...: the global batch from so many tokens on, such as 0:768 250B:1536."
    )
    train_iters: int | None = option(None, "Length in steps.", minimum=1)
    train_samples: int | None = option(None, "Length in samples.", minimum=1)
    train_tokens: int | None = option(
        None, "Length in tokens; beside another length, a further stop.", minimum=1
    )
    epochs: float | None = option(
        None, "Length in passes over the training data.", minimum=0, maximum=MAX_EPOCHS
    )
    train_range_to_skip: tuple[int, ...] = option(
        (), "FIRST LAST ...: steps, from 1, whose data is passed over.", minimum=1, repeatable=True
    )
    eval_interval: int = option(1000, "Steps between validations.", minimum=1)
    eval_iters: int = option(
        100,
        "The most global batches of each corpus in a validation; 0 scores none.",
        minimum=0,
        maximum=MAX_EVAL_ITERS,
    )
    eval_tokens_per_corpus: int = option(
        2_000_000, "The most tokens of each corpus in a validation.", minimum=1
    )
    eval_global_batch_size: int | None = option(
        None, "Replaces --global-batch-size in validation.", minimum=1, maximum=MAX_BATCH
    )
    eval_micro_batch_size: int | None = option(
        None, "Replaces --micro-batch-size in validation.", minimum=1, maximum=MAX_BATCH
    )
    eval_tasks: tuple[str, ...] = option(
        (), "Files of multiple-choice questions to score at each validation.", repeatable=True
    )
    seed: int = option(
        1234, "Seed of initial weights, data order and dropout.", minimum=0, maximum=2**256
    )

    @functools.cached_property
    def size_schedule(self) -> list[tuple[int, int]]:
        """The first sample and the batch of each entry of --step-batch-size-schedule, in order."""
        entries = []
        for word in " ".join(self.step_batch_size_schedule).replace(",", " ").split():
            found = _ENTRY.fullmatch(word.upper())
            tokens, size = (
                int(Fraction(found[n]) * _SUFFIXES[found[n + 1]]) if found else 0 for n in (1, 3)
            )
            if not 0 < size <= MAX_BATCH:
                raise UserError(
                    "--step-batch-size-schedule takes TOKENS:BATCH pairs with a batch from 1 to "
                    f"{MAX_BATCH:,}, such as 0:768 250B:1536, not {word[:40]!r}."
                )
            entries.append((tokens // max(self.seq_length, 1), size))
        starts = {start for start, _ in entries}
        if self.step_batch_size_schedule and (0 not in starts or len(starts) < len(entries)):
            raise UserError(
                "--step-batch-size-schedule must start at 0 tokens, and its thresholds must be at "
                "least one sample apart. They count tokens, as in 0:768 250B:1536."
            )
        return sorted(entries)

    @property
    def skipped_ranges(self) -> list[tuple[int, int]]:
        """The first and the last step of each range of --train-range-to-skip."""
        bounds = self.train_range_to_skip
        return [*zip(bounds[::2], bounds[1::2], strict=False)]

    def is_skipped(self, iteration: int) -> bool:
        """Whether the data of this step, counted from 1, is passed over."""
        return any(first <= iteration <= last for first, last in self.skipped_ranges)

    def default_size(self, replicas: int) -> int:
        """What --global-batch-size is where it is not given."""
        return self.size_schedule[-1][1] if self.size_schedule else self.micro_batch_size * replicas

    def is_steady_at(self, consumed_samples: int) -> bool:
        """Whether every step from here on takes --global-batch-size samples."""
        if self.size_schedule:
            return consumed_samples >= self.size_schedule[-1][0]
        return self.size_at(consumed_samples) == self.global_batch_size

    @property
    def eval_batch_size(self) -> int:
        return self.eval_global_batch_size or max(1, self.global_batch_size)

    def size_at(self, consumed_samples: int) -> int:
        """The batch of the step that starts after this many samples."""
        for start, size in reversed(self.size_schedule):
            if consumed_samples >= start:
                return size
        if not self.rampup_batch_size or consumed_samples >= self.rampup_batch_size[2]:
            return self.global_batch_size
        start, increment, samples = self.rampup_batch_size
        # Floating-point division, as in Megatron, so that the batch grows at the same steps.
        samples_per_size = samples / ((self.global_batch_size - start) // increment)
        return start + increment * int(consumed_samples / samples_per_size)

    @property
    def sizes(self) -> Sequence[int]:
        """Every batch size of the run, from the smallest."""
        if self.size_schedule:
            return sorted({size for _, size in self.size_schedule})
        start, increment, _ = self.rampup_batch_size or (self.global_batch_size, 1, 0)
        return range(start, self.global_batch_size + 1, increment)
