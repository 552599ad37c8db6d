"""How a rank's activations are split, and the ways between their three forms.

1. Own tokens, between blocks: [batch, own seq, width]. Context ranks each have a run of the
   sequence. Sequence parallelism cuts that run again among the tensor ranks, which otherwise all
   have the whole of it.
2. Own columns, between a column-parallel and a row-parallel layer: the context rank's run of the
   sequence, and the tensor rank's heads or inner width.
3. Own heads, where tokens meet: the whole sequence, and a context rank's share of those heads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_lite.parallel.collectives import Ranks, exchange

_ALONE = Ranks()


@dataclass(frozen=True)
class Split:
    """On one device, every method returns what it is given."""

    tensor: Ranks = _ALONE
    context: Ranks = _ALONE
    sequence: Ranks = _ALONE  # the tensor ranks, under sequence parallelism

    @property
    def parts(self) -> int:
        """Into how many runs of own tokens a row is cut."""
        return self.context.size * self.sequence.size

    @property
    def part(self) -> int:
        return self.context.rank * self.sequence.size + self.sequence.rank

    @property
    def seed_offset(self) -> int | None:
        """Where the tensor ranks share a random stream, what sets apart the masks of own heads."""
        return self.tensor.rank if self.tensor.size > self.sequence.size else None

    def own_tokens(self, rows: Tensor) -> Tensor:
        """Of [batch, seq, ...], which every rank has in full."""
        return _own(rows, 1, self.part, self.parts)

    def all_tokens(self, own: Tensor) -> Tensor:
        """The inverse. Each rank may use the result in its own way, so gradients are summed."""
        own = exchange(own, self.sequence, forward="all_gather", backward="reduce_scatter")
        return exchange(own, self.context, forward="all_gather", backward="reduce_scatter")

    def context_tokens(self, rows: Tensor) -> Tensor:
        """Like `own_tokens`, for the run that this context rank's tensor ranks have together."""
        return _own(rows, 1, self.context.rank, self.context.size)

    def copy_to_tensor_parallel(self, own: Tensor) -> Tensor:
        """From own tokens, for use with own columns. The gradient is the tensor ranks' sum."""
        if self.sequence.size > 1:
            return exchange(own, self.sequence, forward="all_gather", backward="reduce_scatter")
        return self.sum_gradient(own)

    def reduce_from_tensor_parallel(self, partial: Tensor) -> Tensor:
        """Own tokens of the sum of the tensor ranks' partial results."""
        if self.sequence.size > 1:
            return exchange(partial, self.sequence, forward="reduce_scatter", backward="all_gather")
        return exchange(partial, self.tensor, forward="all_reduce", backward="identity")

    def sum_gradient(self, shared: Tensor) -> Tensor:
        """For what all tensor ranks have, and each uses for its own part of the work."""
        return exchange(shared, self.tensor, forward="identity", backward="all_reduce")

    def sum_over_columns(self, partial: Tensor) -> Tensor:
        """The tensor ranks' sum, for further use with own columns, such as a norm's statistics."""
        return exchange(partial, self.tensor, forward="all_reduce", backward="all_reduce")

    def sum_of_loss_term(self, own: Tensor) -> Tensor:
        """A sum over own tokens, made the same on all tensor ranks."""
        return exchange(own, self.sequence, forward="all_reduce", backward="identity")

    def sum_over_sequence(self, counts: Tensor) -> Tensor:
        """A statistic of own tokens as that of their whole rows. It has no gradient."""
        counts = self.sum_of_loss_term(counts.detach())
        return exchange(counts, self.context, forward="all_reduce", backward="identity")

    def scatter_heads(self, heads: Tensor) -> Tensor:
        """Own columns [batch, own seq, heads, ...] -> [batch, seq, own heads, ...]."""
        heads = self._enough(heads, 2)
        return exchange(heads, self.context, forward="scatter_heads", backward="gather_heads")

    def scatter_together(self, *several: Tensor) -> Sequence[Tensor]:
        """`scatter_heads` of tensors with one head size, in a single all-to-all."""
        if self.context.size == 1:
            return several
        by_rank = [self._enough(each, 2).unflatten(2, (self.context.size, -1)) for each in several]
        joined = self.scatter_heads(torch.cat(by_rank, dim=3).flatten(2, 3))
        return joined.split([each.shape[3] for each in by_rank], dim=2)

    def gather_heads(self, heads: Tensor) -> Tensor:
        """[batch, seq, own heads, ...] -> own columns [batch, own seq, heads, ...]."""
        return exchange(heads, self.context, forward="gather_heads", backward="scatter_heads")

    def own_heads(self, weight: Tensor) -> Tensor:
        """Of a weight [heads, ...], the part for the heads that `scatter_heads` gives."""
        return _own(self._enough(weight, 0), 0, self.context.rank, self.context.size)

    def _enough(self, heads: Tensor, dimension: int) -> Tensor:
        """GQA's key heads may be too few to divide. Each then goes to several ranks."""
        if self.context.size == 1:
            return heads
        copies = self.context.size // math.gcd(int(heads.shape[dimension]), self.context.size)
        return heads if copies == 1 else heads.repeat_interleave(copies, dimension)


class WholeSequence(Split):
    """Between `all_tokens` and `own_tokens` under sequence parallelism. Here each tensor rank has
    only a part of every gradient, and `all_tokens` adds the parts up.
    """

    def copy_to_tensor_parallel(self, own: Tensor) -> Tensor:
        return own

    def reduce_from_tensor_parallel(self, partial: Tensor) -> Tensor:
        return self.sum_over_columns(partial)


def _own(values: Tensor, dimension: int, part: int, parts: int) -> Tensor:
    return (
        values if parts == 1 else values.unflatten(dimension, (parts, -1)).select(dimension, part)
    )


class SplitModule(nn.Module):
    """A module that is right on a part of the sequence: it treats each token alone, or lets tokens
    meet only between `scatter_heads` and `gather_heads`. Parallelism sets its `split` from outside.
    """

    split = Split()
