"""Lion (Chen et al., 2023, arXiv:2302.06675), with decoupled weight decay."""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.config.sections.optimizer import OptimizerConfig


def lion_step(
    weights: Tensor, state: dict[str, Tensor], lr: float, decay: float, config: OptimizerConfig
) -> None:
    assert weights.grad is not None
    if not state:
        state["exp_avg"] = torch.zeros_like(weights)
    direction = state["exp_avg"].lerp(weights.grad, 1 - config.lion_beta1).sign_()
    state["exp_avg"].lerp_(weights.grad, 1 - config.lion_beta2)
    weights.mul_(1 - lr * decay).sub_(direction, alpha=lr)


class Lion(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], config: OptimizerConfig) -> None:
        super().__init__(groups, {})
        self.config = config

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weights in group["params"]:
                state = self.state[weights]
                lion_step(weights, state, group["lr"], group["weight_decay"], self.config)
