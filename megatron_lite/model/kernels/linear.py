"""Matrix products at the speed that the device really has."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.model.kernels import fp8 as in_fp8
from megatron_lite.model.kernels.main_grad import add_weight_gradient, gradient_slot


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


def output_product(rows: Tensor, weight: Tensor, bias: Tensor | None, fp8: str | None) -> Tensor:
    """[tokens, in] times the transpose of [out, in]."""
    if fp8:
        return in_fp8.output_product(rows, weight, bias)
    dtype = arithmetic_dtype(rows.dtype, rows.device.type)
    if dtype == rows.dtype:  # Under torch 2.11, compiling a last, idle `.to` zeroes gradients.
        return nn.functional.linear(rows, weight, bias)
    bias = None if bias is None else bias.to(dtype)
    return nn.functional.linear(rows.to(dtype), weight.to(dtype), bias).to(rows.dtype)


def input_gradient(gradient: Tensor, weight: Tensor, fp8: str | None) -> Tensor:
    """[tokens, out] times [out, in]."""
    if fp8:
        return in_fp8.input_gradient(gradient, weight, fp8)
    dtype = arithmetic_dtype(gradient.dtype, gradient.device.type)
    return (gradient.to(dtype) @ weight.to(dtype)).to(gradient.dtype)


def weight_gradient(
    gradient: Tensor, rows: Tensor, slot: Tensor | None, fp8: str | None
) -> tuple[Tensor | None, Tensor | None]:
    """The transpose of [tokens, out] times [tokens, in]. Returns what a backward pass owes to the
    weight and to its `slot`: with a slot the product goes straight into the weight's fp32 sum.
    """
    if fp8:  # Its kernel cannot add to a sum.
        return in_fp8.weight_gradient(gradient, rows, fp8), None
    dtype = arithmetic_dtype(gradient.dtype, gradient.device.type)
    if slot is not None:
        return None, add_weight_gradient(slot, gradient.to(dtype), rows.to(dtype))
    return (gradient.to(dtype).T @ rows.to(dtype)).to(gradient.dtype), None


class _Project(torch.autograd.Function):
    """Saves the weight itself: F.linear saves a view, which keeps ZeRO-3 from freeing it."""

    @staticmethod
    def forward(
        context: Any,
        rows: Tensor,
        weight: Tensor,
        slot: Tensor | None,
        bias: Tensor | None,
        fp8: str | None,
    ) -> Tensor:
        context.save_for_backward(rows, weight, slot)
        context.fp8 = fp8
        return output_product(rows, weight, bias, fp8)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight, slot), fp8 = context.saved_tensors, context.fp8
        for_rows, for_weight, _, for_bias, _ = context.needs_input_grad
        return (
            input_gradient(gradient, weight, fp8) if for_rows else None,
            *(weight_gradient(gradient, rows, slot, fp8) if for_weight else (None, None)),
            gradient.sum(dim=0) if for_bias else None,
            None,
        )


def project(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, fp8: str | None = None
) -> Tensor:
    """[..., in] times the transpose of [out, in]."""
    rows = _Project.apply(inputs.flatten(0, -2), weight, gradient_slot(weight), bias, fp8)
    return rows.unflatten(0, inputs.shape[:-1])


class Linear(nn.Linear):
    """`outputs` may name several projections of one input, with their widths. They then share one
    weight and one product, while specs and checkpoints know each by its own name.
    """

    fp8: str | None = None  # the --fp8-format of its products
    widths: tuple[int, ...] = ()

    def __init__(self, inputs: int, outputs: int | Mapping[str, int], bias: bool) -> None:
        if not isinstance(outputs, int):
            self.widths = tuple(outputs.values())
            attributes = ("weight", "bias") if bias else ("weight",)
            self.holds = {key: [f"{name}.{key}" for name in outputs] for key in attributes}
            outputs = sum(self.widths)
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        """Weights are drawn by their spec, or loaded."""

    def forward(self, inputs: Tensor) -> Tensor:
        return project(inputs, self.weight, self.bias, self.fp8)

    def each(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """The named projections, in order. A tensor-parallel rank has the same share of each."""
        outputs = self(inputs)
        if len(self.widths) == 1:  # Splitting would copy the gradient.
            return (outputs,)
        parts = self.out_features // outputs.shape[-1]
        return outputs.split([width // parts for width in self.widths], dim=-1)


def use_fp8(module: nn.Module, fp8_format: str | None) -> None:
    for part in module.modules():
        if isinstance(part, Linear):
            part.fp8 = fp8_format
