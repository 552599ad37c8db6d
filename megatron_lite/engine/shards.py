"""Where ZeRO keeps each tensor's fp32 values, and moving unsharded tensors in and out of there.

The optimizer sees flat partitions. Master weights, gradients and element-wise state all have a
partition's layout, so one map from tensor to partition serves for all three.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.model.pieces import Piece
from megatron_lite.model.spec import TensorSpec
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.parallel.tensor import join_pieces, own_piece

# Unsharded matrices that wait for their rule. Gathering several first lets ranks work side by side.
PENDING_ELEMENTS = 2**28


@dataclass(frozen=True)
class Shard:
    """This rank's part of one tensor: a run, maybe empty, of its tensor-parallel piece."""

    spec: TensorSpec
    piece_shape: torch.Size
    in_piece: slice
    partition: Tensor
    in_partition: slice
    is_tied_copy: bool  # The first stage has the original.

    @property
    def is_empty(self) -> bool:
        return self.in_piece.start == self.in_piece.stop


class Shards:
    def __init__(
        self, model: TrainableModel, zero: Any, optimizer: torch.optim.Optimizer, mesh: Mesh
    ) -> None:
        self.zero, self.mesh = zero, mesh
        self._is_stage_3 = hasattr(zero, "grad_position") and hasattr(zero, "sub_group_to_group_id")
        groups = optimizer.param_groups
        # (parameter group, flat master weights)
        self.partitions: list[tuple[dict[str, Any], Tensor]]
        if self._is_stage_3:
            flats = enumerate(zero.fp32_partitioned_groups_flat)
            self.partitions = [(groups[zero.sub_group_to_group_id[i]], flat) for i, flat in flats]
        else:
            self.partitions = [(group, group["params"][0]) for group in groups]
        self._partition_of = {
            parameter: flat
            for (_, flat), members in zip(self.partitions, self._members(), strict=True)
            for parameter in members
        }
        self.by_name = {
            name: self._locate(piece, model.specs[name]) for name, piece in model.pieces().items()
        }

    def _members(self) -> list[list[nn.Parameter]]:
        """Each partition's parameters, under the name that DeepSpeed's wrapper has for them."""
        names = ("fp16_groups",) if self._is_stage_3 else ("bf16_groups", "bit16_groups")
        return next(getattr(self.zero, name) for name in names if hasattr(self.zero, name))

    def _locate(self, piece: Piece, spec: TensorSpec) -> Shard:
        parameter: Any = piece.parameter
        start, offset, count = 0, 0, 0  # this rank's run of the parameter, and where it is kept
        if self._is_stage_3:
            _, offset, count = self.zero.grad_position[self.zero.get_param_id(parameter)]
            start = self.mesh.shards.rank * count
        elif mapping := parameter._hp_mapping:
            start, count = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
            offset = mapping.hp_fragment_address.start
        first = max(start, piece.start)
        count = max(0, min(start + count, piece.stop) - first)
        in_piece, in_partition = (first - piece.start, offset + first - start) if count else (0, 0)
        return Shard(
            spec,
            piece.shape,
            slice(in_piece, in_piece + count),
            self._partition_of[parameter],
            slice(in_partition, in_partition + count),
            getattr(parameter, "ds_pipe_replicated", False),
        )

    def gather(self, shard: Shard, flat: Tensor) -> Tensor:
        """The unsharded tensor, on the device. All ranks of the stage must ask, in one order."""
        piece = torch.zeros(shard.piece_shape, dtype=torch.float32, device=self.mesh.device)
        piece.view(-1)[shard.in_piece] = flat.detach()[shard.in_partition]
        self.mesh.shards.sum_(piece.view(torch.int32))  # As integers, every bit comes through.
        for axis, dimension in shard.spec.split.items():
            length = shard.spec.shape[dimension]
            piece = join_pieces(piece, dimension, length, self.mesh.along(axis))
        return piece

    def scatter(self, shard: Shard, unsharded: Tensor, flat: Tensor) -> None:
        """Keep this rank's part of an unsharded tensor. Needs no other rank."""
        piece = unsharded
        for axis, dimension in shard.spec.split.items():
            length = shard.piece_shape[dimension]
            piece = own_piece(piece, dimension, length, self.mesh.along(axis).rank)
        if piece.shape != shard.piece_shape:
            raise ValueError(f"got {tuple(unsharded.shape)} for a tensor of {shard.spec.shape}")
        flat.detach()[shard.in_partition] = piece.reshape(-1)[shard.in_piece]

    def map_matrices(
        self, partition: Tensor, flat: Tensor, rule: Callable[[Tensor], Tensor]
    ) -> None:
        """Replace each matrix that has a part in `flat` by what `rule` makes of all of it."""
        shards = [shard for shard in self.by_name.values() if shard.partition is partition]
        pending: list[tuple[Shard, Tensor]] = []
        for shard in shards:
            unsharded = self.gather(shard, flat)
            if not shard.is_empty:
                pending.append((shard, unsharded))
            if shard is shards[-1] or sum(m.numel() for _, m in pending) > PENDING_ELEMENTS:
                for waiting, tensor in pending:
                    self.scatter(waiting, _map_tensor(tensor, waiting.spec.matrices, rule), flat)
                pending.clear()

    def counted_once(self) -> list[Shard]:
        """The shards that, over all ranks, hold every element of the model exactly once."""
        return [
            shard
            for shard in self.by_name.values()
            if not (shard.is_empty or shard.is_tied_copy)
            and not any(self.mesh.along(axis).rank for axis in shard.spec.replicated_over)
        ]

    def refresh_model(self) -> None:
        """Copy the master weights into the parameters that the forward pass reads."""
        if not self._is_stage_3:
            self.zero.update_lp_params()
            return
        self.zero._partition_all_parameters()
        for index in range(len(self.partitions)):
            self.zero._reassign_or_swap_out_partitioned_parameters(index)
        self.zero._post_step(set())


def _map_tensor(tensor: Tensor, matrices: int, rule: Callable[[Tensor], Tensor]) -> Tensor:
    if matrices == 1:  # A convolution's [out, in, width] is one matrix, [out, in * width].
        return rule(tensor.flatten(1)).view(tensor.shape)
    for matrix in tensor.view(matrices, -1, tensor.shape[-1]):
        matrix.copy_(rule(matrix))
    return tensor
