"""The order in which one file gives its samples, also across a change of sequence length.

Each epoch shuffles the file's blocks, and reads the samples of a block one after another. What has
been read is then whole blocks and the start of one more, so any length that divides the block can
go on from there. In a run of one length, a block is one sample.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from megatron_lite.data.blend.parts import FilePart
from megatron_lite.data.blend.shuffle import numbers_of, shuffled


class Position(NamedTuple):
    block: int  # the size of those that the file is shuffled in
    epoch: int
    tokens: int  # read in that epoch


@dataclass(frozen=True)
class Windows:
    """A file's endless series of samples of one length, numbered from `first` on."""

    part: FilePart
    shuffle_key: str
    length: int
    block: int  # a multiple of the length
    first: int = 0  # counted from the start of the first epoch

    @property
    def per_epoch(self) -> int:
        return self.part.sample_count(self.length)

    def after(self, position: Position) -> Self:
        """Blocks that the length does not divide cannot go on, and the next epoch starts."""
        start = position.epoch * self.per_epoch
        if position.block % self.length:
            return replace(self, first=start + self.per_epoch)
        read = min(-(-position.tokens // self.length), self.per_epoch)
        return replace(self, block=position.block, first=start + read)

    def position_after(self, count: int) -> Position:
        epoch, place = divmod(self.first + count - 1, self.per_epoch)
        return Position(self.block, epoch, (place + 1) * self.length)

    def offset(self, number: int) -> int:
        """Of that sample's first token in the file."""
        epoch, place = divmod(self.first + number, self.per_epoch)
        block, within = divmod(place * self.length, self.block)
        if block < (blocks := self._whole_blocks):  # The rest of the file ends each epoch.
            block = shuffled(epoch * blocks + block, blocks, self.shuffle_key)
        return self.part.tokens.start + block * self.block + within

    def numbers_with(self, tokens: range, count: int) -> Iterator[int]:
        """Which of the first `count` samples hold any of these tokens, as inputs or as labels."""
        start, blocks = self.part.tokens.start, self._whole_blocks
        low, high = ((token - start - 1) // self.length for token in (tokens.start, tokens.stop))
        epochs = -(-(self.first + count) // self.per_epoch)
        for window in range(max(low, 0), min(high + 1, self.per_epoch)) if tokens else ():
            block, within = divmod(window * self.length, self.block)
            turns = [(epoch, block) for epoch in range(epochs)]
            if block < blocks:
                numbers = numbers_of(block, blocks, self.shuffle_key, epochs * blocks)
                turns = [divmod(number, blocks) for number in numbers]
            for epoch, turn in turns:
                place = (turn * self.block + within) // self.length
                if 0 <= (number := epoch * self.per_epoch + place - self.first) < count:
                    yield number

    @property
    def _whole_blocks(self) -> int:
        return (len(self.part.tokens) - 1) // self.block
