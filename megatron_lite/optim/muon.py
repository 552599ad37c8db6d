"""Muon for the layers' matrices and AdamW for the rest.

The update is scaled to AdamW's size (Liu et al., 2025, arXiv:2502.16982), so one learning rate
and one weight decay serve both.
"""

import math
from collections.abc import Callable, Mapping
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

MatrixRule = Callable[[Tensor], Tensor]  # of [matrices, rows, columns]


def orthogonalized(matrices: Tensor, iterations: int, coefficients: str = "simple") -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:  # The Gram matrix of the shorter side is the smaller.
        return orthogonalized(matrices.mT, iterations, coefficients).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for linear, cubic, quintic in islice(cycle(NEWTON_SCHULZ[coefficients]), iterations):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


def _map_unsharded(values: Mapping[Tensor, Tensor], rule: MatrixRule) -> None:
    for matrix in values.values():
        matrix.copy_(rule(matrix[None])[0])


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], config: OptimizerConfig) -> None:
        super().__init__(groups, {})
        self.config = config
        self.tf32 = False  # The engine allows it in a 16-bit run, whose gradients are coarser.
        # Under ZeRO, the weights are flat runs of pieces of matrices. The engine replaces this with
        # a function that puts each matrix together on one rank, and applies the rule there.
        self.map_matrices: Callable[[Mapping[Tensor, Tensor], MatrixRule], None] = _map_unsharded

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group["name"] == "matrices":
                self._muon(group["params"], group["lr"], group["weight_decay"])
                continue
            for weights in group["params"]:
                self._adamw(weights, self.state[weights], group["lr"], group["weight_decay"])

    def _muon(self, partitions: list[Tensor], lr: float, decay: float) -> None:
        """All at once, so that there are enough matrices to keep every rank busy."""
        updates = {weights: self._direction(weights, self.state[weights]) for weights in partitions}
        if not (updates and lr):
            return
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if self.tf32 else precision)
        self.map_matrices(updates, self._matrix_update)
        torch.set_float32_matmul_precision(precision)
        for weights, update in updates.items():
            weights.mul_(1 - lr * decay).sub_(update, alpha=lr)

    def _direction(self, weights: Tensor, state: dict[str, Tensor]) -> Tensor:
        """In the place of the gradient."""
        assert weights.grad is not None
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weights)
        momentum = state["momentum_buffer"].mul_(self.config.muon_momentum).add_(weights.grad)
        if self.config.muon_nesterov:
            return weights.grad.add_(momentum, alpha=self.config.muon_momentum)
        return weights.grad.copy_(momentum)

    def _matrix_update(self, directions: Tensor) -> Tensor:
        config = self.config
        scale = config.muon_extra_scale_factor * math.sqrt(max(directions.shape[1:]))
        result = orthogonalized(directions, config.muon_ns_steps, config.muon_coefficient_type)
        return result.mul_(scale)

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
