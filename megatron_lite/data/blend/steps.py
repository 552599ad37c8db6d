"""Which samples a step took, in a run whose batch size may have changed at a resume."""

from collections.abc import Sequence

from megatron_lite.config.sections.batch import BatchConfig

# Rows of [first sample, global batch size, *ramp-up], one for each change.
BatchHistory = Sequence[Sequence[int]]


def batch_history(batch: BatchConfig) -> BatchHistory:
    return [[0, batch.global_batch_size, *batch.rampup_batch_size]]


def continue_history(saved: BatchHistory, today: BatchHistory, consumed: int) -> BatchHistory:
    past = [row for row in saved if row[0] < consumed]
    sizes = list(today[-1][1:])
    return past if past and list(past[-1][1:]) == sizes else [*past, [consumed, *sizes]]


def step_after(batch: BatchConfig, consumed: int, steps: int) -> range:
    """The samples of the step that follows `consumed` samples and `steps` more steps."""
    while steps and batch.size_at(consumed) != batch.global_batch_size:
        consumed, steps = consumed + batch.size_at(consumed), steps - 1
    consumed += steps * batch.global_batch_size
    return range(consumed, consumed + batch.size_at(consumed))


def step_before(history: BatchHistory, consumed: int, steps: int) -> range | None:
    """The samples of the step that came `steps` before the last one, if the history covers it."""
    stop = consumed
    for start, size, *ramp in reversed(history):
        batch = BatchConfig(global_batch_size=size, rampup_batch_size=tuple(ramp))
        position, count = start, 0
        while position < stop and batch.size_at(position) != size:
            position, count = position + batch.size_at(position), count + 1
        if position > stop or (stop - position) % size:
            return None
        count += (stop - position) // size
        if steps < count:
            return step_after(batch, start, count - 1 - steps)
        steps, stop = steps - count, start
    return None
