"""Muon for the layers' matrices and AdamW or Lion for the rest.

By default the update is scaled to AdamW's size (Liu et al., 2025, arXiv:2502.16982), so one
learning rate and one weight decay serve both.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megatron_lite.config.sections.optimizer import OptimizerConfig
from megatron_lite.optim.lion import lion_step

# Each iteration's coefficients, which bring singular values near 1: Keller Jordan's, and the
# other sets of NVIDIA's Emerging-Optimizers.
NEWTON_SCHULZ = {
    "simple": [(3.4445, -4.7750, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ],
    "cans": [
        (8.4703, -25.1081, 18.6293),
        (4.1828, -3.1087, 0.5806),
        (3.9619, -2.9541, 0.5630),
        (3.2866, -2.4647, 0.5074),
        (2.2737, -1.6447, 0.4162),
    ],
    "aol": [
        (4.0098, -7.0585, 2.4635),
        (3.4585, -5.5479, 2.5959),
        (2.7573, -3.2939, 1.4254),
        (2.7215, -3.0494, 1.3169),
    ],
    "deepseekv4": [(3.4445, -4.7750, 2.0315)] * 8 + [(2.0, -1.5, 0.5)],
    "cubic5": [
        (3.3656576, -3.3420992, 0.0),
        (2.5744352, -1.4957376, 0.0),
        (2.5368962, -1.4312570, 0.0),
        (2.4418906, -1.2764040, 0.0),
        (2.2230472, -0.9630650, 0.0),
    ],
}
_REPEAT_THEIR_LAST = ("polar_express", "cans", "deepseekv4")  # The others start over.

MatrixRule = Callable[[Tensor], Tensor]  # of [matrices, rows, columns]


def orthogonalized(matrices: Tensor, iterations: int, coefficients: str = "simple") -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:  # The Gram matrix of the shorter side is the smaller.
        return orthogonalized(matrices.mT, iterations, coefficients).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    table, stays = NEWTON_SCHULZ[coefficients], coefficients in _REPEAT_THEIR_LAST
    for step in range(iterations):
        linear, cubic, quintic = table[min(step, len(table) - 1) if stays else step % len(table)]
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
        matrices = {}
        for group in self.param_groups:
            lr, decay = group["lr"], group["weight_decay"]
            for weights in group["params"]:
                if group["name"] == "matrices":
                    matrices[weights] = lr, decay
                elif self.config.muon_scalar_optimizer == "lion":
                    lion_step(weights, self.state[weights], lr, decay, self.config)
                else:
                    self._adamw(weights, self.state[weights], lr, decay)
        self._muon(matrices)

    def _muon(self, rates: dict[Tensor, tuple[float, float]]) -> None:
        """All at once, so that there are enough matrices to keep every rank busy."""
        updates = {weights: self._direction(weights, self.state[weights]) for weights in rates}
        if not any(lr for lr, _ in rates.values()):
            return
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if self.tf32 else precision)
        self.map_matrices(updates, self._matrix_update)
        torch.set_float32_matmul_precision(precision)
        for weights, (lr, decay) in rates.items():
            weights.mul_(1 - lr * decay).sub_(updates[weights], alpha=lr)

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
        config, (_, outputs, inputs) = self.config, directions.shape
        squared = {
            "spectral": max(outputs, inputs),
            "unit_rms_norm": outputs / inputs,
            "shape_scaling": max(1, outputs / inputs),
        }[config.muon_scale_mode]
        scale = config.muon_extra_scale_factor * math.sqrt(squared)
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
