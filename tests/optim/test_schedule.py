"""Rates against Megatron's formulas, written out here in steps: the batch is 2, the run 100."""

import json
from math import cos, pi, sqrt

import pytest

from megatron_lite.datasets.batch_schedule import BatchSchedule
from megatron_lite.optim.schedule import build_schedule
from megatron_lite.runtime.errors import UserError
from tests.config.requests import resolved

PEAK, FLOOR, PLATEAU = 1e-3, 1e-4, 4e-4
COSINE = "--lr-decay-style cosine --lr-warmup-iters 10"
INFINITE = "--constant-lr 4e-4 --lr-cooldown-fraction 0.4 --lr-constant-fraction 0.2"
MEGATRON_KEYS = ("max_lr", "min_lr", "lr_warmup_steps", "lr_decay_steps", "lr_decay_style")


def schedule(line, saved=None, position=0):
    config = resolved(f"--min-lr {FLOOR} {line}")
    return build_schedule(config, BatchSchedule(config.batch).total_samples, saved, position)


def rates(built, steps=110):
    return [built.lr(2 * step) for step in range(steps)]


def saved_by(line):
    return json.loads(json.dumps(schedule(line).state()))


def between(share):
    return FLOOR + (PEAK - FLOOR) * share


def infinite(first_phase):
    def rate(n):
        if n <= 50:
            return first_phase((n - 10) / 40)
        return PLATEAU if n <= 70 else PLATEAU * (FLOOR / PLATEAU) ** ((n - 70) / 30)

    return rate


def closing(shape):
    return lambda n: PEAK if n <= 80 else between(shape((n - 80) / 20))


def q(u):
    return 1 / sqrt(1 + 10 * u) - 1


WSD = "WSD --lr-wsd-decay-iters 20"
FORMULAS = {
    "linear": lambda n: between(1 - (n - 10) / 90),
    "cosine": lambda n: between((1 + cos(pi * (n - 10) / 90)) / 2),
    "inverse-square-root": lambda n: max(FLOOR, PEAK * sqrt(10 / n)),
    WSD: closing(lambda x: 2 * 0.5**x - 1),
    f"{WSD} --lr-wsd-decay-style linear": closing(lambda x: 1 - x),
    f"{WSD} --lr-wsd-decay-style cosine": closing(lambda x: (1 + cos(pi * x)) / 2),
    "WSD --lr-wsd-decay-samples 40 --lr-wsd-decay-style minus_sqrt": closing(lambda x: 1 - sqrt(x)),
    "constant --lr_constant_plus_cooldown --lr_constant_plus_cooldown_frac 0.2": closing(
        lambda x: 1 - sqrt(x)
    ),
    f"infinite-cosine {INFINITE}": infinite(
        lambda u: PLATEAU + (PEAK - PLATEAU) * (1 + cos(pi * u)) / 2
    ),
    f"infinite-inv-square-root {INFINITE}": infinite(
        lambda u: PEAK - (PEAK - PLATEAU) * q(u) / q(1)
    ),
}


@pytest.mark.parametrize("style", FORMULAS)
def test_every_step_of_each_style(style):
    expected = [
        PEAK * n / 10 if n <= 10 else FLOOR if n > 100 else FORMULAS[style](n) for n in range(110)
    ]
    built = schedule(f"--lr-warmup-iters 10 --lr-decay-style {style}")
    assert rates(built) == pytest.approx(expected, rel=1e-12)


def test_constant_stays_beyond_the_end_and_warm_up_can_start_above_zero():
    built = schedule("--lr-decay-style constant --lr-warmup-iters 4 --lr-warmup-init 2e-4")
    assert rates(built) == pytest.approx([2e-4, 4e-4, 6e-4, 8e-4] + [PEAK] * 106)


@pytest.mark.parametrize(
    "line",
    [
        "--lr-warmup-samples 20 --train-samples 200",
        "--lr-warmup-fraction 0.1",
        "--lr-warmup-iters 10 --lr-decay-iters 100 --train-iters 500",
        "--lr-warmup-iters 10 --lr-decay-samples 200 --train-iters 50",
        "--lr-warmup-iters 10 --train-tokens 3200",
        "--lr-warmup-iters 10 --train-iters 100 --train-tokens 1000",
    ],
)
def test_lengths_in_other_units(line):
    assert rates(schedule(f"--lr-decay-style cosine {line}")) == rates(schedule(COSINE))


def test_infinite_phases_in_tokens():
    style = "--lr-decay-style infinite-cosine"
    in_tokens = "--constant-lr 4e-4 --lr-cooldown-tokens 1280 --lr-constant-tokens 640"
    assert rates(schedule(f"{style} {in_tokens}")) == rates(schedule(f"{style} {INFINITE}"))


def test_token_schedules_lag_one_step_as_megatrons_do():
    built = schedule("--lr-decay-style cosine --lr-warmup-tokens 320 --lr-decay-tokens 3200")
    assert rates(built) == pytest.approx([0, *rates(schedule(COSINE), 109)])


