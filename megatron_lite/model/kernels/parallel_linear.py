"""The products of column-parallel and row-parallel layers, with their collectives."""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.model.kernels.linear import (
    gradient_slot,
    input_gradient,
    output_product,
    project,
    weight_gradient,
)
from megatron_lite.parallel.collectives import Ranks, all_gather, all_reduce, reduce_scatter
from megatron_lite.parallel.split import Split


def column_parallel(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, split: Split, fp8: str | None = None
) -> Tensor:
    """Own tokens [batch, own seq, in] -> own columns."""
    gathers, slot = split.sequence.size > 1, gradient_slot(weight)
    rows = _ColumnParallel.apply(inputs, weight, slot, bias, fp8, gathers, *split.tensor)
    return rows.unflatten(0, (*inputs.shape[:-2], -1))


def row_parallel(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, split: Split, fp8: str | None = None
) -> Tensor:
    """Own columns -> own tokens."""
    total = split.reduce_from_tensor_parallel(project(inputs, weight, None, fp8))
    return total if bias is None else total + bias


@torch.library.custom_op("megatron_lite::copy_after", mutates_args=())
def _copy_after(tensor: Tensor, earlier: Tensor) -> Tensor:
    """Ties a gather to the backward pass. The compiler would else keep the forward one's result."""
    return tensor.clone(memory_format=torch.contiguous_format)


_copy_after.register_fake(lambda tensor, _: tensor.new_empty(tensor.shape))


class _ColumnParallel(torch.autograd.Function):
    """Keeps only its own tokens. Each collective of its backward pass runs beside a product: the
    input is gathered again during the input's gradient, which is summed during the weight's.
    """

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        weight: Tensor,
        slot: Tensor | None,
        bias: Tensor | None,
        fp8: str | None,
        gathers: bool,
        *ranks: Any,
    ) -> Tensor:
        context.save_for_backward(inputs, weight, slot)
        context.settings = fp8, gathers, ranks
        gathered = all_gather(inputs, Ranks(*ranks))() if gathers else inputs
        return output_product(gathered.flatten(0, -2), weight, bias, fp8)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight, slot), (fp8, gathers, ranks) = context.saved_tensors, context.settings
        for_inputs, for_weight, _, for_bias = context.needs_input_grad[:4]
        ranks = Ranks(*ranks)
        if gathers and torch.compiler.is_compiling():
            inputs = _copy_after(inputs, gradient)
        gathered = all_gather(inputs, ranks) if gathers and for_weight else lambda: inputs
        total = None
        if for_inputs:
            partial = input_gradient(gradient, weight, fp8).unflatten(0, (*inputs.shape[:-2], -1))
            total = reduce_scatter(partial, ranks) if gathers else all_reduce(partial, ranks)
        of_weight: tuple[Tensor | None, Tensor | None] = (None, None)
        if for_weight:
            of_weight = weight_gradient(gradient, gathered().flatten(0, -2), slot, fp8)
        of_bias = gradient.sum(dim=0) if for_bias else None
        return None if total is None else total(), *of_weight, of_bias, *[None] * 5
