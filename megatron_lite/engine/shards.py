"""Where ZeRO keeps each tensor's fp32 values.

The optimizer sees flat partitions. Master weights, gradients and element-wise state all have a
partition's layout, so one map from tensor to partition serves for all three.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_lite.engine.zero import Place, Zero
from megatron_lite.model.pieces import Piece
from megatron_lite.model.spec import TensorSpec
from megatron_lite.parallel.mesh import Mesh


@dataclass(frozen=True)
class Shard:
    """This rank's part of one tensor: a run, maybe empty, of its tensor-parallel piece."""

    spec: TensorSpec
    parameter: nn.Parameter  # that holds it
    piece_shape: torch.Size
    in_piece: slice
    partition: Tensor
    in_partition: slice
    is_tied_copy: bool  # The first stage has the original.

    @property
    def is_empty(self) -> bool:
        return self.in_piece.start == self.in_piece.stop


class Shards:
    def __init__(self, zero: Zero, mesh: Mesh) -> None:
        self.mesh, self.partitions, self.refresh_model = mesh, zero.partitions, zero.refresh_model
        model = zero.model
        copies = model.tied_across_stages if mesh.ends.rank else ()
        self.by_name = {
            name: _shard(model.specs[name], piece, zero.place_of(piece.parameter), name in copies)
            for name, piece in model.pieces().items()
        }

    def counted_once(self) -> list[Shard]:
        """The shards that, over all ranks, hold every element of the model exactly once."""
        return [
            shard
            for shard in self.by_name.values()
            if not (shard.is_empty or shard.is_tied_copy)
            and not any(self.mesh.along(axis).rank for axis in shard.spec.replicated_over)
        ]


def _shard(spec: TensorSpec, piece: Piece, place: Place, is_tied_copy: bool) -> Shard:
    first = max(place.start, piece.start)
    length = max(0, min(place.start + place.length, piece.stop) - first)
    start, offset = (first - piece.start, place.offset + first - place.start) if length else (0, 0)
    in_piece, in_partition = slice(start, start + length), slice(offset, offset + length)
    return Shard(
        spec, piece.parameter, piece.shape, in_piece, place.partition, in_partition, is_tied_copy
    )
