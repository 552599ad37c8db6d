"""Profiling chosen steps: with the torch profiler, or by marking them for Nsight Systems."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from megatron_lite.config.sections.logging import LoggingConfig
from megatron_lite.runtime.tracer import unused_path

logger = logging.getLogger(__name__)


class Profiler(AbstractContextManager["Profiler"]):
    def __init__(self, config: LoggingConfig, rank: int, save: str | None = None) -> None:
        first, last, ranks = 1, 0, config.profile_ranks
        if config.profile:  # Megatron counts the steps that are done, and profiles every rank.
            first, last = config.profile_step_start + 1, config.profile_step_end
        elif config.profile_steps:
            (first, last), ranks = config.profile_steps, ranks or (0,)
        self._steps = range(first, last + 1) if rank in ranks or not ranks else range(0)
        self._is_nsys = config.profile and not config.use_pytorch_profiler
        beside = Path(config.tensorboard_dir).parent if config.tensorboard_dir else Path(save or "")
        self._folder = Path(config.trace_dir or beside / "torch_profile")
        self._stem = f"rank{rank}.torch-steps{first}-{last}"
        self._running: ExitStack | None = None

    def __exit__(self, *_: object) -> None:
        self._finish()

    def step(self, iteration: int, finish_messages: Callable[[], None]) -> None:
        """Call before each step, with its number counted from 1."""
        if iteration not in self._steps and self._running is not None:
            finish_messages()  # One of gloo's that ended later would write to the freed profile.
            self._finish()
        elif iteration in self._steps and self._running is None:
            self._running = ExitStack()
            profile = _nsys_range() if self._is_nsys else _torch_profile(self._folder, self._stem)
            self._running.enter_context(profile)

    def _finish(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.close()


@contextmanager
def _nsys_range() -> Iterator[None]:
    """What `nsys profile --capture-range=cudaProfilerApi` waits for."""
    import torch

    if not torch.cuda.is_initialized():
        logger.warning("--profile records nothing without a GPU. Add --use-pytorch-profiler.")
        yield
        return
    with torch.cuda.profiler.profile():
        yield


@contextmanager
def _torch_profile(folder: Path, stem: str) -> Iterator[None]:
    import torch.profiler

    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    try:
        path = unused_path(folder, stem)
        profile.export_chrome_trace(str(path))
    except (OSError, RuntimeError) as error:
        logger.warning("The torch profile was not written: %s. Training goes on.", error)
    else:
        logger.info("Wrote the torch profile to %s", path)
