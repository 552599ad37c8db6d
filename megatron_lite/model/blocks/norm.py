"""LayerNorm and RMSNorm."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.parallel.split import SplitModule


class Norm(SplitModule):
    def __init__(self, config: ModelConfig, size: int) -> None:
        super().__init__()
        self.is_rms = config.normalization == "rmsnorm"
        self.is_zero_centered = config.apply_layernorm_1p
        self.epsilon = config.layernorm_epsilon
        self.weight = nn.Parameter(torch.empty(size))
        self.bias = nn.Parameter(torch.empty(size)) if config.norm_bias else None

    def forward(self, inputs: Tensor) -> Tensor:
        return self.normalize(inputs, self.weight, self.bias)

    def normalize(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.is_zero_centered:
            return self.scaled_norm(inputs, weight, bias)
        # In 16 bits, adding the 1 would round a small weight away.
        bias = None if bias is None else bias.float()
        return self.scaled_norm(inputs.float(), weight.float() + 1, bias).to(inputs.dtype)

    def scaled_norm(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.is_rms:
            return F.rms_norm(inputs, inputs.shape[-1:], weight, self.epsilon)
        return F.layer_norm(inputs, inputs.shape[-1:], weight, bias, self.epsilon)
