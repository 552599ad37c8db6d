"""Tensor parallelism, applied to the plain decoder from outside, as its specs describe it."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.model.blocks.norm import Norm
from megatron_lite.model.blocks.vocabulary import Embedding
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.decoder_spec import VOCABULARY_TENSORS
from megatron_lite.model.kernels.linear import Linear, project
from megatron_lite.parallel.axes import TENSOR
from megatron_lite.parallel.mesh import Group
from megatron_lite.parallel.tensor import copy_to_tensor_parallel, reduce_from_tensor_parallel


def apply_tensor_parallelism(model: Decoder, ranks: Group) -> None:
    """Shrink a model on `meta` to this rank's piece, with the vocabulary padded."""
    dimensions: dict[Tensor, int] = {}
    # The tensors that share a parameter are split alike, so any of their names speaks for it.
    names = {piece.parameter: name for name, piece in model.pieces().items()}
    for parameter, name in names.items():
        shape = list(parameter.shape)
        if name in VOCABULARY_TENSORS:
            shape[0] = model.config.padded_vocab_size(ranks.size)
        if (dimension := model.specs[name].split.get(TENSOR)) is not None:
            dimension += len(shape) - len(model.specs[name].shape)  # of stacked matrices
            shape[dimension] //= ranks.size
            parameter.data = parameter.new_empty(shape)
            dimensions[parameter] = dimension
    if ranks.size == 1:
        return

    if model.embedding is not None:
        _become(model.embedding.words, VocabParallelEmbedding, ranks)
    if model.head is not None:
        model.head.output.cross_entropy.ranks = ranks
    for block in (block for layer in model.blocks() for block in layer.children()):
        if not any(parameter in dimensions for parameter in block.parameters()):
            continue
        _become(block, type(block), ranks)
        block.register_forward_pre_hook(_copy_input)
        for module in block.modules():
            if isinstance(module, Linear) and dimensions.get(module.weight) == 1:
                _become(module, RowParallelLinear, ranks)
            elif isinstance(module, Norm):
                _become(module, NormOfOwnHeads, ranks)


class _OnTensorRank:
    tensor_rank: int
    group: str


def _become(module: nn.Module, parallel_class: type, ranks: Group) -> None:
    """Changing the class in place keeps the parameters, their names and their ties."""
    module.__class__ = parallel_class
    vars(module).update(tensor_rank=ranks.rank, group=ranks.process_group.group_name)


def _copy_input(block: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Once for all the column-parallel layers with which a block begins."""
    return copy_to_tensor_parallel(inputs[0], block.group), *inputs[1:]


class VocabParallelEmbedding(_OnTensorRank, Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        rows = len(self.weight)
        ids = ids - self.tensor_rank * rows
        found = F.embedding(ids.clamp(0, rows - 1), self.weight)
        is_here = (ids >= 0) & (ids < rows)
        return reduce_from_tensor_parallel(found * is_here[..., None], self.group)


class RowParallelLinear(_OnTensorRank, Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        total = reduce_from_tensor_parallel(project(inputs, self.weight), self.group)
        return total if self.bias is None else total + self.bias


class NormOfOwnHeads(_OnTensorRank, Norm):
    """Each rank applies the same gains to different heads, so their gradients are summed."""

    def forward(self, inputs: Tensor) -> Tensor:
        # Copies, because a view would keep ZeRO-3 from freeing the parameter.
        weight = copy_to_tensor_parallel(self.weight.clone(), self.group)
        bias = None if self.bias is None else copy_to_tensor_parallel(self.bias.clone(), self.group)
        return self.normalize(inputs, weight, bias)
