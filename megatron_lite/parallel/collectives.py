"""Collectives on activations [batch, seq, ...], in the functional form that torch.compile keeps
inside a graph. Each starts at once and returns the function that waits for its result, so that a
product can run in between.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.parallel.mesh import Group

Pending = Callable[[], Tensor]
_ops = torch.ops._c10d_functional


class Ranks(NamedTuple):
    """A `Group` as constants that a graph can hold."""

    rank: int = 0
    size: int = 1
    name: str = ""


def ranks_of(group: Group) -> Ranks:
    if group.size == 1:
        return Ranks()
    return Ranks(group.rank, group.size, group.process_group.group_name)


def identity(tensor: Tensor, ranks: Ranks) -> Pending:
    return lambda: tensor.view_as(tensor)


def all_reduce(tensor: Tensor, ranks: Ranks) -> Pending:
    total = _ops.all_reduce(tensor.contiguous(), "sum", ranks.name)
    return lambda: _ops.wait_tensor(total)


def all_gather(tensor: Tensor, ranks: Ranks) -> Pending:
    """The ranks' parts of the sequence, joined."""
    parts = _ops.all_gather_into_tensor(tensor.contiguous(), ranks.size, ranks.name)
    return lambda: _joined(_ops.wait_tensor(parts).unflatten(0, (ranks.size, -1)), 1)


def reduce_scatter(tensor: Tensor, ranks: Ranks) -> Pending:
    """This rank's part of the sequence of the ranks' sum."""
    parts = _parts(tensor, 1, ranks)
    if tensor.is_cpu:  # gloo's reduce-scatter is an all-reduce, which sends twice as much.
        received = _all_to_all(parts, ranks)
        return lambda: _ops.wait_tensor(received).sum(dim=0)
    total = _ops.reduce_scatter_tensor(parts.flatten(0, 1), "sum", ranks.size, ranks.name)
    return lambda: _ops.wait_tensor(total)


def scatter_heads(tensor: Tensor, ranks: Ranks) -> Pending:
    """[batch, own seq, heads, ...] -> [batch, seq, own heads, ...]."""
    received = _all_to_all(_parts(tensor, 2, ranks), ranks)
    return lambda: _joined(_ops.wait_tensor(received), 1)


def gather_heads(tensor: Tensor, ranks: Ranks) -> Pending:
    """[batch, seq, own heads, ...] -> [batch, own seq, heads, ...]."""
    received = _all_to_all(_parts(tensor, 1, ranks), ranks)
    return lambda: _joined(_ops.wait_tensor(received), 2)


def _parts(tensor: Tensor, dimension: int, ranks: Ranks) -> Tensor:
    """One for each rank, stacked."""
    return tensor.unflatten(dimension, (ranks.size, -1)).movedim(dimension, 0).contiguous()


def _joined(parts: Tensor, dimension: int) -> Tensor:
    return parts.movedim(0, dimension).flatten(dimension, dimension + 1)


def _all_to_all(parts: Tensor, ranks: Ranks) -> Tensor:
    return _ops.all_to_all_single(parts, [1] * ranks.size, [1] * ranks.size, ranks.name)


_BY_NAME = {
    collective.__name__: collective
    for collective in (
        identity,
        all_reduce,
        all_gather,
        reduce_scatter,
        scatter_heads,
        gather_heads,
    )
}


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, forward: str, backward: str, *ranks: Any) -> Tensor:
        context.collective, context.ranks = backward, ranks
        return _BY_NAME[forward](tensor, Ranks(*ranks))()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _BY_NAME[context.collective](gradient, Ranks(*context.ranks))(), *[None] * 5


def exchange(tensor: Tensor, ranks: Ranks, *, forward: str, backward: str) -> Tensor:
    """One of the collectives above, by name, and another for its gradient."""
    return tensor if ranks.size == 1 else _Exchange.apply(tensor, forward, backward, *ranks)
