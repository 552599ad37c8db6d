"""Tensor parallelism, applied to the plain decoder from outside."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.model.decoder import Decoder
from megatron_lite.model.layers import Attention, FeedForward, Norm, Table
from megatron_lite.model.matmul import Linear, project
from megatron_lite.model.tensors import VOCABULARY_TENSORS
from megatron_lite.parallel.mesh import Axis
from megatron_lite.parallel.tensor import fan_in, fan_out


def split_across(model: Decoder, ranks: Axis) -> None:
    """Shrink a model on `meta` to this rank's piece, with the vocabulary padded."""
    padded_vocab_size = model.config.padded_vocab_size(ranks.size)
    for name, parameter in model.trained_tensors().items():
        shape, axis = list(parameter.shape), model.specs[name].split_axis
        if name in VOCABULARY_TENSORS:
            shape[0] = padded_vocab_size
        if axis is not None:
            shape[axis] //= ranks.size
            parameter.data = parameter.new_empty(shape)
    if ranks.size == 1:
        return

    if model.embedding is not None:
        _become(model.embedding.words, _SplitTable, ranks)
    if model.head is not None:
        model.head.output.cross_entropy.ranks = ranks
    for module in model.modules():
        if isinstance(module, Attention):
            _become(module, _SplitAttention, ranks)
            module.tensor_rank = ranks.rank
            _become(module.output, _SummedLinear, ranks)
            for norm in filter(None, (module.query_norm, module.key_norm)):
                _become(norm, _NormOfOwnHeads, ranks)
        elif isinstance(module, FeedForward):
            _become(module, _SplitFeedForward, ranks)
            _become(module.down, _SummedLinear, ranks)


class _Split:
    rank: int
    group: str


def _become(module: nn.Module, split_class: type, ranks: Axis) -> None:
    """Changing the class in place keeps the parameters, their names and their ties."""
    module.__class__ = split_class
    vars(module).update(rank=ranks.rank, group=ranks.group.group_name)


class _SplitTable(_Split, Table):
    def forward(self, ids: Tensor) -> Tensor:
        rows = len(self.weight)
        ids = ids - self.rank * rows
        found = F.embedding(ids.clamp(0, rows - 1), self.weight)
        return fan_in(found * ((ids >= 0) & (ids < rows))[..., None], self.group)


class _SummedLinear(_Split, Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        total = fan_in(project(inputs, self.weight), self.group)
        return total if self.bias is None else total + self.bias


class _SplitFeedForward(_Split, FeedForward):
    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(fan_out(hidden, self.group))


class _SplitAttention(_Split, Attention):
    def forward(self, hidden: Tensor, *context: Any) -> Tensor:  # type: ignore[override]
        return super().forward(fan_out(hidden, self.group), *context)


class _NormOfOwnHeads(_Split, Norm):
    """Each rank applies the same gains to different heads, so their gradients are summed."""

    def forward(self, inputs: Tensor) -> Tensor:
        # Copies, because a view would keep ZeRO-3 from freeing the parameter.
        weight = fan_out(self.weight.clone(), self.group)
        bias = None if self.bias is None else fan_out(self.bias.clone(), self.group)
        return self.normalize(inputs, weight, bias)
