"""Which rank is slowest, by how much, and whether it stays slow."""

import logging
import statistics
from collections.abc import Sequence
from typing import Any

from megatron_lite.config.train import TrainConfig
from megatron_lite.runtime.errors import listed

logger = logging.getLogger(__name__)

# A rank is slow if it takes this much longer than its peers, and that is this share of a step.
SLOW_MARGIN, SLOW_SHARE_OF_STEP = 0.2, 0.05
# It stays slow if it is so on this many logged lines in a row, which cover this many steps.
SLOW_LINES, SLOW_STEPS = 3, 20
# Ranks wait for the slowest where gradients are summed, so later spans cannot tell it.
_OWN_WORK = ("data", "forward")


class Stragglers:
    """A rank is compared only with those of its pipeline stage, which have the same work."""

    def __init__(self, config: TrainConfig, hosts: Sequence[str]) -> None:
        self._stages = config.parallel.pipeline_model_parallel_size
        self._logs_every_rank, self._hosts = config.logging.log_straggler, hosts
        self._streaks: dict[int, tuple[int, int]] = {}  # by slow rank: the lines, and their steps

    def summary(
        self, by_rank: Sequence[dict[str, float]], steps: int, step_seconds: float
    ) -> dict[str, Any]:
        """`by_rank` has each rank's seconds per step, by activity, over the last `steps` steps."""
        values: dict[str, Any] = {}
        if self._logs_every_rank:
            values["seconds_by_rank"] = {str(rank): times for rank, times in enumerate(by_rank)}
            for rank, times in enumerate(by_rank):
                spans = ", ".join(f"{name} {1000 * time:.1f} ms" for name, time in times.items())
                logger.info("%s, per step: %s", self._named(rank), spans)
        if len(by_rank) == 1:
            return values
        own = [sum(times.get(name, 0) for name in _OWN_WORK) for times in by_rank]
        each, medians = len(own) // self._stages, []
        for first in range(0, len(own), each):  # The lower median, so that of two it is the other.
            medians += [statistics.median_low(own[first : first + each])] * each
        pairs = zip(own, medians, strict=True)
        margins = [time / median - 1 if median else 0.0 for time, median in pairs]
        slow = {
            rank: margin
            for rank, margin in enumerate(margins)
            if margin >= SLOW_MARGIN
            and own[rank] - medians[rank] >= SLOW_SHARE_OF_STEP * step_seconds
        }
        self._warn_if_lasting(slow, steps)
        slowest = max(range(len(own)), key=lambda rank: (margins[rank], own[rank]))
        return values | {"slowest_rank": slowest, "slowest_rank_margin": margins[slowest]}

    def _warn_if_lasting(self, margins: dict[int, float], steps: int) -> None:
        """Once for each rank, until it has recovered."""
        before, self._streaks, lasting = self._streaks, {}, []
        for rank in sorted(margins, key=lambda rank: -margins[rank]):
            lines, earlier_steps = streak = before.get(rank, (0, 0))
            self._streaks[rank] = (lines + 1, earlier_steps + steps)
            if _is_lasting(*self._streaks[rank]) and not _is_lasting(*streak):
                lasting.append(f"{self._named(rank)} (+{margins[rank]:.0%})")
        if lasting:
            logger.warning(
                "Data loading and forward passes keep taking longer than the median on %s. The "
                "other ranks wait for that. Pass --log-straggler to see every rank's times.",
                listed(lasting, limit=8),
            )

    def _named(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}" if self._hosts else f"rank {rank}"


def _is_lasting(lines: int, steps: int) -> bool:
    return lines >= SLOW_LINES and steps >= SLOW_STEPS
