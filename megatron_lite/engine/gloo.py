"""Two habits of gloo's threads that need care. Only Linux lets us see those threads."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PAUSE_SECONDS, MOST_PAUSES = 0.05, 200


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
