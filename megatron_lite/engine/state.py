"""Weights and optimizer state by tensor name, whatever the layout."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from megatron_lite.engine.shards import Shard, Shards
from megatron_lite.formats.source import ModelSource, SavedOptimizer
from megatron_lite.runtime.errors import UserError


class TrainingState:
    """An optimizer that stores its state in a packed form, such as 8 bits, offers it in fp32
    through `unpacked_state(partition)`, and takes it back through `load_unpacked_state`.
    """

    def __init__(self, shards: Shards, optimizer: torch.optim.Optimizer, name: str) -> None:
        self.shards, self.optimizer, self.optimizer_name = shards, optimizer, name
        self._unpacked: tuple[Tensor, dict[str, Any]] | None = None

    def shapes(self) -> dict[str, list[int]]:
        """The tensors that this stage saves."""
        shards = self.shards.by_name.items()
        return {name: list(shard.spec.shape) for name, shard in shards if not shard.is_tied_copy}

    def parameter_count(self) -> int:
        mesh = self.shards.mesh
        return int(mesh.total([sum(map(math.prod, self.shapes().values()))], mesh.pipeline)[0])

    def describe_optimizer(self) -> SavedOptimizer:
        """This stage's share. Refuses state that could not be resumed under another layout."""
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
        by_name = {name: keys[self.shards.by_name[name].partition] for name in self.shapes()}
        return SavedOptimizer(self.optimizer_name, by_name, scalars)

    def unsharded(self, name: str, key: str | None) -> Tensor:
        """A weight, or that key of its optimizer state. Collective within the stage."""
        shard = self.shards.by_name[name]
        flat = shard.partition if key is None else self._state_of(shard.partition)[key]
        return self.shards.gather(shard, flat)

    def release(self) -> None:
        self._unpacked = None

    def load(self, weight: Callable[[str], Tensor], optimizer_from: ModelSource | None) -> None:
        if optimizer_from is not None:
            self._load_optimizer(optimizer_from)
        for name, shard in self.shards.by_name.items():
            if not shard.is_empty:
                self.shards.scatter(shard, weight(name), shard.partition)
        self.shards.refresh_model()

    def _load_optimizer(self, source: ModelSource) -> None:
        saved = source.optimizer
        if saved is None or not any(saved.tensor_keys.values()):  # It has made no step yet.
            return
        for group, partition in self.shards.partitions:
            self._let_optimizer_allocate(group, partition)
            state = self._state_of(partition)
            for key, value in state.items():
                if _is_element_wise(value, partition):
                    self._load_tensors(source, key, partition, value)
                elif isinstance(value, Tensor):
                    value.fill_(saved.scalars[key])
                else:
                    state[key] = type(value)(saved.scalars[key])
            if hasattr(self.optimizer, "load_unpacked_state"):
                self.optimizer.load_unpacked_state(partition, state)
        self.release()

    def _load_tensors(self, source: ModelSource, key: str, partition: Tensor, flat: Tensor) -> None:
        assert source.optimizer is not None
        flat.zero_()
        for name, shard in self.shards.by_name.items():
            if shard.partition is not partition or shard.is_empty:
                continue
            if key not in source.optimizer.tensor_keys[name]:
                raise UserError(
                    f"{source.description} has no optimizer state {key} for {name}. "
                    "Pass --no-load-optim to start the optimizer afresh."
                )
            self.shards.scatter(shard, source.optimizer_tensor(name, key), flat)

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


def _is_element_wise(value: Any, partition: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == partition.shape


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0)
