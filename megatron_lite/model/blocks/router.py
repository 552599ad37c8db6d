"""The router of a mixture of experts: top-k of softmax or sigmoid scores, all in fp32."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.kernels import nvidia
from megatron_lite.model.kernels.linear import input_gradient, weight_gradient


class Routing(NamedTuple):
    """What load balancing needs to know of a layer's pass."""

    logits: Tensor  # [batch, seq, experts]
    chosen: Tensor  # [batch, seq, topk]


class Router(nn.Module):
    expert_bias: Tensor | None  # It sways the choice, and is no part of the experts' weights.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.function, self.topk = config.moe_router_score_function, config.moe_router_topk
        self.pre_softmax = config.moe_router_pre_softmax
        self.groups, self.group_topk = config.moe_router_num_groups, config.moe_router_group_topk
        self.scale = config.moe_router_topk_scaling_factor
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.hidden_size))
        has_bias = config.moe_router_enable_expert_bias
        self.register_buffer("expert_bias", torch.empty(config.num_experts) if has_bias else None)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Routing]:
        """The chosen experts' weights [batch, seq, topk], and the choice."""
        logits = _Logits.apply(hidden.flatten(0, 1), self.weight).unflatten(0, hidden.shape[:2])
        is_softmax = self.function == "softmax"
        scores = logits if is_softmax and not self.pre_softmax else self.scores(logits)
        chosen = self._choose(scores.detach())
        weights = scores.gather(-1, chosen)
        if is_softmax and not self.pre_softmax:
            weights = weights.softmax(dim=-1)
        elif not is_softmax and self.topk > 1:
            weights = _normalized(weights)
        return weights * self.scale, Routing(logits, chosen)

    def scores(self, logits: Tensor) -> Tensor:
        if self.function == "softmax":
            return logits.softmax(dim=-1)
        return logits.sigmoid() if self.function == "sigmoid" else F.softplus(logits).sqrt()

    def unbiased(self, routing: Routing) -> tuple[Tensor, Tensor]:
        """Each expert's probability, and the choice that no bias and no group would have swayed."""
        scores = self.scores(routing.logits)
        chances = scores if self.function == "softmax" else _normalized(scores)
        if self.expert_bias is None and not self.groups:
            return chances, routing.chosen
        return chances, chances.detach().topk(self.topk).indices

    def _choose(self, scores: Tensor) -> Tensor:
        if self.expert_bias is not None:
            scores = scores + self.expert_bias
        if self.groups and self.group_topk:
            grouped = scores.unflatten(-1, (self.groups, -1))
            worth = grouped.topk(self.topk // self.group_topk).values.sum(dim=-1)
            best = worth.topk(self.group_topk).indices
            is_shut = torch.ones_like(worth, dtype=torch.bool).scatter(-1, best, False)
            scores = grouped.masked_fill(is_shut[..., None], -torch.inf).flatten(-2)
        return scores.topk(self.topk).indices


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(dim=-1, keepdim=True) + 1e-20)


@torch.library.custom_op("megatron_lite::fp32_product", mutates_args=())
def fp32_product(rows: Tensor, weight: Tensor) -> Tensor:
    """16-bit factors have exact products in fp32, so a GPU need not widen them first."""
    if rows.itemsize == 2 and nvidia.multiplies_into_fp32(rows):
        return torch.mm(rows, weight.T, out_dtype=torch.float32)
    return rows.float() @ weight.float().T


fp32_product.register_fake(
    lambda rows, weight: rows.new_empty(rows.shape[0], weight.shape[0], dtype=torch.float32)
)


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows, weight)
        return fp32_product(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = context.saved_tensors
        for_rows, for_weight = context.needs_input_grad
        gradient = gradient.to(rows.dtype)
        return (
            input_gradient(gradient, weight, None) if for_rows else None,
            weight_gradient(gradient, rows, None, None)[0] if for_weight else None,
        )
