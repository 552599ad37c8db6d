"""Timing jobs against each other on a machine whose speed drifts.

On a CPU the jobs take short turns, while the others are paused. So a slow spell of a shared machine
falls on all of them. On a GPU, whose memory they could not share, each runs to its end alone.
"""

import json
import math
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import runs

POLL_SECONDS = 0.02
TURNS_IN_A_STEP = 16


@dataclass
class Job:
    command: Sequence[Any]
    log: Path  # to which it adds a line of JSON after each step
    ranks: int = 1
    environment: Mapping[str, str] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)  # of each step

    def lines(self) -> list[dict[str, Any]]:
        text = self.log.read_text() if self.log.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    @property
    def has_new_step(self) -> bool:
        return self.log.exists() and self.log.read_bytes().count(b"\n") > len(self.seconds)

    def steady_seconds(self) -> float:
        """The mean of all steps but the first, which compiles and allocates."""
        return sum(self.seconds[1:]) / len(self.seconds[1:])


def training_job(arguments: Sequence[str], run: Path, **options: Any) -> Job:
    return Job([*runs.TRAIN, *arguments, "--save", run], run / "metrics.jsonl", **options)


def take_turns(jobs: Sequence[Job], steps: int) -> None:
    import torch

    for together in [[job] for job in jobs] if torch.accelerator.is_available() else [jobs]:
        with ExitStack() as stack:
            started = []
            for job in together:
                ranks = stack.enter_context(runs.Ranks(job.command, job.ranks, job.environment))
                job.seconds.append(_turn(job, ranks, math.inf))
                started.append((job, ranks))
            for _ in range(1, steps):
                _step_together(started)


def _step_together(started: list[tuple[Job, runs.Ranks]]) -> None:
    """Each job's turn is the same share of its last step, so that they end at about one time."""
    if len(started) > 1 and any(job.has_new_step for job, _ in started):
        sys.exit("A job ran out of turn: the shell woke it, as `fg` does. Run the benchmark again.")
    spent = [0.0] * len(started)
    while not all(job.has_new_step for job, _ in started):
        for index, (job, ranks) in enumerate(started):
            if not job.has_new_step:
                longest = job.seconds[-1] / TURNS_IN_A_STEP if len(started) > 1 else math.inf
                spent[index] += _turn(job, ranks, longest)
    for (job, _), seconds in zip(started, spent, strict=True):
        job.seconds.append(seconds)


def _turn(job: Job, ranks: runs.Ranks, longest: float) -> float:
    start = time.perf_counter()
    ranks.send(signal.SIGCONT)
    while not job.has_new_step and time.perf_counter() - start < longest:
        ranks.exit_if_failed()
        time.sleep(POLL_SECONDS)
    ranks.send(signal.SIGSTOP)
    return time.perf_counter() - start
