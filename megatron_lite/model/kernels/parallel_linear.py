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


class _ColumnParallel(torch.autograd.Function):
    """Keeps only its own tokens, and gathers the others again in the backward pass."""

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
        compute = _gradients
        if torch.compiler.is_compiling():
            if fp8:  # Its casts need the compiler's fusion, which an operator would hide them from.
                inputs = _copy_after(inputs, gradient) if gathers else inputs
            else:
                compute = _gradients_in_order
        found = compute(
            gradient, inputs, weight, slot, for_inputs, for_weight, fp8, gathers, *ranks
        )
        of_weight, has_slot = found[-1] if for_weight else None, slot is not None and not fp8
        return (
            found[0] if for_inputs else None,
            *((None, of_weight) if has_slot else (of_weight, None)),
            gradient.sum(dim=0) if for_bias else None,
            *[None] * 5,
        )


def _gradients(
    gradient: Tensor,
    inputs: Tensor,
    weight: Tensor,
    slot: Tensor | None,
    for_inputs: bool,
    for_weight: bool,
    fp8: str | None,
    gathers: bool,
    rank: int,
    size: int,
    group: str,
) -> list[Tensor]:
    """Those asked for: the input's, and the weight's or its slot's. Each collective runs beside a
    product: the input is gathered during its own gradient, which is summed during the weight's.
    """
    ranks, totals, of_weight = Ranks(rank, size, group), [], []
    gathered = all_gather(inputs, ranks) if gathers and for_weight else lambda: inputs
    if for_inputs:
        partial = input_gradient(gradient, weight, fp8).unflatten(0, (*inputs.shape[:-2], -1))
        totals = [reduce_scatter(partial, ranks) if gathers else all_reduce(partial, ranks)]
    if for_weight:
        either = weight_gradient(gradient, gathered().flatten(0, -2), slot, fp8)
        of_weight = [each for each in either if each is not None]
    return [total() for total in totals] + of_weight


# Given the separate steps, the compiler waits for each collective at once, and nothing overlaps it.
_gradients_in_order = torch.library.custom_op(
    "megatron_lite::column_parallel_backward", _gradients, mutates_args=()
)


@_gradients_in_order.register_fake
def _(gradient: Any, inputs: Any, weight: Any, slot: Any, *wanted: Any) -> list[Tensor]:
    both = zip((inputs, weight if slot is None else slot), wanted, strict=False)
    return [tensor.new_empty(tensor.shape) for tensor, is_wanted in both if is_wanted]


@torch.library.custom_op("megatron_lite::copy_after", mutates_args=())
def _copy_after(tensor: Tensor, earlier: Tensor) -> Tensor:
    """Ties a gather to the backward pass. The compiler would else keep the forward one's result."""
    return tensor.clone(memory_format=torch.contiguous_format)


_copy_after.register_fake(lambda tensor, _: tensor.new_empty(tensor.shape))
