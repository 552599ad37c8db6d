"""Weights and optimizer state by tensor name, whatever the layout."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from megatron_lite.engine.shards import Shard, Shards
from megatron_lite.engine.slices import Slice, buffer_slices, frozen_slices, slice_of
from megatron_lite.formats.checkpoint.writer import Part
from megatron_lite.formats.source import ModelSource, SavedOptimizer
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.runtime import boxes
from megatron_lite.runtime.boxes import Box
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.progress import with_progress


class TrainingState:
    """An optimizer that stores its state in a packed form, such as 8 bits, offers it in fp32
    through `unpacked_state(partition)`, and takes it back through `load_unpacked_state`.
    """

    def __init__(
        self, model: TrainableModel, shards: Shards, optimizer: torch.optim.Optimizer, name: str
    ) -> None:
        self.model, self.mesh = model, shards.mesh
        self.shards, self.optimizer, self.optimizer_name = shards, optimizer, name
        self._unpacked: tuple[Tensor, dict[str, Any]] | None = None
        self._host_copies: dict[tuple[str, str | None], Tensor] = {}
        # The tensors of which each partition holds a run.
        self._names: dict[Tensor, list[str]] = {flat: [] for _, flat in shards.partitions}
        for name, shard in shards.by_name.items():
            if not shard.is_empty:
                self._names[shard.partition].append(name)

    def parameter_count(self) -> int:
        here = sum(len(own.values) for own in self._saved_weights())
        return int(self.mesh.total([here], self.mesh.world)[0])

    def unsharded_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all the tensors that a checkpoint holds. All ranks call this together."""
        names = [*self.shards.by_name, *self.model.buffers_to_save()]
        own = {name: self.model.specs[name].shape for name in names}
        by_rank = self.mesh.world.gather_objects(own)
        return {name: shape for part in by_rank for name, shape in part.items()}

    def unsharded(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A copy on the CPU. All ranks call this together."""
        whole = torch.zeros(shape, device=self.mesh.device)
        for own in (own for own in self._saved_slices() if own.name == name):
            for place, box in own.run.boxes():
                whole[boxes.slices(box)] = own.values[place].view(boxes.shape_of(box))
        return self.mesh.world.sum_(whole).cpu()

    def describe_optimizer(self) -> SavedOptimizer:
        """For this rank's tensors. Refuses state that could not be resumed under another layout."""
        keys: dict[Tensor, list[str]] = {}
        scalars: dict[str, float] = {}
        for _, partition in self.shards.partitions:
            keys[partition] = []
            for key, value in self._state_of(partition).items():
                if _is_element_wise(value, partition):
                    keys[partition].append(key)
                elif not _is_number(value) or scalars.setdefault(key, float(value)) != float(value):
                    raise UserError(
                        f"The optimizer {self.optimizer_name} keeps {key!r}, which is neither a "
                        "value for each weight nor one number for all. It sees flat ZeRO "
                        "partitions, so only element-wise rules are right."
                    )
        self._unpacked = None
        by_name = {name: keys[shard.partition] for name, shard in self.shards.by_name.items()}
        return SavedOptimizer(self.optimizer_name, by_name, scalars)

    def snapshot(
        self, optimizer: SavedOptimizer | None
    ) -> tuple[Part, dict[str | None, dict[str, Tensor]]]:
        """This rank's part of a checkpoint, copied to the host. It needs no other rank.

        The next snapshot overwrites the copies.
        """
        mesh, by_name = self.mesh, self.shards.by_name
        weights = self._saved_slices()
        copies: dict[str | None, dict[str, Tensor]] = {}
        keys = optimizer.tensor_keys if optimizer else {}
        # By partition, since packed state is unpacked for one at a time.
        order = {name: n for n, names in enumerate(self._names.values()) for name in names}
        for own in sorted(weights, key=lambda own: order.get(own.name, -1)):
            copies.setdefault(None, {})[own.name] = self._on_host(own.name, None, own.values)
            for key in keys.get(own.name, ()):
                shard = by_name[own.name]
                values = self._state_of(shard.partition)[key][shard.in_partition][: len(own.values)]
                copies.setdefault(key, {})[own.name] = self._on_host(own.name, key, values)
        self.release()
        runs = {own.name: own.run for own in weights}
        # One rank of a stage names all of its tensors, so that the manifest has them in order.
        names = [*by_name, *runs] if mesh.stage.rank == 0 else runs
        shapes = {name: list(self.model.specs[name].shape) for name in names}
        own_keys = {name: keys.get(name, []) for name in shapes}
        scalars = optimizer.scalars if optimizer else {}
        return Part(mesh.world.rank, runs, shapes, own_keys, scalars), copies

    def release(self) -> None:
        self._unpacked = None

    def load_weights(self, read: Callable[[str, Box], Tensor]) -> None:
        """Needs no other rank. The model has them after `shards.refresh_model`."""
        shards = self.shards.by_name.items()
        slices = [slice_of(name, shard, shard.partition, self.mesh) for name, shard in shards]
        slices += [*buffer_slices(self.model, self.mesh), *frozen_slices(self.model, self.mesh)]
        for own in with_progress(slices, "Setting the weights", lambda own: len(own.memory)):
            own.fill(read)

    def allocate_optimizer(self, source: ModelSource) -> None:
        """All ranks call this before they load anything, since it overwrites the weights."""
        if _has_stepped(source):
            for group, partition in self.shards.partitions:
                self._let_optimizer_allocate(group, partition)

    def load_optimizer(self, source: ModelSource) -> None:
        """Needs no other rank."""
        if source.optimizer is None or not _has_stepped(source):
            return
        for partition in with_progress(list(self._names), "Loading the optimizer's state", len):
            state = self._state_of(partition)
            for key, value in state.items():
                if _is_element_wise(value, partition):
                    self._load_tensors(source, key, partition, value)
                elif isinstance(value, Tensor):
                    value.fill_(source.optimizer.scalars[key])
                else:
                    state[key] = type(value)(source.optimizer.scalars[key])
            if hasattr(self.optimizer, "load_unpacked_state"):
                self.optimizer.load_unpacked_state(partition, state)
        self.release()

    def _load_tensors(self, source: ModelSource, key: str, partition: Tensor, flat: Tensor) -> None:
        assert source.optimizer is not None
        flat.zero_()
        for name in self._names[partition]:
            if key not in source.optimizer.tensor_keys[name]:
                raise UserError(
                    f"{source.description} has no optimizer state {key} for {name}. "
                    "Pass --no-load-optim to start the optimizer afresh."
                )
            own = slice_of(name, self.shards.by_name[name], flat, self.mesh)
            own.fill(functools.partial(source.read, key=key))

    def _on_host(self, name: str, key: str | None, values: Tensor) -> Tensor:
        """The memory is kept, since a copy into fresh pages takes several times as long."""
        if (name, key) not in self._host_copies:
            self._host_copies[name, key] = torch.empty_like(values, device="cpu")
        return self._host_copies[name, key].copy_(values)

    def _saved_slices(self) -> list[Slice]:
        buffers = buffer_slices(self.model, self.mesh) if self.mesh.stage.rank == 0 else ()
        return [*self._saved_weights(), *buffers]

    def _saved_weights(self) -> list[Slice]:
        """Over all ranks, these hold each trained element once, and no padding."""
        counted = set(map(id, self.shards.counted_once()))
        slices = (
            slice_of(name, shard, shard.partition, self.mesh)
            for name, shard in self.shards.by_name.items()
            if id(shard) in counted
        )
        return [own for own in slices if len(own.values)]

    def _let_optimizer_allocate(self, group: dict[str, Any], partition: Tensor) -> None:
        """Only a step makes an optimizer create its state, with the types that it expects."""
        groups, gradient = self.optimizer.param_groups, partition.grad
        self.optimizer.param_groups = [group | {"params": [partition], "lr": 0.0}]
        partition.detach().zero_()
        partition.grad = torch.zeros_like(partition)
        self.optimizer.step()
        self.optimizer.param_groups, partition.grad = groups, gradient

    def _state_of(self, partition: Tensor) -> dict[str, Any]:
        if not hasattr(self.optimizer, "unpacked_state"):
            return self.optimizer.state.get(partition, {})
        if self._unpacked is None or self._unpacked[0] is not partition:
            self._unpacked = partition, self.optimizer.unpacked_state(partition)
        return self._unpacked[1]

    def total(self, measure: Callable[[Mapping[str, Tensor]], Tensor | float]) -> float:
        """The sum over the model of a measure of `weight` and the optimizer's tensors."""
        mesh = self.shards.mesh
        here = sum(measure(self._values_of(shard)) for shard in self.shards.counted_once())
        self.release()
        return mesh.total([float(here)], mesh.world)[0]

    def norm(self, key: str) -> float:
        return math.sqrt(self.total(lambda part: part[key].square().sum() if key in part else 0.0))

    def _values_of(self, shard: Shard) -> dict[str, Tensor]:
        flats = {"weight": shard.partition.detach(), **self._state_of(shard.partition)}
        return {
            key: flat[shard.in_partition]
            for key, flat in flats.items()
            if _is_element_wise(flat, shard.partition)
        }


def _has_stepped(source: ModelSource) -> bool:
    return source.optimizer is not None and any(source.optimizer.tensor_keys.values())


def _is_element_wise(value: Any, partition: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == partition.shape


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0)
