"""This rank's place among the pipeline, data and tensor groups."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one in a single coordinate."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        if self.size == 1:
            return [tensor]
        tensor = tensor.contiguous()
        pieces = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(pieces, tensor, group=self.group)
        return pieces

    def gather_objects(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def from_first(self, value: Value) -> Value:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]


@dataclass(frozen=True)
class Mesh:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    world: Axis = field(default_factory=Axis)
    pipeline: Axis = field(default_factory=Axis)
    data: Axis = field(default_factory=Axis)
    tensor: Axis = field(default_factory=Axis)

    @property
    def is_first_stage(self) -> bool:
        return self.pipeline.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline.rank == self.pipeline.size - 1

    def total(self, numbers: Sequence[float], over: Axis) -> list[float]:
        if over.size == 1:
            return list(numbers)
        return over.sum_(torch.tensor(numbers, dtype=torch.float64, device=self.device)).tolist()


def build_mesh(device: torch.device, pipeline_size: int, tensor_size: int) -> Mesh:
    """Tensor ranks are neighbours, as they talk most. DeepSpeed's pipeline uses the same order."""
    rank, size = dist.get_rank(), dist.get_world_size()
    grid = torch.arange(size).view(pipeline_size, -1, tensor_size)
    axes = []
    for dimension, length in enumerate(grid.shape):
        lines = grid.movedim(dimension, -1).reshape(-1, length).tolist()
        group = dist.group.WORLD
        if length < size:
            group, _ = dist.new_subgroups_by_enumeration(lines)
        own_line = next(line for line in lines if rank in line)
        axes.append(Axis(own_line.index(rank), length, group))
    return Mesh(device, Axis(rank, size, dist.group.WORLD), *axes)
