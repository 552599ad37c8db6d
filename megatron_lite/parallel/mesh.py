"""This rank's place on the axes of `axes.py`, and the groups that it belongs to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megatron_lite.parallel.axes import (
    AXES,
    BACKGROUND_GROUPS,
    CONTEXT,
    EXPERT,
    EXPERT_AXES,
    GROUP_AXES,
)

Value = TypeVar("Value")


@dataclass(frozen=True)
class Group:
    """Ranks that work together, and this one's place among them."""

    rank: int = 0
    size: int = 1
    process_group: Any = None

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        if self.size == 1:
            return [tensor]
        tensor = tensor.contiguous()
        pieces = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(pieces, tensor, group=self.process_group)
        return pieces

    def gather_objects(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.process_group)
        return values

    def from_first(self, value: Value) -> Value:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.process_group, group_src=0)
        return values[0]


@dataclass(frozen=True)
class Mesh:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    world: Group = field(default_factory=Group)
    pipeline: Group = field(default_factory=Group)  # the stages of one replica
    tensor: Group = field(default_factory=Group)  # who splits each layer
    context: Group = field(default_factory=Group)  # who splits each sequence
    batch: Group = field(default_factory=Group)  # who splits the global batch
    gradients: Group = field(default_factory=Group)  # who sums the gradients of the same weights
    shards: Group = field(default_factory=Group)  # among whom ZeRO shards the state of those
    stage: Group = field(default_factory=Group)  # all who hold the same layers
    model: Group = field(default_factory=Group)  # who together hold each weight once
    expert: Group = field(default_factory=Group)  # who hold a layer's experts, and exchange tokens
    expert_shards: Group = field(default_factory=Group)  # `gradients` and `shards`, for an expert
    ends: Group = field(default_factory=Group)  # the stages that hold the word embedding

    def along(self, axis: str) -> Group:
        """The ranks that differ from this one on that axis alone."""
        return getattr(self, next(name for name, axes in GROUP_AXES.items() if axes == (axis,)))

    @property
    def is_first_stage(self) -> bool:
        return self.pipeline.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline.rank == self.pipeline.size - 1

    def total(self, numbers: Sequence[float], over: Group) -> list[float]:
        if over.size == 1:
            return list(numbers)
        return over.sum_(torch.tensor(numbers, dtype=torch.float64, device=self.device)).tolist()


def build_mesh(
    device: torch.device, sizes: Mapping[str, int], embedding_ranks: Sequence[int] = (0,)
) -> Mesh:
    """`sizes` is by axis. The one axis that it leaves out takes the remaining ranks."""
    rank, size = dist.get_rank(), dist.get_world_size()
    sizes = {CONTEXT: 1, EXPERT: 1, **sizes}
    world = Group(rank, size, dist.group.WORLD)
    made: dict[tuple, Group] = {(False, tuple(range(size))): world}

    def lines_along(axes: Sequence[str]) -> list[list[int]]:
        order = AXES if set(axes) <= set(AXES) else EXPERT_AXES
        grid = torch.arange(size).view([sizes.get(axis, -1) for axis in order])
        moved = grid.movedim([order.index(axis) for axis in axes], list(range(-len(axes), 0)))
        return moved.flatten(-len(axes)).flatten(0, -2).tolist()

    def group_of(lines: list[list[int]], in_background: bool = False) -> Group:
        key = (in_background, *map(tuple, lines))
        if key not in made:
            process_group, _ = dist.new_subgroups_by_enumeration(lines)
            own = next((line for line in lines if rank in line), None)
            made[key] = Group(own.index(rank), len(own), process_group) if own else Group()
        return made[key]

    groups = {
        name: group_of(lines_along(axes), name in BACKGROUND_GROUPS)
        for name, axes in GROUP_AXES.items()
    }
    ends = [
        [line[place] for place in embedding_ranks] for line in lines_along(GROUP_AXES["pipeline"])
    ]
    return Mesh(device, world, **groups, ends=group_of(ends))
