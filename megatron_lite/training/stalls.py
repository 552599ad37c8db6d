"""Naming the rank that holds the others up.

When a collective times out, NCCL's watchdog aborts the process and no Python code runs. So a thread
on each rank acts earlier: after half of the timeout, a rank that waits starts a roll call in
torch's store. The culprits are the ranks that do not answer, or else those that wait for nobody.
Each rank sends one answer and one rank reads them. While steps advance, nothing is sent.
"""

import faulthandler
import json
import socket
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple, Self, TextIO, TypeVar

import torch.distributed as dist

from megatron_lite.engine.distributed import default_store, hosts_of, is_lost_contact, within
from megatron_lite.engine.flight_recorder import is_waiting, started_collectives
from megatron_lite.formats.launches_file import timestamp
from megatron_lite.parallel.mesh import Group
from megatron_lite.runtime.errors import counted, listed, printable
from megatron_lite.runtime.tracer import PerformanceTracer

# As shares of the timeout: between two looks, in one step before a rank listens for a roll call,
# without progress after that before it starts one, and for an answer.
POLL, QUIET, STALLED, PATIENCE = 0.025, 0.1, 0.4, 0.15
Result = TypeVar("Result")
_MOST_NAMED = 8
_SILENT = "It does not answer, so it is frozen, or its host or the link to it is down."


class Answer(NamedTuple):
    place: str  # the step and the phase
    is_waiting: bool


