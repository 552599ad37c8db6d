"""Muon for the layers' matrices and AdamW for the rest.

The update is scaled to AdamW's size (Liu et al., 2025, arXiv:2502.16982), so one learning rate
and one weight decay serve both.
"""

import math
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megatron_lite.config.sections.optimizer import OptimizerConfig

# Each iteration's coefficients, which bring singular values near 1: Keller Jordan's, and those
# that NVIDIA's Emerging-Optimizers cycles through.
NEWTON_SCHULZ = {
    "simple": [(3.4445, -4.7750, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
}

MatrixRule = Callable[[Tensor], Tensor]


def orthogonalized(matrix: Tensor, iterations: int, coefficients: str = "simple") -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:  # The Gram matrix of the shorter side is the smaller.
        return orthogonalized(matrix.T, iterations, coefficients).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for linear, cubic, quintic in islice(cycle(NEWTON_SCHULZ[coefficients]), iterations):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


def _map_one_matrix(weights: Tensor, values: Tensor, rule: MatrixRule) -> None:
    values.copy_(rule(values))


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], config: OptimizerConfig) -> None:
        super().__init__(groups, {})
        self.config = config
        self.tf32 = False  # The engine allows it in a 16-bit run, whose gradients are coarser.
        # Under ZeRO, `weights` is a flat run of pieces of matrices. The engine replaces this with
        # a function that puts each matrix together, applies the rule, and keeps its own piece.
        self.map_matrices: Callable[[Tensor, Tensor, MatrixRule], None] = _map_one_matrix

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            update = self._muon if group["name"] == "matrices" else self._adamw
            for weights in group["params"]:
                update(weights, self.state[weights], group["lr"], group["weight_decay"])

    def _muon(self, weights: Tensor, state: dict[str, Tensor], lr: float, decay: float) -> None:
        assert weights.grad is not None
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weights)
        momentum = state["momentum_buffer"].mul_(self.config.muon_momentum).add_(weights.grad)
        if self.config.muon_nesterov:
            update = weights.grad.add_(momentum, alpha=self.config.muon_momentum)
        else:
            update = weights.grad.copy_(momentum)
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if self.tf32 else precision)
        self.map_matrices(weights, update, self._matrix_update)
        torch.set_float32_matmul_precision(precision)
        weights.mul_(1 - lr * decay).sub_(update, alpha=lr)

    def _matrix_update(self, direction: Tensor) -> Tensor:
        config = self.config
        scale = config.muon_extra_scale_factor * math.sqrt(max(direction.shape))
        return orthogonalized(direction, config.muon_ns_steps, config.muon_coefficient_type) * scale

    def _adamw(self, weights: Tensor, state: dict[str, Tensor], lr: float, decay: float) -> None:
        assert weights.grad is not None
        if not state:
            state["step"] = weights.new_zeros(())
            state["exp_avg"] = torch.zeros_like(weights)
            state["exp_avg_sq"] = torch.zeros_like(weights)
        adamw(
            [weights],
            [weights.grad],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [],
            [state["step"]],
            fused=True,
            amsgrad=False,
            beta1=self.config.adam_beta1,
            beta2=self.config.adam_beta2,
            lr=lr,
            weight_decay=decay,
            eps=self.config.adam_eps,
            maximize=False,
        )
