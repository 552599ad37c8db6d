"""The feed-forward block, with GELU or SwiGLU."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.kernels.linear import Linear


def _tanh_gelu(inputs: Tensor) -> Tensor:
    """GPT-2's logits pass 300, where the fused kernel's rounding moves them by 1e-3. So fp32
    inference spells the formula out, as transformers does. Training would have to store each term.
    """
    if inputs.requires_grad or inputs.dtype != torch.float32:
        return F.gelu(inputs, approximate="tanh")
    inner = math.sqrt(2 / math.pi) * (inputs + 0.044715 * inputs.pow(3))
    return 0.5 * inputs * (1 + inner.tanh())


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.ffn_size
        self.gelu = _tanh_gelu if config.openai_gelu else F.gelu
        self.gate = Linear(width, inner, config.mlp_bias) if config.swiglu else None
        self.up = Linear(width, inner, config.mlp_bias)
        self.down = Linear(inner, width, config.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.gelu(self.up(hidden)))
        return self.down(F.silu(self.gate(hidden)) * self.up(hidden))