class StallWatch(AbstractContextManager["StallWatch"]):
    """All ranks enter it together. It adds its verdict to the error of a timeout, as a note."""

    def __init__(self, world: Group, timeout: float, tracer: PerformanceTracer) -> None:
        self.folder: Path | None = None  # for the stacks, once the run has one
        self._world, self._timeout, self._tracer = world, timeout, tracer
        # The store lives on rank 0's host, so that name must be known without it.
        job, self._first_host = world.from_first((uuid.uuid4().hex, socket.gethostname()))
        self._store = dist.PrefixStore(f"megatron_lite/{job}", default_store())
        self._verdict: str | None = None
        self._call, self._has_answered = 0, False
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="stall watch", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._leaving.set()
        if error is None:
            self._thread.join()
        self.explain(error)

    def explain(self, error: BaseException | None) -> None:
        if error and self._verdict and is_lost_contact(error):
            error.__notes__ = [self._verdict]

    def _watch(self) -> None:
        step, activity = self._tracer.step, None
        step_began = last_active = time.monotonic()
        while self._world.size > 1 and not self._leaving.wait(POLL * self._timeout):
            now = time.monotonic()
            if step != self._tracer.step:
                step, step_began, self._verdict = self._tracer.step, now, None
                if self._has_answered:  # That stall has ended by itself.
                    self._call, self._has_answered = self._call + 1, False
            if now - step_began < QUIET * self._timeout:
                continue
            if activity != (latest := (step, self._tracer.spans, started_collectives())):
                activity, last_active, self._verdict = latest, now, None
            is_stalled = now - last_active >= STALLED * self._timeout
            try:
                self._take_part(is_stalled and self._verdict is None and is_waiting())
            except TimeoutError:  # The store is silent, so each rank has to speak for itself.
                if is_stalled and self._verdict is None and self._world.rank > 0:
                    self._write_stacks()
                    culprit = f"Rank 0 on {self._first_host} did not arrive. {_SILENT}"
                    self._announce(f"{culprit} Rank {self._world.rank} waits {self._place()}.")
            except RuntimeError:  # The store has gone down with its rank, and the job is ending.
                return

    def _take_part(self, wants_call: bool) -> None:
        """Start a roll call, answer one, or learn its verdict."""
        store, call = self._store, self._call

        def look() -> tuple[bool, int]:
            return store.check([f"{call}/verdict"]), store.add(f"{call}/callers", wants_call)

        is_over, callers = self._ask(look)
        if callers and not is_over and not self._has_answered:
            line = json.dumps([self._world.rank, self._place(), is_waiting()]) + "\n"
            self._ask(lambda: store.append(f"{call}/answers", line))  # type: ignore[attr-defined]
            self._ask(lambda: store.add(f"{call}/count", 1))
            self._has_answered = True
            self._write_stacks()
            if wants_call and callers == 1:
                self._conclude(call)
        elif is_over:
            if self._has_answered:  # Else it is about an earlier stall, which this rank missed.
                self._verdict = self._ask(lambda: store.get(f"{call}/verdict")).decode() or None
            self._call, self._has_answered = call + 1, False

    def _conclude(self, call: int) -> None:
        store, size, step = self._store, self._world.size, self._tracer.step
        deadline = time.monotonic() + PATIENCE * self._timeout
        while self._ask(lambda: store.add(f"{call}/count", 0)) < size:
            if time.monotonic() > deadline or self._leaving.wait(POLL * self._timeout):
                break
        if step == self._tracer.step and not self._leaving.is_set():
            lines = self._ask(lambda: store.get(f"{call}/answers")).splitlines()
            answers = {rank: Answer(*rest) for rank, *rest in map(json.loads, lines)}
            self._announce(self._ask(lambda: verdict(answers, size, hosts_of)))
        self._ask(lambda: store.set(f"{call}/verdict", self._verdict or ""))

    def _ask(self, question: Callable[[], Result]) -> Result:
        return within(PATIENCE * self._timeout, question)

    def _place(self) -> str:
        step = f"in step {self._tracer.step}" if self._tracer.step else "before the first step"
        return f"{step} (phase: {self._tracer.phase})"

    def _announce(self, text: str) -> None:
        stacks = f" Python stacks are in {self.folder}." if self.folder else ""
        self._verdict = printable(text + stacks)
        with suppress(OSError):  # Not through the logger, which is silent on ranks other than 0.
            print(f"warning: The job has stalled. {self._verdict}", file=sys.stderr, flush=True)
        self._write("verdict.txt", lambda file: print(timestamp(), self._verdict, file=file))

    def _write_stacks(self) -> None:
        rank, place = self._world.rank, self._place()

        def dump(file: TextIO) -> None:
            print(f"{timestamp()} rank {rank} on {socket.gethostname()}, {place}", file=file)
            file.flush()
            faulthandler.dump_traceback(file)

        self._write(f"rank{rank}.txt", dump)

    def _write(self, name: str, write: Callable[[TextIO], None]) -> None:
        def append(folder: Path) -> None:
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("a", encoding="utf-8") as file:
                write(file)

        if (folder := self.folder) is not None:
            with suppress(OSError):  # A disk that hangs may be what stalls the job.
                within(POLL * self._timeout, lambda: append(folder))


def verdict(
    answers: Mapping[int, Answer], size: int, hosts: Callable[[Sequence[int]], list[str]]
) -> str:
    """`answers` is by rank, and `hosts` gives the hosts of some ranks."""
    silent = [rank for rank in range(size) if rank not in answers]
    culprits = silent or [rank for rank in sorted(answers) if not answers[rank].is_waiting]
    places = Counter(answer.place for answer in answers.values() if answer.is_waiting)
    waiting = listed(f"{counted(count, 'rank')} {place}" for place, count in places.most_common())
    if not culprits:
        cause = "Every rank waits for another, so a link or a device may have failed."
        return f"{cause} Waiting: {waiting}."
    first, *others = zip(culprits, hosts(culprits[:_MOST_NAMED]), strict=False)
    text = "Rank {} on {} did not arrive. ".format(*first)
    text += _SILENT if silent else f"It is {answers[first[0]].place}, and waits for no other rank."
    if others:
        names = ", ".join(f"rank {rank} on {host}" for rank, host in others)
        more = len(culprits) - _MOST_NAMED
        text += f" Also missing: {names}{f' and {more:,} more' * (more > 0)}."
    return f"{text} Waiting: {waiting or 'none'}."
