"""The torch profiler, switched on for the steps of --profile-steps."""

import logging
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from megatron_lite.config.sections.logging import LoggingConfig
from megatron_lite.runtime.tracer import unused_path

logger = logging.getLogger(__name__)


class TorchProfiler(AbstractContextManager["TorchProfiler"]):
    def __init__(self, config: LoggingConfig, rank: int) -> None:
        chosen = config.profile_steps and rank in config.profile_ranks
        first, last = config.profile_steps if chosen else (1, 0)
        self._steps = range(first, last + 1)
        self._folder = Path(config.trace_dir or ".")
        self._stem = f"rank{rank}.torch-steps{first}-{last}"
        self._profile: Any = None

    def __exit__(self, *_: object) -> None:
        self._finish()

    def step(self, iteration: int) -> None:
        """Call before each step, with its number counted from 1."""
        if iteration not in self._steps:
            self._finish()
        elif self._profile is None:
            import torch.profiler

            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()

    def _finish(self) -> None:
        if self._profile is None:
            return
        profile, self._profile = self._profile, None
        profile.stop()
        try:
            path = unused_path(self._folder, self._stem)
            profile.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:
            logger.warning("The torch profile was not written: %s. Training goes on.", error)
        else:
            logger.info("Wrote the torch profile to %s", path)
