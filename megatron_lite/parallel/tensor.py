"""Tensor parallelism's two operations, and the cutting and joining of weights."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import _functional_collectives as collectives

from megatron_lite.parallel.mesh import Axis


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


def fan_out(tensor: Tensor, group_name: str) -> Tensor:
    """Every rank has this tensor and uses it for its own part, so its gradient is their sum."""
    return _SumGradient.apply(tensor, group_name)


def fan_in(partial: Tensor, group_name: str) -> Tensor:
    """The sum of the ranks' partial results."""
    return _SumValue.apply(partial, group_name)


def own_piece(whole: Tensor, split_axis: int | None, piece_shape: torch.Size, rank: int) -> Tensor:
    """This rank's piece of a tensor. What lies past the tensor's end is vocabulary padding: 0."""
    if split_axis is None:
        return whole
    length = piece_shape[split_axis]
    start = min(rank * length, whole.shape[split_axis])
    piece = whole.narrow(split_axis, start, min(length, whole.shape[split_axis] - start))
    if piece.shape == piece_shape:
        return piece
    padded = piece.new_zeros(piece_shape)
    padded.narrow(split_axis, 0, piece.shape[split_axis]).copy_(piece)
    return padded


def join_pieces(
    piece: Tensor, split_axis: int | None, whole_shape: tuple[int, ...], ranks: Axis
) -> Tensor:
    """The inverse of `own_piece`, on every rank."""
    if split_axis is None:
        return piece
    joined = torch.cat(ranks.gather(piece), split_axis) if ranks.size > 1 else piece
    return joined.narrow(split_axis, 0, whole_shape[split_axis])
