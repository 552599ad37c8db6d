"""The feed-forward block, with a gate (SwiGLU, GeGLU) or without."""

from torch import Tensor

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.activation import activation
from megatron_lite.model.kernels.linear import Linear
from megatron_lite.parallel.split import SplitModule


class FeedForward(SplitModule):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.ffn_size
        self.activation = activation(config)
        self.gate = Linear(width, inner, config.mlp_bias) if config.gated_mlp else None
        self.up = Linear(width, inner, config.mlp_bias)
        self.down = Linear(inner, width, config.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:
        gate = None if self.gate is None else self.gate(hidden)
        return self.down(self.activation(gate, self.up(hidden)))
