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
        gate = {"gate": inner} if config.gated_mlp else {}
        self.gate_up = Linear(width, {**gate, "up": inner}, config.mlp_bias)
        self.down = Linear(inner, width, config.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:
        *gate, up = self.gate_up.each(hidden)
        return self.down(self.activation(gate[0] if gate else None, up))
