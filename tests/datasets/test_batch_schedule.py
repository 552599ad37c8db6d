import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config.sections.batch import BatchConfig
from megatron_lite.datasets.batch_schedule import BatchSchedule


@pytest.mark.parametrize(
    ("length", "steps"),
    [
        ({"train_iters": 7}, 7),
        ({"train_samples": 39}, 3),
        ({"train_tokens": 160}, 2),
        ({"train_tokens": 161}, 3),
        ({"train_iters": 7, "train_tokens": 161}, 3),
        ({"train_iters": 2, "train_tokens": 10**6}, 2),
        ({"epochs": 1.1}, 11),
        ({"epochs": 1.01}, 11),
        ({"epochs": 1e-9}, 1),
    ],
)
def test_lengths(length, steps):
    schedule = BatchSchedule(BatchConfig(seq_length=8, global_batch_size=10, **length), 100)
    assert (schedule.total_iterations, schedule.total_samples) == (steps, 10 * steps)


@given(*[st.integers(1, 6)] * 3, st.integers(1, 300), st.integers(6, 600))
def test_ramp_up_follows_megatrons_rule(start, increment, increments, ramp, total):
    full = start + increment * increments
    batch = BatchConfig(
        global_batch_size=full, rampup_batch_size=(start, increment, ramp), train_samples=total
    )
    schedule = BatchSchedule(batch)
    consumed = steps = 0
    while True:
        size = full if consumed >= ramp else start + increment * int(consumed / (ramp / increments))
        assert (schedule.samples_before(steps), schedule.size_at(consumed)) == (consumed, size)
        if consumed + size > total:
            break
        consumed, steps = consumed + size, steps + 1
    assert (schedule.total_iterations, schedule.total_samples) == (steps, consumed)


def test_skipped_ranges_include_both_ends():
    batch = BatchConfig(global_batch_size=1, train_iters=9, train_range_to_skip=(2, 4, 7, 7))
    assert [step for step in range(1, 10) if BatchSchedule(batch).is_skipped(step)] == [2, 3, 4, 7]


@pytest.mark.parametrize(
    ("length", "steps", "samples"),
    [
        ({"train_iters": 8}, 8, 50),
        ({"train_samples": 45}, 7, 40),
        ({"train_tokens": 8 * 45}, 8, 50),
        ({"train_tokens": 8 * 20}, 5, 20),
        ({"train_samples": 10}, 5, 20),
    ],
)
def test_a_resume_with_a_larger_batch_counts_on_from_where_it_stands(length, steps, samples):
    batch = BatchConfig(seq_length=8, global_batch_size=10, **length)
    schedule = BatchSchedule(batch, start=(5, 20))
    assert (schedule.total_iterations, schedule.total_samples) == (steps, samples)


def test_a_resume_inside_the_ramp_up_changes_nothing():
    batch = BatchConfig(global_batch_size=8, rampup_batch_size=(2, 2, 30), train_samples=99)
    whole = BatchSchedule(batch)
    resumed = BatchSchedule(batch, start=(6, whole.samples_before(6)))
    assert resumed.total_iterations == whole.total_iterations
    assert all(resumed.samples_before(n) == whole.samples_before(n) for n in range(6, 20))
