import random

import pytest

from megatron_lite.config.sections.batch import BatchConfig
from megatron_lite.data.history import Outcome, StepHistory


def test_every_step_is_found_again_after_a_round_trip():
    chance, history, steps, consumed = random.Random(0), StepHistory(), {}, 77
    for step in range(11, 400):  # Another trainer made the first ten.
        size = chance.choice([4, 4, 4, 4, 6])
        outcome = chance.choice([Outcome.TRAINED] * 6 + [Outcome.SKIPPED, Outcome.CANCELLED])
        history = history.after(step, consumed, size, outcome)
        steps[step], consumed = (range(consumed, consumed + size), outcome), consumed + size
    assert StepHistory.parse(str(history), 399, consumed) == history
    for step, (samples, outcome) in steps.items():
        assert (history.step(step).samples, history.step(step).outcome) == (samples, outcome)
        assert {history.step_of(sample) for sample in samples} == {(step, outcome)}
    assert history.step(10) is history.step(400) is None
    assert history.unrecorded_steps(399) == 10


def test_a_million_steps_with_an_overflow_in_every_thousand_take_little_room():
    history = StepHistory.parse("999x1024t 1x1024c " * 1000, 10**6, 1024 * 10**6)
    assert len(str(history)) < 20_000 and history.count(Outcome.CANCELLED) == 1000
    for step in range(10**6 + 1, 10**6 + 100):
        history = history.after(step, 1024 * (step - 1), 1024, Outcome.TRAINED)
    assert len(history.stretches) == 2001


def test_the_batch_sizes_of_the_first_release_give_its_steps():
    ramp = BatchConfig(global_batch_size=8, rampup_batch_size=(2, 2, 20))
    starts = [0]
    for step in range(12):
        starts.append(starts[-1] + (ramp.size_at(starts[-1]) if step < 9 else 5))
    history = StepHistory.from_batch_sizes([[0, 8, 2, 2, 20], [starts[9], 5]], 12, starts[-1])
    assert [history.step(n).samples for n in range(1, 13)] == list(map(range, starts, starts[1:]))
    assert history.unrecorded_steps(12) == history.count(Outcome.UNRECORDED) == 12


@pytest.mark.parametrize(("steps", "consumed"), [(5, 16), (3, 16), (4, 15)])
def test_a_batch_size_that_does_not_explain_the_run_gives_no_history(steps, consumed):
    assert StepHistory.from_batch_sizes([[0, 4]], steps, consumed) == StepHistory()
