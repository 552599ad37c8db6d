"""From each sample's verdict to a benchmark's scores."""

import math
from collections.abc import Iterable, Mapping
from statistics import fmean

from megatron_lite.runtime.errors import UserError


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    draws = math.comb(samples, k)
    return (draws - math.comb(samples - right, k)) / draws


def mean_pass_at_k(verdicts: Iterable[list[bool]], k: int) -> float:
    """Each problem counts once, however many samples it has."""
    return fmean(pass_at_k(len(passed), sum(passed), k) for passed in verdicts)


def check_enough_samples(counts: Mapping[str, int], k: int) -> None:
    task_id = min(counts, key=counts.__getitem__)
    if counts[task_id] < k:
        raise UserError(
            f"pass@{k} needs at least {k} samples of every problem, and task {task_id} has "
            f"{counts[task_id]}. Lower --k, or generate more samples."
        )
