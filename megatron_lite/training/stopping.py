"""Reasons to save and leave before the end. Any rank may see one; all ranks act on it together."""

import signal
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import psutil

from megatron_lite.config.checkpoint import ExitConfig

if TYPE_CHECKING:
    from megatron_lite.parallel.mesh import Mesh

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_LAUNCHERS = ("deepspeed", "ds", "deepspeed.launcher.launch", "torchrun", "torch.distributed.run")
_SIGNALLED, _ORPHANED = "a signal", "the launcher has ended"
URGENT_REASONS = (_SIGNALLED, _ORPHANED)  # A kill may follow within seconds.


class StopConditions:
    """Make it as the command starts, and enter it once there is something to save."""

    def __init__(self, config: ExitConfig) -> None:
        self.config = config
        self._started = time.monotonic()
        self._signalled = False
        self._handlers: dict[int, Any] = {}
        # A signal to these kills them without reaching the ranks, which have to notice.
        self._launchers = list(filter(_is_launcher, psutil.Process().parents()[:2]))

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def kill_switch_is_set(self) -> bool:
        return bool(self.config.kill_switch_file and Path(self.config.kill_switch_file).exists())

    def reason(self, iteration: int, mesh: "Mesh") -> str | None:
        interval, minutes = self.config.exit_interval, self.config.exit_duration_in_mins
        elapsed = (time.monotonic() - self._started) / 60
        seen_here = {
            _SIGNALLED: self._signalled,
            _ORPHANED: not all(map(_is_alive, self._launchers)),
            "--exit-interval": interval is not None and iteration % interval == 0,
            "--exit-duration-in-mins": minutes is not None and elapsed >= minutes,
            "--kill-switch-file": mesh.world.rank == 0 and self.kill_switch_is_set(),
        }
        votes = mesh.total(list(seen_here.values()), mesh.world)
        return next((name for name, count in zip(seen_here, votes, strict=True) if count), None)

    def _note(self, *_: object) -> None:
        self._signalled = True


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
