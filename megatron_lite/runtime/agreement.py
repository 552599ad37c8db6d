"""Making one rank's mistake in input everybody's, so that none waits for a rank that has left."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from megatron_lite.runtime.errors import Problems

Result = TypeVar("Result")


class Ranks(Protocol):
    def gather_objects(self, value: Result) -> list[Result]: ...


def on_every_rank(ranks: Ranks, action: Callable[[], Result]) -> Result:
    """The action's result; or, on all ranks, one UserError with what went wrong on any."""
    results = []
    own = Problems()
    with own.collect():
        results.append(action())
    by_rank = ranks.gather_objects(own.messages)
    problems = Problems()
    for message in dict.fromkeys(message for messages in by_rank for message in messages):
        affected = [rank for rank, messages in enumerate(by_rank) if message in messages]
        everywhere = len(affected) == len(by_rank) or affected == [0]
        more = f" and {len(affected) - 1} more" if len(affected) > 1 else ""
        problems.add(message if everywhere else f"On rank {affected[0]}{more}: {message}")
    problems.raise_if_any()
    return results[0]
