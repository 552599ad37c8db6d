"""Where the time goes: totals for the log, and a trace that opens in Perfetto."""

import json
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

logger = logging.getLogger(__name__)


class PerformanceTracer(AbstractContextManager["PerformanceTracer"]):
    """Times named spans, from any thread.

    With a `trace_dir` it also writes them, in Chrome's trace format, to `rank<N>.trace.json`.
    Events are streamed and that format needs no closing bracket, so a killed job's trace opens too.
    """

    def __init__(self, trace_dir: Path | str | None = None, rank: int = 0) -> None:
        # Where the thread that made the tracer is, for the report on a job that stalls.
        self.step, self.phase, self.spans = 0, "start-up", 0
        self._rank, self._owner = rank, threading.get_ident()
        self._open: list[str] = []
        self._lock = threading.Lock()
        self._seconds: dict[str, float] = defaultdict(float)
        self._named_threads: set[int] = set()
        # Spans are timed on the monotonic clock and placed on the wall clock, which ranks share.
        self._wall_offset = time.time_ns() - time.perf_counter_ns()
        self._file: IO[str] | None = None
        if trace_dir is not None:
            self._file = unused_path(Path(trace_dir), f"rank{rank}").open("x", encoding="utf-8")
            name = {"name": "process_name", "ph": "M", "args": {"name": f"rank {rank}"}}
            self._file.write("[" + json.dumps(name | {"pid": rank}))

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._write("]\n")
            self._close()

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        if is_owner := threading.get_ident() == self._owner:
            self._open.append(name)
            self.phase, self.spans = name, self.spans + 1
        start = time.perf_counter_ns()
        try:
            yield
        finally:
            if is_owner:
                self._open.pop()
                self.phase = self._open[-1] if self._open else f"after {name}"
            elapsed = time.perf_counter_ns() - start
            with self._lock:
                self._seconds[name] += elapsed / 1e9
                if self._file:
                    self._add_span(name, start + self._wall_offset, elapsed)

    def take_seconds(self) -> dict[str, float]:
        """Seconds spent under each name since the last call."""
        with self._lock:
            seconds, self._seconds = dict(self._seconds), defaultdict(float)
        return seconds

    def _add_span(self, name: str, start_ns: int, elapsed_ns: int) -> None:
        thread = threading.get_native_id()
        events: list[dict[str, Any]] = []
        if thread not in self._named_threads:
            self._named_threads.add(thread)
            label = {"name": threading.current_thread().name}
            events.append({"name": "thread_name", "ph": "M", "args": label})
        # Both ends are rounded the same way, so that an inner span never outlasts its outer one.
        start, end = start_ns // 1000, (start_ns + elapsed_ns) // 1000
        events.append({"name": name, "ph": "X", "ts": start, "dur": end - start})
        for event in events:
            self._write(",\n" + json.dumps(event | {"pid": self._rank, "tid": thread}))

    def _write(self, text: str) -> None:
        try:
            if self._file:
                self._file.write(text)
                self._file.flush()
        except OSError as error:
            logger.warning(
                "The trace of rank %d ends here: %s. Training goes on.", self._rank, error
            )
            self._close()

    def _close(self) -> None:
        if self._file:
            with suppress(OSError):  # Only what `_write` has already reported is left to flush.
                self._file.close()
        self._file = None


def unused_path(folder: Path, stem: str) -> Path:
    """`<stem>.trace.json` in `folder`, numbered where an earlier launch left one."""
    folder.mkdir(parents=True, exist_ok=True)
    path, launch = folder / f"{stem}.trace.json", 1
    while path.exists():
        launch += 1
        path = folder / f"{stem}.launch{launch}.trace.json"
    return path
