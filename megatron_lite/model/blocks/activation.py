"""The feed-forward block's nonlinearity, gated or not."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config.sections.model import ModelConfig


def activation(config: ModelConfig) -> Callable[[Tensor | None, Tensor], Tensor]:
    """A function of the gate's and the up projection's results; without a gate, pass None."""
    function: Callable[[Tensor], Tensor] = _tanh_gelu if config.openai_gelu else F.gelu
    if config.swiglu:
        function = F.silu
    elif config.quick_geglu:
        function = _quick_gelu
    elif config.squared_relu:
        function = _squared_relu
    return functools.partial(_activate, function)


def _activate(function: Callable[[Tensor], Tensor], gate: Tensor | None, up: Tensor) -> Tensor:
    return function(up) if gate is None else function(gate) * up


def _tanh_gelu(inputs: Tensor) -> Tensor:
    """GPT-2's logits pass 300, where the fused kernel's rounding moves them by 1e-3. So fp32
    inference spells the formula out, as transformers does. Training would have to store each term.
    """
    if inputs.requires_grad or inputs.dtype != torch.float32:
        return F.gelu(inputs, approximate="tanh")
    inner = math.sqrt(2 / math.pi) * (inputs + 0.044715 * inputs.pow(3))
    return 0.5 * inputs * (1 + inner.tanh())


def _quick_gelu(inputs: Tensor) -> Tensor:
    return inputs * torch.sigmoid(1.702 * inputs)


def _squared_relu(inputs: Tensor) -> Tensor:
    return F.relu(inputs).square()
