"""Boxes: the rectangular parts of a tensor that ranks draw, read and write. Needs no torch."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Box = tuple[range, ...]  # the indices that it takes in each dimension of the unsharded tensor


def full_box(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def size_of(box: Box) -> int:
    return math.prod(map(len, box))


def overlap(first: Box, second: Box) -> Box:
    """It may be empty."""
    pairs = zip(first, second, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def relative(box: Box, outer: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    pairs = zip(box, outer, strict=True)
    return tuple(range(a.start - b.start, a.stop - b.start) for a, b in pairs)


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(side.start, side.stop) for side in box)


def boxes_of_run(piece: Box, start: int, stop: int) -> Iterator[tuple[int, Box]]:
    """The boxes, two for each dimension at most, that elements `start` to `stop` of `piece` fill.

    Each is contiguous in the flattened piece, and comes with its position there.
    """
    if start >= stop:
        return
    if not piece:
        yield 0, ()
        return
    rows, width = piece[0], size_of(piece[1:])
    while start < stop:
        row, column = divmod(start, width)
        if column == 0 and (count := (stop - start) // width):
            yield start, (rows[row : row + count], *piece[1:])
            start += count * width
        else:
            end = min(width, stop - row * width)
            for position, inner in boxes_of_run(piece[1:], column, end):
                yield row * width + position, (rows[row : row + 1], *inner)
            start = row * width + end


def flat_indices(box: Box, shape: Sequence[int]) -> NDArray[np.int64]:
    """Where the elements of `box` are in a flattened tensor of that shape."""
    indices = np.zeros(1, np.int64)
    for side, length in zip(box, shape, strict=True):
        indices = (indices[:, None] * length + np.arange(side.start, side.stop)).ravel()
    return indices


def as_matrix(box: Box, shape: Sequence[int]) -> tuple[NDArray[np.int64], range]:
    """The rows and columns of `box`, in the tensor flattened to [all but the last, the last]."""
    return flat_indices(box[:-1], shape[:-1]), box[-1] if box else range(1)
