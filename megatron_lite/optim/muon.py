"""Muon for the layers' matrices and AdamW for the rest.

The update is scaled to AdamW's size (Liu et al., 2025, arXiv:2502.16982), so one learning rate
and one weight decay serve both.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megatron_lite.config.optimizer import OptimizerConfig

# Keller Jordan's quintic, which brings singular values near 1 in few iterations.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ADAMW_UPDATE_RMS = 0.2

MatrixRule = Callable[[Tensor], Tensor]


def orthogonalized(matrix: Tensor, iterations: int) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:  # The Gram matrix of the shorter side is the smaller.
        return orthogonalized(matrix.T, iterations).T
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(iterations):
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
        update = weights.grad.add_(momentum, alpha=self.config.muon_momentum)  # Nesterov
        self.map_matrices(weights, update, self._matrix_update)
        weights.mul_(1 - lr * decay).sub_(update, alpha=lr)

    def _matrix_update(self, direction: Tensor) -> Tensor:
        scale = ADAMW_UPDATE_RMS * math.sqrt(max(direction.shape))
        return orthogonalized(direction, self.config.muon_ns_steps) * scale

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
