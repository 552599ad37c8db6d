"""Grouped matrix products: each run of rows times a matrix of its own.

`ends` is [groups] in int32, and says where each run ends. A run may be empty. The products are
custom operators, so compiled code sees the same shapes whatever the runs' lengths, in any type.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.model.kernels import nvidia
from megatron_lite.model.kernels.linear import arithmetic_dtype
from megatron_lite.model.kernels.main_grad import add_product, gradient_slot, sum_in

MAX_GROUPS = 1024  # of PyTorch's kernel
CPU_ROWS = 32  # A CPU's 16-bit products take runs in multiples of this.


def grouped_project(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """[rows, in] times the transposes of [groups, out, in]."""
    return _GroupedProject.apply(rows, weight, gradient_slot(weight), ends)


class _GroupedProject(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, rows: Tensor, weight: Tensor, slot: Tensor | None, ends: Tensor
    ) -> Tensor:
        context.save_for_backward(rows, weight, slot, ends)
        return grouped_product(rows, weight, ends, True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, slot, ends = context.saved_tensors
        for_rows, for_weight, *_ = context.needs_input_grad
        adds = for_weight and slot is not None
        return (
            grouped_product(gradient, weight, ends, False) if for_rows else None,
            grouped_gradient(gradient, rows, ends) if for_weight and not adds else None,
            add_grouped_gradient(slot, gradient, rows, ends) if adds else None,
            None,
        )


@torch.library.custom_op("megatron_lite::grouped_product", mutates_args=())
def grouped_product(rows: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    matrices = weight.mT if transposed else weight
    if _is_one_kernel(rows, ends, matrices.shape[2]):
        return F.grouped_mm(rows.contiguous(), matrices, offs=ends)
    wide = _widened(rows)
    result = wide.new_empty(len(rows) + CPU_ROWS, matrices.shape[2])
    for group, run in _runs(ends):  # The next run overwrites the padding's results.
        own = _padded(wide[run])
        torch.mm(own, _widened(matrices[group]), out=result[run.start : run.start + len(own)])
    return result[: len(rows)].to(rows.dtype)


@torch.library.custom_op("megatron_lite::grouped_gradient", mutates_args=())
def grouped_gradient(gradient: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    """Of the weight: for each run, the transpose of [rows, out] times [rows, in]."""
    if _is_one_kernel(rows, ends, gradient.shape[1]):
        return _gradient_in_one_kernel(gradient, rows, ends)
    total = rows.new_zeros(len(ends), gradient.shape[1], rows.shape[1], dtype=torch.float32)
    _add_each_gradient(total, gradient, rows, ends)
    return total.to(rows.dtype)


@torch.library.custom_op("megatron_lite::add_grouped_gradient", mutates_args=())
def add_grouped_gradient(slot: Tensor, gradient: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    """The same, added to the weight's fp32 sum. Returns the slot's gradient."""
    if _is_one_kernel(rows, ends, gradient.shape[1]):
        sum_in(slot).add_(_gradient_in_one_kernel(gradient, rows, ends))
    else:
        _add_each_gradient(sum_in(slot), gradient, rows, ends)
    return torch.zeros_like(slot)


grouped_product.register_fake(
    lambda rows, weight, _, transposed: rows.new_empty(rows.shape[0], weight.shape[2 - transposed])
)
grouped_gradient.register_fake(
    lambda gradient, rows, ends: rows.new_empty(ends.shape[0], gradient.shape[1], rows.shape[1])
)
add_grouped_gradient.register_fake(lambda slot, *_: torch.empty_like(slot))


def has_grouped_kernel(rows: Tensor) -> bool:
    """Elsewhere a loop is as fast, takes any width, and adds gradients without a temporary."""
    return nvidia.multiplies_into_fp32(rows)  # Both came with Ampere.


def _is_one_kernel(rows: Tensor, ends: Tensor, outputs: int) -> bool:
    aligned = all(width * rows.itemsize % 16 == 0 for width in (rows.shape[1], outputs))
    return aligned and len(rows) > 0 and len(ends) < MAX_GROUPS and has_grouped_kernel(rows)


def _gradient_in_one_kernel(gradient: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    result = F.grouped_mm(gradient.contiguous().T, rows.contiguous(), offs=ends)
    is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
    return result.masked_fill_(is_empty[:, None, None], 0)  # Some GPUs leave those unwritten.


def _add_each_gradient(total: Tensor, gradient: Tensor, rows: Tensor, ends: Tensor) -> None:
    gradient, rows = _widened(gradient), _widened(rows)
    for group, run in _runs(ends):
        add_product(total[group], _padded(gradient[run]).T, _padded(rows[run]))


def _runs(ends: Tensor) -> Iterator[tuple[int, slice]]:
    bounds = enumerate(itertools.pairwise([0, *ends.tolist()]))
    return ((group, slice(start, stop)) for group, (start, stop) in bounds if stop > start)


def _padded(run: Tensor) -> Tensor:
    """oneDNN generates a kernel for each new shape, which takes longer than the product."""
    if not run.is_cpu or run.itemsize > 2:
        return run
    return torch.cat([run, run.new_zeros(-len(run) % CPU_ROWS, run.shape[1])])


def _widened(values: Tensor) -> Tensor:
    return values.to(arithmetic_dtype(values.dtype, values.device.type))
