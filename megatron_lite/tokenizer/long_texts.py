"""Encoding a long text in stretches, with the ids that it has as a whole.

The libraries take 50 to 200 bytes of memory for each character of a call. So a stretch is encoded
after some context from the stretch before, whose ids are then dropped. That is right if the
context alone ends in the same tokens as the stretch before, and keeps its tokens when the new
stretch follows: then no token spans the cut, and neither side has swayed the other.
"""

import bisect
import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

STRETCH, CONTEXT = 1 << 16, 1 << 10  # characters
_END_OF_WORD = re.compile(r"(?<=[^\W\d])\W")
_TRIES, _TAIL = 24, 4

Encode = Callable[[list[str]], list[np.ndarray]]


def encode_long(encode: Encode, text: str) -> np.ndarray:
    done: list[tuple[int, np.ndarray]] = []  # each stretch's start and ids
    cuts, start = [*_cuts(encode, text), len(text)], 0
    while start < len(text):
        stop = cuts[bisect.bisect_right(cuts, start)]
        while (ids := _after_context(encode, text, start, stop, done)) is None:
            start, _ = done.pop()  # The cut does not hold, so the two stretches become one.
            # Doubling keeps the time linear where no cut holds.
            stop = cuts[min(bisect.bisect_left(cuts, 2 * stop - start), len(cuts) - 1)]
        done.append((start, ids))
        start = stop
    return np.concatenate([ids for _, ids in done])


def _after_context(
    encode: Encode, text: str, start: int, stop: int, done: list[tuple[int, np.ndarray]]
) -> np.ndarray | None:
    if not done:
        return encode([text[:stop]])[0]
    context, ids = encode([text[start - CONTEXT : start], text[start - CONTEXT : stop]])
    ends_alike = np.array_equal(done[-1][1][-_TAIL:], context[-_TAIL:])
    return ids[len(context) :] if ends_alike and _starts_with(ids, context) else None


def _cuts(encode: Encode, text: str) -> Iterator[int]:
    """About one for each stretch, where a look at the text nearby finds no token across."""
    for near in range(STRETCH, len(text) - 2 * CONTEXT, STRETCH):
        ends = (end.start() for end in _END_OF_WORD.finditer(text, near, near + CONTEXT))
        for place in itertools.islice(itertools.chain(ends, itertools.count(near)), _TRIES):
            nearby = text[place - CONTEXT : place + CONTEXT]
            if _starts_with(*encode([nearby, nearby[:CONTEXT]])):
                yield place
                break


def _starts_with(ids: np.ndarray, start: np.ndarray) -> bool:
    return np.array_equal(ids[: len(start)], start)
