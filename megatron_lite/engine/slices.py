"""The elements of each named tensor that this rank holds, as checkpoints and sources see them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.engine.shards import Shard
from megatron_lite.formats.checkpoint.index import Run
from megatron_lite.model.spec import TensorSpec
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.boxes import Box, full_box, overlap, shape_of, size_of


class Slice(NamedTuple):
    name: str
    run: Run  # without the vocabulary's padding
    memory: Tensor  # flat: the run, and then any padding

    @property
    def values(self) -> Tensor:
        return self.memory[: self.run.stop - self.run.start]

    def fill(self, read: Callable[[str, Box], Tensor]) -> None:
        for place, box in self.run.boxes():
            values = read(self.name, box)
            if values.shape != shape_of(box):
                raise ValueError(f"got {tuple(values.shape)} for {box} of {self.name}")
            self.memory[place].view(values.shape).copy_(values)
        self.memory[len(self.values) :].zero_()


def slice_of(name: str, shard: Shard, flat: Tensor, mesh: Mesh) -> Slice:
    """`flat` is the shard's partition, or optimizer state of the same layout."""
    memory = flat.detach()[shard.in_partition]
    return _slice(name, shard.spec, shard.piece_shape, shard.in_piece.start, memory, mesh)


def buffer_slices(model: TrainableModel, mesh: Mesh) -> Iterator[Slice]:
    for name, buffer in model.buffers_to_save().items():
        yield _slice(name, model.specs[name], buffer.shape, 0, buffer.view(-1), mesh)


def frozen_slices(model: TrainableModel, mesh: Mesh) -> Iterator[Slice]:
    """These have no master weights. ZeRO-3 shards the parameters themselves."""
    for name, piece in model.pieces(model.frozen_tensors()).items():
        parameter: Any = piece.parameter
        flat = getattr(parameter, "ds_tensor", parameter).detach().view(-1)
        offset = mesh.shards.rank * len(flat) if hasattr(parameter, "ds_tensor") else 0
        first, last = max(offset, piece.start), min(offset + len(flat), piece.stop)
        if first < last:
            memory = flat[first - offset : last - offset]
            yield _slice(name, model.specs[name], piece.shape, first - piece.start, memory, mesh)


def _slice(
    name: str, spec: TensorSpec, piece_shape: torch.Size, start: int, memory: Tensor, mesh: Mesh
) -> Slice:
    padded = list(full_box(piece_shape))
    for axis, dimension in spec.split.items():
        rank, length = mesh.along(axis).rank, piece_shape[dimension]
        padded[dimension] = range(rank * length, (rank + 1) * length)
    piece = overlap(tuple(padded), full_box(spec.shape))
    if shape_of(piece)[1:] != piece_shape[1:]:  # Only then does the padding come last.
        raise ValueError(f"{name} is {spec.shape}, which has no piece {tuple(piece_shape)}")
    stop = min(start + len(memory), size_of(piece))
    return Slice(name, Run(piece, min(start, stop), stop), memory)
