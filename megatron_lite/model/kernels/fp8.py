"""Matrix products in fp8, with one scale for each factor, taken from its present values.

Scales are powers of two, so a value rounds the same way under any scale unless it underflows. That
keeps the micro-batch size and tensor parallelism from changing the rounding.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config.buffers import FP8_MULTIPLE

VALUES = torch.float8_e4m3fn
GRADIENTS = {"e4m3": torch.float8_e4m3fn, "hybrid": torch.float8_e5m2}  # by --fp8-format
_LEAST_SCALE = 2.0**-60  # The product of two scales must be a normal fp32 number.


class Scaled(NamedTuple):
    """Stands for `values * scale`."""

    values: Tensor
    scale: Tensor  # [], fp32

    def transposed(self) -> "Scaled":
        return Scaled(self.values.T, self.scale)


def output_product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # As in Transformer Engine, only this product takes the faster and coarser accumulation.
    product = _multiply(_round(rows, VALUES), _round(weight, VALUES), rows.dtype, fast=True)
    return product if bias is None else product + bias


def input_gradient(gradient: Tensor, weight: Tensor, fp8: str) -> Tensor:
    left = _round(gradient, GRADIENTS[fp8])
    # A scale that waits for the gradient keeps the compiler from saving the forward pass's fp8
    # weight: a copy for each micro-batch in flight, and under ZeRO-3 an unsharded one.
    scale = torch.where(left.scale.isnan(), left.scale, _scale_of(weight, VALUES))
    return _multiply(left, _round(weight, VALUES, scale).transposed(), gradient.dtype)


def weight_gradient(gradient: Tensor, rows: Tensor, fp8: str) -> Tensor:
    if missing := -len(rows) % FP8_MULTIPLE:  # Tokens are what this product sums over.
        gradient, rows = F.pad(gradient, (0, 0, 0, missing)), F.pad(rows, (0, 0, 0, missing))
    left, right = _round(gradient, GRADIENTS[fp8]), _round(rows, VALUES)
    return _multiply(left.transposed(), right.transposed(), gradient.dtype)


def _scale_of(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The smallest that fits. It is not finite if any value is not, and nor is the product."""
    ratio = tensor.abs().amax().float() / torch.finfo(dtype).max
    return ratio.clamp(min=_LEAST_SCALE).log2().ceil().exp2()


def _round(tensor: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> Scaled:
    scale = _scale_of(tensor, dtype) if scale is None else scale
    return Scaled((tensor.float() * scale.reciprocal()).to(dtype), scale)


def _multiply(left: Scaled, right: Scaled, dtype: torch.dtype, fast: bool = False) -> Tensor:
    """[m, k] times the transpose of [n, k]. cuBLAS wants both with k innermost; a CPU emulates."""
    factors = left.values.contiguous(), right.values.contiguous().T
    return torch._scaled_mm(*factors, left.scale, right.scale, out_dtype=dtype, use_fast_accum=fast)
