"""A checkpoint's index: which part holds which elements of a tensor, and the tensor's checksums."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from megatron_lite.formats.tensor_files.stored import raw_bytes
from megatron_lite.runtime.boxes import (
    Box,
    as_matrix,
    boxes_of_run,
    overlap,
    relative,
    shape_of,
    size_of,
)
from megatron_lite.runtime.seeds import random_bits

if TYPE_CHECKING:
    from torch import Tensor

MODULUS = 2**64  # of checksums
_ROW_SEED, _COLUMN_SEED = 1, 2


class Run(NamedTuple):
    """Consecutive elements of a flattened box of a tensor, which is how ZeRO holds them."""

    piece: Box
    start: int
    stop: int

    def boxes(self) -> Iterator[tuple[slice, Box]]:
        """The boxes that it fills, and where each lies in the run."""
        for position, box in boxes_of_run(*self):
            yield slice(position - self.start, position - self.start + size_of(box)), box


class Series(NamedTuple):
    """Runs of one length that lie end to end, in evenly spaced parts.

    ZeRO-3 gives each rank a run of each tensor. As a series, they take one entry of the index.
    """

    corner: Sequence[int]  # of the piece
    shape: Sequence[int]  # of the piece
    start: int
    length: int
    part: int
    runs: int = 1
    part_step: int = 0

    @classmethod
    def of(cls, run: Run, part: int) -> "Series":
        corner, shape = [side.start for side in run.piece], list(shape_of(run.piece))
        return cls(corner, shape, run.start, run.stop - run.start, part)

    def touching(self, box: Box) -> Iterator[tuple[int, Run]]:
        """The parts whose runs reach between the box's first and last element, and those runs."""
        piece = tuple(range(c, c + n) for c, n in zip(self.corner, self.shape, strict=True))
        wanted = relative(overlap(box, piece), piece)
        if not size_of(wanted):
            return
        first = last = 0
        for side, length in zip(wanted, self.shape, strict=True):
            first, last = first * length + side[0], last * length + side[-1]
        numbers = range((first - self.start) // self.length, (last - self.start) // self.length + 1)
        for number in overlap((numbers,), (range(self.runs),))[0]:
            start = self.start + number * self.length
            yield self.part + number * self.part_step, Run(piece, start, start + self.length)


def joined(singles: list[Series]) -> list[Series]:
    """The same runs in as few series as their order allows."""
    series: list[Series] = []
    for single in sorted(singles):
        if series:
            last = series[-1]
            step = last.part_step if last.runs > 1 else single.part - last.part
            start, part = last.start + last.runs * last.length, last.part + last.runs * step
            if single == Series(last.corner, last.shape, start, last.length, part):
                series[-1] = last._replace(runs=last.runs + 1, part_step=step)
                continue
        series.append(single)
    return series


def checksum(values: "Tensor", box: Box, shape: Sequence[int]) -> int:
    """A box's share of its tensor's checksum. The shares add up, however the tensor is cut.

    So ranks can check all that they load without reading a byte more. Each element's bits are
    multiplied by an odd random number for its row and one for its column. A change to one element
    therefore always shows, and so does a misplaced element, but for a chance of about 2^-32.
    """
    if not math.prod(values.shape):
        return 0
    rows, columns = as_matrix(box, shape)
    bits = np.frombuffer(raw_bytes(values), f"<u{values.itemsize}").reshape(len(rows), -1)
    by_column = random_bits(_COLUMN_SEED, np.arange(columns.start, columns.stop)) | 1
    return int(np.einsum("rc,c->r", bits, by_column) @ (random_bits(_ROW_SEED, rows) | 1))
