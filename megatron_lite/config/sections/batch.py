"""The size of a step and the length of the run."""

from dataclasses import dataclass

from megatron_lite.config.options import option

LENGTHS = ("train_iters", "train_samples", "train_tokens", "epochs")
MAX_SEQ_LENGTH, MAX_BATCH = 100_000_000, 10_000_000
MAX_RAMP_STEPS, MAX_EVAL_ITERS, MAX_EPOCHS = 1_000_000, 10_000_000, 1_000_000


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
        100, "Global batches in a validation; 0 turns it off.", minimum=0, maximum=MAX_EVAL_ITERS
    )
    seed: int = option(
        1234, "Seed of initial weights, data order and dropout.", minimum=0, maximum=2**256
    )

    def size_at(self, consumed_samples: int) -> int:
        """The batch of the step that starts after this many samples."""
        if not self.rampup_batch_size or consumed_samples >= self.rampup_batch_size[2]:
            return self.global_batch_size
        start, increment, samples = self.rampup_batch_size
        # Floating-point division, as in Megatron, so that the batch grows at the same steps.
        samples_per_size = samples / ((self.global_batch_size - start) // increment)
        return start + increment * int(consumed_samples / samples_per_size)

    @property
    def sizes(self) -> range:
        """Every batch size from the start of the ramp-up to the full one."""
        start, increment, _ = self.rampup_batch_size or (self.global_batch_size, 1, 0)
        return range(start, self.global_batch_size + 1, increment)
