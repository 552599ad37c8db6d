"""Reasons to save and leave before the end. Any rank may see one; all ranks act on it together."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import psutil

from megatron_lite.config.sections.checkpoint import ExitConfig

if TYPE_CHECKING:
    from megatron_lite.parallel.mesh import Mesh

logger = logging.getLogger(__name__)

UNWIND_SECONDS = 3.0  # after a second Ctrl-C, to close the logs and restore the terminal
_LAUNCHERS = (
    *("deepspeed", "ds", "deepspeed.launcher.launch"),
    *("torchrun", "torch.distributed.run", "start_ranks.py"),
)
_SIGNALLED, _ORPHANED = "a signal", "the launcher has ended"
URGENT_REASONS = (_SIGNALLED, _ORPHANED)  # A kill may follow within seconds.


class StopConditions:
    """Make it as the command starts, and enter it once there is something to save."""

    def __init__(self, config: ExitConfig) -> None:
        self.config = config
        self.reason: str | None = None  # of the latest vote
        self.asked: str | None = None  # a reason that all ranks have agreed on already
        self._started = time.monotonic()
        self._signalled = False
        self._interrupted = False
        self._cleanup = ExitStack()
        # A signal to these kills them without reaching the ranks, which have to notice.
        self._launchers = list(filter(_is_launcher, psutil.Process().parents()[:2]))

    def __enter__(self) -> Self:
        self._cleanup.enter_context(self.noting_signals())
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def noting_signals(self) -> AbstractContextManager[None]:
        return _handling(("SIGTERM", "SIGUSR1", "SIGHUP"), self._note)

    def catching_ctrl_c(self) -> AbstractContextManager[None]:
        """For the steps. Before and after them nothing is unsaved, and Ctrl-C leaves at once."""
        return _handling(("SIGINT",), self._note_ctrl_c)

    def kill_switch_is_set(self) -> bool:
        return bool(self.config.kill_switch_file and Path(self.config.kill_switch_file).exists())

    def vote(self, iteration: int, mesh: "Mesh", *wishes: bool) -> tuple[str | None, list[bool]]:
        """The reason to stop if any rank has one, and whether any has each wish: one all-reduce."""
        interval, minutes = self.config.exit_interval, self.config.exit_duration_in_mins
        elapsed = (time.monotonic() - self._started) / 60
        seen_here = {
            _SIGNALLED: self._signalled,
            _ORPHANED: not all(map(_is_alive, self._launchers)),
            "--exit-interval": interval is not None and iteration % interval == 0,
            "--exit-duration-in-mins": minutes is not None and elapsed >= minutes,
            "--kill-switch-file": mesh.world.rank == 0 and self.kill_switch_is_set(),
        }
        votes = mesh.total([*seen_here.values(), *wishes], mesh.world)
        reasons = (name for name, count in zip(seen_here, votes, strict=False) if count)
        self.reason = next(reasons, self.asked)
        return self.reason, [count > 0 for count in votes[len(seen_here) :]]

    def ask(self, reason: str) -> None:
        self.asked = self.asked or reason
        self.reason = self.reason or reason

    def _note(self, *_: object) -> None:
        self._signalled = True

    def _note_ctrl_c(self, *_: object) -> None:
        if self._interrupted:
            # Unwinding waits for threads, which a stalled disk or network may hold up.
            timer = threading.Timer(UNWIND_SECONDS, os._exit, [128 + signal.SIGINT])
            timer.daemon = True
            timer.start()
            self._cleanup.callback(timer.cancel)
            raise KeyboardInterrupt
        self._signalled = self._interrupted = True
        if logger.isEnabledFor(logging.INFO):
            with suppress(OSError):  # Not through the logger, which may be in the middle of a line.
                os.write(2, b"\nStopping after this step. Press Ctrl-C again to leave unsaved.\n")


@contextmanager
def _handling(names: Iterable[str], handler: Callable[..., None]) -> Iterator[None]:
    with ExitStack() as restore:
        for name in names if threading.current_thread() is threading.main_thread() else ():
            if (number := getattr(signal, name, None)) is None:
                continue
            # nohup and a script's `&` shield a job from its terminal, and that must hold.
            if name not in ("SIGHUP", "SIGINT") or signal.getsignal(number) != signal.SIG_IGN:
                previous = signal.signal(number, handler)
                restore.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield


def _is_launcher(process: psutil.Process) -> bool:
    try:
        return any(Path(word).name in _LAUNCHERS for word in process.cmdline()[:4])
    except psutil.Error:
        return False


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
