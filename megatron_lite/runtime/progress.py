"""Signs of life from a phase that takes minutes on a large model."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
INTERVAL_SECONDS = 15


def with_progress(items: Sequence[Item], phase: str, size: Callable[[Item], int]) -> Iterator[Item]:
    """The items, with a line in the log at intervals. A quick phase logs nothing."""
    done, total = 0, sum(map(size, items))
    started = logged = time.monotonic()
    for item in items:
        yield item
        done += size(item)
        if (now := time.monotonic()) - logged >= INTERVAL_SECONDS and done < total:
            logger.info("%s: %d%% after %.0f s", phase, 100 * done // total, now - started)
            logged = now
