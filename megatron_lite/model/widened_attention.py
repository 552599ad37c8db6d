"""Causal attention in fp32 on a CPU without 16-bit instructions, keeping only 16-bit tensors.

All are [batch, heads, seq, head_size].
"""

from typing import Any

import torch
from torch import Tensor

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def _attend(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the log of each query's softmax denominator."""
    attended, log_sums = _FORWARD(query.float(), key.float(), value.float(), 0.0, True)
    return attended.to(query.dtype), log_sums


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    widened = [tensor.float() for tensor in (gradient, *context.saved_tensors)]
    return tuple(part.to(gradient.dtype) for part in _BACKWARD(*widened, 0.0, True))


# An operator, so that the compiler cannot keep the fp32 copies either.
widened_attention = torch.library.custom_op(
    "megatron_lite::widened_attention", _attend, mutates_args=()
)
widened_attention.register_fake(_attend)
widened_attention.register_autograd(_backward, setup_context=_save)
