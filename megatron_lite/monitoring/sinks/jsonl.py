"""metrics.jsonl: one object for each logged step and each evaluation."""

import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_lite.monitoring.sinks.append import AppendFile
from megatron_lite.monitoring.sinks.entry import LogEntry, Sink
from megatron_lite.runtime.errors import UserError

logger = logging.getLogger(__name__)

FILE_NAME = "metrics.jsonl"
FORMAT_VERSION = 1


def read_rows(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each object, with the offset at which its line ends. Torn lines are passed over."""
    has_warned = False
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict) or not isinstance(row.get("iteration"), int):
                if line.endswith(b"\n") and not has_warned:
                    has_warned = True
                    logger.warning(
                        "%s: passing over line %d and others like it, which hold no step.",
                        path,
                        number,
                    )
                continue
            if row.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
                raise UserError(
                    f"{path}, line {number}: format_version is {row['format_version']}, and this "
                    f"megatron_lite reads version {FORMAT_VERSION}. Upgrade it."
                )
            yield row, file.tell()


class JsonLinesSink(Sink):
    def __init__(self, folder: Path, start_iteration: int) -> None:
        """Drops what lies after the checkpoint that the run starts from: those steps come again."""
        path, keep_bytes = folder / FILE_NAME, 0
        # The evaluations of the first step may have been made before the last launch ended.
        self._evaluated: set[tuple[int, str]] = set()
        for row, end in read_rows(path) if path.exists() else ():
            if row["iteration"] > start_iteration or start_iteration == 0:
                break
            keep_bytes = end
            splits = (split for split in ("valid", "test") if f"{split}_loss" in row)
            self._evaluated.update((row["iteration"], split) for split in splits)
        self._file = AppendFile(path, keep_bytes)
        with path.open("rb") as file:
            file.seek(max(keep_bytes - 1, 0))
            if file.read() not in (b"", b"\n"):
                self._file.append(b"\n")

    def write(self, entry: LogEntry) -> None:
        if entry.kind == "tick" or (entry.iteration, entry.kind) in self._evaluated:
            return
        row = {
            "iteration": entry.iteration,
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
