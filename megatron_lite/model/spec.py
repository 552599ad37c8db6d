"""What a block states about itself, once and without torch.

Initialisation, checkpoints, tensor parallelism, the balance of pipeline stages, MFU and the planner
all read these specs.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_lite.parallel.axes import TENSOR, WEIGHT_AXES


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]  # as saved: matrices are [out, in], the vocabulary is not padded
    split: Mapping[str, int] = field(default_factory=dict)  # the dimension that each axis cuts
    matrices: int = 1  # that lie end to end in it, such as one for each of fused experts
    # Every tensor rank has all of it and applies it to its own heads, so its gradient is summed.
    shared_by_heads: bool = field(default=False, compare=False)
    is_expert: bool = False  # one routed expert's, which only one rank of `mesh.expert` holds
    is_buffer: bool = field(default=False, compare=False)  # saved, but no parameter
    # Stated only of a user's block. muP treats such a tensor as a vector.
    has_fixed_fan_in: bool = field(default=False, compare=False)
    initial_mean: float = field(default=0.0, compare=False)
    initial_std: float = field(default=0.0, compare=False)
    # In place of those two, for a user's block: the unsharded tensor, from the seed and its name.
    initial_values: Callable[[int, str], Any] | None = field(default=None, compare=False)

    @property
    def replicated_over(self) -> tuple[str, ...]:
        return tuple(axis for axis in WEIGHT_AXES if axis not in self.split)


@dataclass(frozen=True)
class Setting:
    """What a block's costs depend on, beside the model."""

    seq_length: float = 0
    tensor_size: int = 1
    value_bytes: int = 4
    on_gpu: bool = False
    context_size: int = 1
    sequence_parallel: bool = False
    expert_size: int = 1
    compiled: bool = False
    costs_only: bool = False  # leaves out the experts' tensors, of which there can be 50,000

    @property
    def own_share(self) -> float:
        """Of a context rank's tokens, the share that one tensor rank has between blocks."""
        return 1 / self.tensor_size if self.sequence_parallel else 1

    def unless_compiled(self, values: float) -> float:
        """Of results that a compiled layer does not keep, as it redoes its element-wise work."""
        return 0 if self.compiled else values

    def sent(self, values: float, ranks: int) -> float:
        """The bytes that a rank sends to gather or to scatter so many values."""
        return self.value_bytes * values * (ranks - 1) / ranks


@dataclass(frozen=True)
class Cost:
    """Of one token's forward pass on one tensor-parallel rank of the context rank that has it."""

    parameters: float = 0  # that the rank holds, before ZeRO shards them
    linear_flops: float = 0
    attention_flops: float = 0
    activation_bytes: float = 0  # that wait for the backward pass
    linear_output_bytes: float = 0  # which is what selective recomputation keeps
    tensor_bytes: float = 0  # sent to the other tensor ranks, in both passes
    context_bytes: float = 0  # and to the other context ranks
    expert_bytes: float = 0  # and to the other expert ranks
    expert_parameters: float = 0  # the part of `parameters` that `mesh.expert_shards` shards

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(value + vars(other)[name] for name, value in vars(self).items()))


@dataclass(frozen=True)
class BlockSpec:
    tensors: Mapping[str, TensorSpec] = field(default_factory=dict)  # in the order of their use
    cost: Cost = field(default_factory=Cost)

    def __add__(self, other: "BlockSpec | Cost") -> "BlockSpec":
        if isinstance(other, Cost):
            return replace(self, cost=self.cost + other)
        return BlockSpec({**self.tensors, **other.tensors}, self.cost + other.cost)

    def shared_by_heads(self) -> "BlockSpec":
        """The block, where it stands between a column-parallel and a row-parallel layer."""
        marked = {key: replace(spec, shared_by_heads=True) for key, spec in self.tensors.items()}
        return replace(self, tensors=marked)

    def named(self, name: str) -> "BlockSpec":
        """The block as that attribute of its parent."""
        return replace(self, tensors={f"{name}.{key}": spec for key, spec in self.tensors.items()})


def holding(setting: Setting, **tensors: TensorSpec) -> BlockSpec:
    shares = (
        math.prod(spec.shape) / (setting.tensor_size if TENSOR in spec.split else 1)
        for spec in tensors.values()
    )
    return BlockSpec(tensors, Cost(parameters=sum(shares)))


def linear_spec(
    setting: Setting,
    inputs: int,
    outputs: int,
    *,
    bias: bool,
    std: float,
    row_parallel: bool = False,
    fused: bool = False,  # with the layer before it, whose input it shares
) -> BlockSpec:
    """Column-parallel unless `row_parallel`. The caller counts the input that it keeps."""
    tensors = {
        "weight": TensorSpec((outputs, inputs), {TENSOR: int(row_parallel)}, initial_std=std)
    }
    if bias:
        tensors["bias"] = TensorSpec((outputs,), {} if row_parallel else {TENSOR: 0})
    own_outputs = outputs if row_parallel else outputs / setting.tensor_size
    # An all-reduce sends as much as a gather and a scatter. A split input is gathered twice.
    regathered = setting.sequence_parallel and not row_parallel
    exchanged = 0 if fused else (2 + regathered) * (outputs if row_parallel else inputs)
    return holding(setting, **tensors) + Cost(
        tensor_bytes=setting.sent(exchanged, setting.tensor_size),
        linear_flops=2 * inputs * outputs / setting.tensor_size,
        linear_output_bytes=setting.value_bytes * own_outputs,
    )


def replicated_linear_spec(
    setting: Setting, inputs: int, outputs: int, *, bias: bool, std: float
) -> BlockSpec:
    """Every tensor rank has all of it, and applies it to its own tokens."""
    tensors = {"weight": TensorSpec((outputs, inputs), initial_std=std)}
    if bias:
        tensors["bias"] = TensorSpec((outputs,))
    return holding(setting, **tensors) + Cost(
        linear_flops=2 * inputs * outputs * setting.own_share,
        linear_output_bytes=setting.value_bytes * outputs * setting.own_share,
    )
