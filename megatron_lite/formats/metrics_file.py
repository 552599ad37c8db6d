"""Reading metrics.jsonl, which has one object for each logged step and each evaluation."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_lite.runtime.errors import UserError

logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"
FORMAT_VERSION = 1


def read_metrics(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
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
                        f"{path}: passing over line {number} and others like it, "
                        "which hold no step."
                    )
                continue
            if row.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
                raise UserError(
                    f"{path}, line {number}: format_version is {row['format_version']}, and this "
                    f"megatron_lite reads version {FORMAT_VERSION}. Upgrade it."
                )
            yield row, file.tell()
