"""Matrix products at the speed that the device really has."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.model.kernels import nvidia


@functools.cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether this processor has instructions for the 16-bit type."""
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) and not emulated


@torch.compiler.assume_constant_result
def arithmetic_dtype(dtype: torch.dtype, device_type: str) -> torch.dtype:
    """The type in which to multiply tensors of `dtype`.

    On a CPU without 16-bit instructions PyTorch's own 16-bit matmul is 10 to 100 times slower
    than fp32. Widening the inputs computes what such instructions would: exact products, summed
    in fp32.
    """
    widen = device_type == "cpu" and dtype.itemsize == 2 and not cpu_multiplies(dtype)
    return torch.float32 if widen else dtype


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add to an fp32 sum; where the device can, with no temporary of the sum's size."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif nvidia.multiplies_into_fp32(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


class _Project(torch.autograd.Function):
    """Saves the weight itself: F.linear saves a view, which keeps ZeRO-3 from freeing it."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        dtype = arithmetic_dtype(rows.dtype, rows.device.type)
        if dtype == rows.dtype:  # Under torch 2.11, compiling a last, idle `.to` zeroes gradients.
            return nn.functional.linear(rows, weight, bias)
        bias = None if bias is None else bias.to(dtype)
        return nn.functional.linear(rows.to(dtype), weight.to(dtype), bias).to(rows.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = context.saved_tensors
        for_rows, for_weight, for_bias = context.needs_input_grad
        wide = gradient.to(arithmetic_dtype(rows.dtype, rows.device.type))
        return (
            (wide @ weight.to(wide.dtype)).to(rows.dtype) if for_rows else None,
            (wide.T @ rows.to(wide.dtype)).to(weight.dtype) if for_weight else None,
            gradient.sum(dim=0) if for_bias else None,
        )


def project(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[..., in] times the transpose of [out, in]."""
    return _Project.apply(inputs.flatten(0, -2), weight, bias).unflatten(0, inputs.shape[:-1])


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Weights are drawn by their spec, or loaded."""

    def forward(self, inputs: Tensor) -> Tensor:
        return project(inputs, self.weight, self.bias)
