"""Tensor parallelism's two operations, and the cutting and joining of weights."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import _functional_collectives as collectives

from megatron_lite.parallel.mesh import Group


def _summed(tensor: Tensor, group_name: str) -> Tensor:
    # The functional form is one that torch.compile can keep inside a graph.
    return collectives.wait_tensor(torch.ops._c10d_functional.all_reduce(tensor, "sum", group_name))


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group_name: str) -> Tensor:
        context.group_name = group_name
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _summed(gradient.contiguous(), context.group_name), None


class _SumValue(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group_name: str) -> Tensor:
        return _summed(tensor.contiguous(), group_name)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def copy_to_tensor_parallel(tensor: Tensor, group_name: str) -> Tensor:
    """Every rank has this tensor and uses it for its own part, so its gradient is their sum."""
    return _SumGradient.apply(tensor, group_name)


def reduce_from_tensor_parallel(partial: Tensor, group_name: str) -> Tensor:
    """The sum of the ranks' partial results."""
    return _SumValue.apply(partial, group_name)


def own_piece(unsharded: Tensor, dimension: int, length: int, rank: int) -> Tensor:
    """This rank's piece of a tensor. What lies past the tensor's end is vocabulary padding: 0."""
    start = min(rank * length, unsharded.shape[dimension])
    piece = unsharded.narrow(dimension, start, min(length, unsharded.shape[dimension] - start))
    missing = list(piece.shape)
    missing[dimension] = length - piece.shape[dimension]
    return torch.cat([piece, piece.new_zeros(missing)], dimension) if missing[dimension] else piece


def join_pieces(piece: Tensor, dimension: int, length: int, ranks: Group) -> Tensor:
    """The inverse of `own_piece`, on every rank. `length` is the unsharded tensor's."""
    joined = torch.cat(ranks.gather(piece), dimension) if ranks.size > 1 else piece
    return joined.narrow(dimension, 0, length)
