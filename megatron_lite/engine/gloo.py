"""What gloo needs: two leaner collectives, and care for its threads, which only Linux shows."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from megatron_lite.parallel.mesh import Group

PAUSE_SECONDS, MOST_PAUSES = 0.05, 200


def reduce_scatter_in_place(flat: Tensor, ranks: Group) -> Callable[[], None]:
    """gloo's own copies the whole tensor and all-reduces it, which sends twice as much."""
    runs = flat.view(ranks.size, -1)
    received = runs.new_empty(ranks.size - 1, runs.shape[1]).unbind()
    wait = _swap([runs[peer] for peer in _peers(ranks)], received, ranks)

    def add_up() -> None:
        wait()
        for run in received:
            runs[ranks.rank].add_(run)

    return add_up


def all_gather_in_place(flat: Tensor, ranks: Group) -> Callable[[], None]:
    """gloo's own receives into a temporary copy."""
    runs, peers = flat.view(ranks.size, -1), _peers(ranks)
    return _swap([runs[ranks.rank]] * len(peers), [runs[peer] for peer in peers], ranks)


def _peers(ranks: Group) -> list[int]:
    return [(ranks.rank + step) % ranks.size for step in range(1, ranks.size)]


def _swap(sent: Sequence[Tensor], received: Sequence[Tensor], ranks: Group) -> Callable[[], None]:
    """Start one message to each peer and one from it. Call the result once, to wait for them."""
    works: list = []
    for peer, outgoing, incoming in zip(_peers(ranks), sent, received, strict=True):
        works.append(dist.irecv(incoming, group=ranks.process_group, group_src=peer))
        works.append(dist.isend(outgoing, group=ranks.process_group, group_dst=peer))

    def wait() -> None:
        for work in works:
            work.wait()

    return wait


def calm_polling_threads() -> None:
    """Keep them from interrupting a rank as they wake.

    They would spin on a lock that the interrupted thread holds. With every core in use, that
    doubles the time of a small all-reduce.
    """
    if sys.platform == "linux":
        for thread, _ in threads_named("gloo_tcp_loop"):
            with suppress(OSError):  # It ended, or a sandbox forbids this; only speed is lost.
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


def wait_for_idle_workers() -> None:
    """Call before Python exits. A worker frees a collective's tensors after reporting it done, and
    aborts the process if it then finds the interpreter gone."""
    for _ in range(MOST_PAUSES):
        before = _worker_activity()
        time.sleep(PAUSE_SECONDS)  # which also lets go of the interpreter's lock
        if _worker_activity() == before and not any("(running)" in line for line in before):
            return


def _worker_activity() -> list[str]:
    lines = (line for _, status in threads_named("pt_gloo_runloop") for line in status.splitlines())
    return [line for line in lines if line.startswith("State:") or "ctxt_switches:" in line]


def threads_named(name: str) -> Iterator[tuple[int, str]]:
    """The id and status text of each such thread of this process."""
    for task in Path("/proc/self/task").glob("*"):
        try:
            status = (task / "status").read_text()
        except OSError:  # It has just ended.
            continue
        if status.startswith(f"Name:\t{name}"):
            yield int(task.name), status
