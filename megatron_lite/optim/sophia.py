"""Sophia with the Gauss-Newton-Bartlett estimator (Liu et al., 2023, arXiv:2305.14342)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from megatron_lite.config.sections.optimizer import OptimizerConfig


class Sophia(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], config: OptimizerConfig) -> None:
        super().__init__(groups, {})
        self.config = config
        # Set by the engine for a pass on labels drawn from the model: how many tokens that
        # gradient is the mean of. Such a step moves the Hessian estimate and nothing else.
        self.hessian_tokens: int | None = None

    def wants_hessian_before(self, iteration: int) -> bool:
        interval = self.config.sophiag_hessian_interval
        return interval > 0 and (iteration - 1) % interval == 0

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        beta1, beta2 = self.config.sophiag_beta1, self.config.sophiag_beta2
        for group in self.param_groups:
            for weights in group["params"]:
                state, gradient = self.state[weights], weights.grad
                if not state:
                    state["exp_avg"] = torch.zeros_like(weights)
                    state["hessian"] = torch.zeros_like(weights)
                if self.hessian_tokens is not None:
                    share = (1 - beta2) * self.hessian_tokens
                    state["hessian"].mul_(beta2).addcmul_(gradient, gradient, value=share)
                    continue
                state["exp_avg"].lerp_(gradient, 1 - beta1)
                weights.mul_(1 - group["lr"] * group["weight_decay"])
                weights.sub_(self._unclipped_update(state).clamp_(-1, 1), alpha=group["lr"])

    def count_clipped(self, state: Mapping[str, Tensor]) -> Tensor:
        return (self._unclipped_update(state).abs_() >= 1).sum()

    def _unclipped_update(self, state: Mapping[str, Tensor]) -> Tensor:
        epsilon = max(self.config.sophiag_eps, torch.finfo(torch.float32).tiny)  # never 0 / 0
        curvature = (state["hessian"] * self.config.sophiag_rho).add_(epsilon)
        return torch.div(state["exp_avg"], curvature, out=curvature)
