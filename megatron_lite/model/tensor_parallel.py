"""Tensor, sequence and context parallelism, applied to the plain decoder from outside, as its specs
describe it. `parallel/split.py` names the forms that activations then take.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.model.blocks.norm import Norm
from megatron_lite.model.blocks.own import OwnBlock
from megatron_lite.model.blocks.parallel_linear import ColumnParallelLinear, RowParallelLinear
from megatron_lite.model.blocks.vocabulary import Embedding
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.decoder_spec import VOCABULARY_TENSORS
from megatron_lite.model.kernels.linear import Linear
from megatron_lite.model.pieces import read_parameter
from megatron_lite.model.spec import TensorSpec
from megatron_lite.parallel.axes import TENSOR
from megatron_lite.parallel.collectives import Ranks, ranks_of
from megatron_lite.parallel.mesh import Group
from megatron_lite.parallel.split import Split, SplitModule, WholeSequence

_ALONE = Group()


def apply_tensor_parallelism(
    model: Decoder, ranks: Group, context: Group = _ALONE, sequence_parallel: bool = False
) -> None:
    """Shrink a model on `meta` to this rank's piece, with the vocabulary padded."""
    specs = _shrink(model, ranks.size)
    if ranks.size == context.size == 1:
        return
    tensor = ranks_of(ranks)
    split = Split(tensor, ranks_of(context), tensor if sequence_parallel else Ranks())
    own_blocks = [module for module in model.modules() if isinstance(module, OwnBlock)]
    inside = {module for own_block in own_blocks for module in own_block.block.modules()}

    for module in model.modules():
        vars(module)["split"] = WholeSequence(tensor) if module in inside else split
        if ranks.size == 1:
            continue
        own = {name: specs[tensor] for name, tensor in module.named_parameters(recurse=False)}
        # Changing the class in place keeps the parameters, their names and their ties.
        if "weight" in own and TENSOR in own["weight"].split and module not in inside:
            module.__class__ = _parallel_class(module, own["weight"].split[TENSOR])
        replicated = (name for name, spec in own.items() if TENSOR not in spec.split)
        if partial := [n for n in replicated if sequence_parallel or own[n].shared_by_heads]:
            plain: type = type(module)
            module.__class__ = _summing_gradients(plain, *partial)
    for own_block in own_blocks:
        own_block.distribute()
    if model.output_layer is not None:
        model.output_layer.cross_entropy.ranks = ranks


def _shrink(model: Decoder, parts: int) -> dict[Tensor, TensorSpec]:
    """Gives each parameter's spec. The tensors that share a parameter are split alike."""
    specs: dict[Tensor, TensorSpec] = {}
    for parameter, name in {p.parameter: name for name, p in model.pieces().items()}.items():
        shape, specs[parameter] = list(parameter.shape), model.specs[name]
        if name in VOCABULARY_TENSORS:
            shape[0] = model.config.padded_vocab_size(parts)
        if (dimension := model.specs[name].split.get(TENSOR)) is not None:
            dimension += len(shape) - len(model.specs[name].shape)  # of stacked matrices
            shape[dimension] //= parts
            parameter.data = parameter.new_empty(shape)
    return specs


def _parallel_class(module: nn.Module, dimension: int) -> type:
    """Any other module with a split weight makes its own exchanges."""
    if isinstance(module, Linear):
        return RowParallelLinear if dimension == 1 else ColumnParallelLinear
    if isinstance(module, Embedding):
        return VocabParallelEmbedding
    return NormOverAllHeads if isinstance(module, Norm) else type(module)


@functools.cache
def _summing_gradients(base: type, *names: str) -> type:
    """The class, for a module whose parameters of these names all tensor ranks have, though each
    applies them to its own tokens or heads. Whoever reads one gets it with a summed gradient.
    """

    def reader(name: str) -> property:
        def read(module: Any) -> Tensor:
            parameter = read_parameter(module, name)
            # A copy, because a view would keep ZeRO-3 from freeing the parameter.
            trains = parameter.requires_grad and torch.is_grad_enabled()
            return module.split.sum_gradient(parameter.clone()) if trains else parameter

        return property(read)

    return type(base.__name__, (base,), {name: reader(name) for name in names})


class VocabParallelEmbedding(SplitModule, Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        rows = len(self.weight)
        ids = ids - self.split.tensor.rank * rows
        found = super().forward(ids.clamp(0, rows - 1))
        is_here = (ids >= 0) & (ids < rows)
        return self.split.reduce_from_tensor_parallel(found * is_here[..., None])


class NormOverAllHeads(Norm):
    """Of own columns, with the statistics of all the tensor ranks' columns."""

    def scaled_norm(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        def mean(values: Tensor) -> Tensor:
            return self.split.sum_over_columns(values.mean(-1, True)) / self.split.tensor.size

        values = inputs.float() if self.is_rms else inputs.float() - mean(inputs.float())
        values = values * (mean(values.square()) + self.epsilon).rsqrt() * weight
        return (values if bias is None else values + bias).to(inputs.dtype)
