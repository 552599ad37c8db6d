"""The order of a rank's passes under 1F1B, interleaved or not, as in Megatron. Needs no torch."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple


class Pass(NamedTuple):
    is_forward: bool
    chunk: int
    micro_batch: int


@dataclass(frozen=True)
class PipelineOrder:
    ranks: int
    chunks: int
    micro_batches: int
    group_size: int | None = None  # micro-batches that cross a chunk together; default: `ranks`

    def groups(self) -> list[int]:
        """A last group with fewer micro-batches than ranks would stall, so the others absorb it."""
        size = self.group_size or self.ranks
        count, rest = divmod(self.micro_batches, size)
        if rest >= self.ranks or not count:
            return [size] * count + [rest]
        return [(self.micro_batches + index) // count for index in reversed(range(count))]

    def warm_up(self, rank: int) -> int:
        """The forward passes after which forward and backward passes alternate."""
        later = self.ranks - 1 - rank
        wanted = later if self.chunks == 1 else 2 * later + (self.chunks - 1) * self.groups()[0]
        return min(wanted, self.chunks * self.micro_batches)

    def passes(self, rank: int) -> list[Pass]:
        forward = [
            Pass(True, chunk, micro_batch)
            for bounds in itertools.pairwise(itertools.accumulate(self.groups(), initial=0))
            for chunk in range(self.chunks)
            for micro_batch in range(*bounds)
        ]
        backward = [Pass(False, self.chunks - 1 - chunk, index) for _, chunk, index in forward]
        ahead = self.warm_up(rank)
        steady = itertools.chain(*zip(forward[ahead:], backward, strict=False))
        return [*forward[:ahead], *steady, *backward[len(forward) - ahead :]]
