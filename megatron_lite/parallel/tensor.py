"""The cutting and joining of weights among tensor-parallel ranks."""

import torch
from torch import Tensor

from megatron_lite.parallel.mesh import Group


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