def test_token_decay_after_a_warm_up_in_steps():
    found = rates(schedule("--lr-warmup-iters 10 --lr-decay-tokens 3200"))
    assert found[10] == PEAK
    assert found[50] == pytest.approx(between(1 - (49 - 9) / (100 - 9)))


def test_the_token_lag_follows_a_growing_batch():
    built = schedule(
        "--global-batch-size 6 --rampup-batch-size 2 2 8 --train-samples 99 --lr-warmup-tokens 800"
    )
    consumed = [0, 2, 4, 8, 14, 20]
    assert [built.lr(n) for n in consumed[1:]] == pytest.approx(
        [PEAK * n / 50 for n in consumed[:-1]]
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--lr-warmup-iters 100", "must be shorter"),
        ("--lr-decay-style WSD", "needs --lr-wsd-decay-iters"),
        ("--lr-decay-style infinite-cosine --min-lr 0", "0 < --min-lr < --constant-lr"),
        ("--cooldown-iters 101", "longer than the run"),
    ],
)
def test_impossible_schedules_are_refused(line, message):
    with pytest.raises(UserError, match=message):
        schedule(line)


def test_a_resume_refuses_another_schedule_unless_told_which_wins(caplog):
    saved, changed = saved_by(COSINE), f"{COSINE} --lr 2e-3 --train-iters 200"
    assert rates(schedule(COSINE, saved)) == rates(schedule(COSINE))
    with pytest.raises(UserError, match=r"--lr: 0.001 in the checkpoint, 0.002 now.*200 in.*400"):
        schedule(changed, saved)
    kept = schedule(f"{changed} --use-checkpoint-opt_param-scheduler", saved)
    assert rates(kept) == rates(schedule(COSINE))
    assert "keeps the saved schedule (--lr: 0.001" in caplog.text
    new = schedule(f"{changed} --override-opt_param-scheduler", saved, position=200)
    assert rates(new) == rates(schedule(changed))
    assert "moves the learning rate from 0.0001 to" in caplog.text


def test_a_constant_run_is_extended_with_no_further_flag():
    saved = saved_by("--lr-decay-style constant")
    assert schedule("--lr-decay-style constant --train-iters 900", saved).lr(1000) == PEAK


def test_megatrons_five_keys_are_enough_to_resume():
    line = f"--lr-decay-style {WSD}"
    saved = {key: saved_by(line)[key] for key in MEGATRON_KEYS}
    assert saved["lr_decay_steps"] == 200
    assert rates(schedule(line, saved)) == rates(schedule(line))


@pytest.mark.parametrize("line", [COSINE, "--lr-warmup-fraction 0.1", f"--lr-decay-style {WSD}"])
@pytest.mark.parametrize("step", [40, 100])
def test_a_cool_down_from_any_checkpoint_starts_at_its_rate(line, step):
    original = rates(schedule(line))
    flags = f"{line} --train-iters {step + 4} --cooldown-iters 4 --cooldown-style linear"
    cooled = schedule(flags, saved_by(line))
    expected = original[:step] + [original[step] * share for share in (1, 0.75, 0.5, 0.25, 0)]
    assert rates(cooled, step + 5) == pytest.approx(expected)
    assert schedule(flags, cooled.state()) == cooled  # and it can be resumed in its turn


def test_a_cool_down_hides_no_other_change():
    with pytest.raises(UserError, match="--lr-warmup"):
        schedule(f"{COSINE} --lr-warmup-iters 20 --cooldown-iters 4", saved_by(COSINE))


def test_a_cool_down_ends_at_its_own_rate():
    built = schedule("--lr-decay-style constant --cooldown-iters 4 --cooldown-lr 2e-4")
    assert rates(built, 101)[96::4] == [PEAK, 2e-4]
    assert built.lr(2 * 97) == pytest.approx(6e-4)


@pytest.mark.parametrize("saved", [None, saved_by("--lr-decay-style constant")])
def test_a_cool_down_ends_with_the_run_although_the_schedule_left_out_steps(saved):
    config = resolved(
        f"--min-lr {FLOOR} --lr-decay-style constant --cooldown-iters 4 --cooldown-style linear"
    )
    built = build_schedule(config, 200, saved, position=180, consumed_samples=192)
    assert rates(built, 95)[90:] == pytest.approx([PEAK * n / 4 for n in (4, 3, 2, 1, 0)])
    # One more skipped step, then a resume: the rates stay those of the unbroken run.
    assert build_schedule(config, 200, built.state(), 182, consumed_samples=196) == built


@pytest.mark.parametrize(
    ("flags", "warns"),
    [
        ("--min-lr 0 --train-iters 101 --use-checkpoint-opt_param-scheduler", True),
        ("--min-lr 0 --train-iters 104 --cooldown-iters 4", True),
        ("--min-lr 0 --train-iters 104 --override-opt_param-scheduler", False),
        ("--min-lr 0", False),
    ],
)
def test_training_on_at_a_rate_of_zero_is_warned_of(caplog, flags, warns):
    schedule(f"{COSINE} {flags}", saved_by(f"{COSINE} --min-lr 0"), position=200)
    assert ("learn nothing" in caplog.text) == warns
