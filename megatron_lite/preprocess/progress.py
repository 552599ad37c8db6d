"""A bar on a terminal, and plain lines in a log."""

import logging
import sys
import time
from typing import Any, Self

from megatron_lite.runtime.errors import counted

logger = logging.getLogger(__name__)
SECONDS_BETWEEN_LINES = 60


def describe_size(documents: int, tokens: int) -> str:
    return f"{counted(documents, 'document')}, {counted(tokens, 'token')}"


class TokenizingProgress:
    def __init__(self, total_bytes: int, log_interval: int | None = None, label: str = "") -> None:
        """`total_bytes` is 0 for a stream. `log_interval` asks for lines by documents."""
        self._total, self._interval, self._label = total_bytes, log_interval, label
        self._bytes = self._documents = self._tokens = self._documents_logged = 0
        self._started = self._time_logged = time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty() and not self._interval and not self._label:
            from rich import console, progress

            self._bar = progress.Progress(console=console.Console(stderr=True), transient=True)
            self._task = self._bar.add_task("tokenizing", total=self._total or None)
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()

    def read(self, size: int) -> None:
        self._bytes += size

    def wrote(self, documents: int, tokens: int) -> None:
        self._documents += documents
        self._tokens += tokens
        now = time.monotonic()
        line = self._label + describe_size(self._documents, self._tokens)
        if self._bar:
            self._bar.update(self._task, completed=self._bytes, description=line)
            return
        if self._interval:
            is_due = self._documents >= self._documents_logged + self._interval
        else:
            is_due = now >= self._time_logged + SECONDS_BETWEEN_LINES
        if is_due:
            if self._total:
                rate = self._bytes / 1e6 / max(now - self._started, 1e-6)
                line += f", {self._bytes / self._total:.0%} of the input at {rate:.1f} MB/s"
            logger.info(line)
            self._documents_logged, self._time_logged = self._documents, now
