"""metrics.jsonl: one object for each logged step and each evaluation."""

import json
import math
import time
from pathlib import Path
from typing import Any

from megatron_lite.formats.metrics_file import FORMAT_VERSION, METRICS_FILE, read_metrics
from megatron_lite.monitoring.sinks.append import AppendFile
from megatron_lite.monitoring.sinks.entry import LogEntry, Sink


class JsonLinesSink(Sink):
    def __init__(self, folder: Path, start_iteration: int) -> None:
        """Drops what lies after the checkpoint that the run starts from: those steps come again."""
        path, keep_bytes = folder / METRICS_FILE, 0
        # The evaluations of the first step may have been made before the last launch ended.
        self._evaluated: set[tuple[int, str]] = set()
        for row, end in read_metrics(path) if path.exists() else ():
            if row["iteration"] > start_iteration or start_iteration == 0:
                break
            keep_bytes = end
            splits = (split for split in ("valid", "test") if f"{split}_loss" in row)
            self._evaluated.update((row["iteration"], split) for split in splits)
            if row["iteration"] == start_iteration:  # So may the callbacks' lines.
                self._evaluated.update((start_iteration, key) for key in row if "/" in key)
            if "tasks" in row:
                self._evaluated.add((row["iteration"], "valid"))
        self._file = AppendFile(path, keep_bytes)
        with path.open("rb") as file:
            file.seek(max(keep_bytes - 1, 0))
            if file.read() not in (b"", b"\n"):
                self._file.append(b"\n")

    def write(self, entry: LogEntry) -> None:
        if entry.kind == "tick" or (entry.iteration, entry.kind) in self._evaluated:
            return
        is_repeated = all((entry.iteration, key) in self._evaluated for key in entry.extras)
        if entry.kind == "callback" and is_repeated:
            return
        row = {
            "iteration": entry.iteration,
            "time": round(time.time(), 3),
            **entry.values,
            "consumed_samples": entry.consumed_samples,
            "consumed_tokens": entry.consumed_tokens,
            **entry.extras,
            "format_version": FORMAT_VERSION,
        }
        self._file.append(json.dumps(_finite(row)).encode() + b"\n")

    def flush(self) -> None:
        self._file.sync()

    def close(self, failed: bool) -> None:
        self._file.close()


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
