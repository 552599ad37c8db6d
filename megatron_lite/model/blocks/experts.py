"""A dropless mixture of experts: every token reaches all the experts that it chose."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.activation import activation
from megatron_lite.model.blocks.feed_forward import FeedForward
from megatron_lite.model.blocks.router import Router, Routing
from megatron_lite.model.kernels.grouped import grouped_project
from megatron_lite.model.kernels.linear import Linear
from megatron_lite.parallel.split import SplitModule


class MixtureOfExperts(SplitModule):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.num_experts = config.num_experts
        self.router = Router(config)
        self.experts = Experts(config, range(config.num_experts))
        inner, is_gated = config.moe_shared_expert_intermediate_size, config.moe_shared_expert_gate
        self.shared = FeedForward(replace(config, ffn_hidden_size=inner)) if inner else None
        self.shared_gate = Linear(config.hidden_size, 1, bias=False) if is_gated else None

    def forward(self, hidden: Tensor) -> tuple[Tensor, Routing]:
        weights, routing = self.router(hidden)
        given = map(self.split.copy_to_tensor_parallel, (hidden, weights, routing.chosen))
        output = self.split.reduce_from_tensor_parallel(self._routed(*given))
        if self.shared is not None:
            shared = self.shared(hidden)
            if self.shared_gate is not None:
                shared = shared * self.shared_gate(hidden).sigmoid()
            output = output + shared
        return output, routing

    def _routed(self, hidden: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Each of a token's choices is one row, and the rows are sorted by expert."""
        experts, order = chosen.flatten().sort(stable=True)
        places = torch.arange(order.shape[0], device=order.device)
        rows_of = torch.empty_like(order).scatter(0, order, places).view(-1, chosen.shape[-1])
        token_of = order // chosen.shape[-1]
        loads = experts.new_zeros(self.num_experts).scatter_add(0, experts, torch.ones_like(order))

        rows = Dispatch.apply(hidden.flatten(0, 1), token_of, rows_of)
        rows = self.experts(rows, weights.flatten().index_select(0, order), loads)
        return Combine.apply(rows, token_of, rows_of).view_as(hidden)


class Experts(nn.Module):
    """Feed-forward blocks whose matrices are stacked. Checkpoints know each by its own name."""

    def __init__(self, config: ModelConfig, own: range) -> None:
        super().__init__()
        self.own = own
        width, inner = config.hidden_size, config.expert_ffn_size
        self.activation, self.is_gated = activation(config), config.gated_mlp
        first = ("gate", "up") if self.is_gated else ("up",)
        self.gate_up = nn.Parameter(torch.empty(len(own), len(first) * inner, width))
        self.down = nn.Parameter(torch.empty(len(own), width, inner))
        self.holds = {
            "gate_up": [f"experts.{n}.{name}.weight" for n in own for name in first],
            "down": [f"experts.{n}.down.weight" for n in own],
        }

    def forward(self, rows: Tensor, weights: Tensor, loads: Tensor) -> Tensor:
        """The first `loads[0]` of the [rows, width] are for the first expert, and so on."""
        ends = loads.cumsum(dim=0, dtype=torch.int32)
        inner = self.project("gate_up", rows, ends)
        gate, up = inner.chunk(2, dim=-1) if self.is_gated else (None, inner)
        # Weighting comes before the last product, whose wide result then need not be kept.
        inner = (self.activation(gate, up) * weights[:, None]).to(rows.dtype)
        return self.project("down", inner, ends)

    def project(self, name: str, rows: Tensor, ends: Tensor) -> Tensor:
        """LoRA overrides this."""
        return grouped_project(rows, getattr(self, name), ends)


def _sum_of_rows(rows: Tensor, rows_of: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # The compiler fuses this with its neighbours.
        return rows[rows_of].sum(dim=1)
    return F.embedding_bag(rows_of, rows.detach(), mode="sum")


class Dispatch(torch.autograd.Function):
    """[tokens, width] -> [rows, width]. It and `Combine` are each other's gradient. Autograd's own
    would scatter with atomic additions, whose order on a GPU changes from run to run.
    """

    @staticmethod
    def forward(context: Any, tokens: Tensor, token_of: Tensor, rows_of: Tensor) -> Tensor:
        context.save_for_backward(rows_of)
        return tokens.index_select(0, token_of)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _sum_of_rows(gradient, *context.saved_tensors), None, None


class Combine(torch.autograd.Function):
    """[rows, width] -> [tokens, width]: the sum of each token's rows."""

    @staticmethod
    def forward(context: Any, rows: Tensor, token_of: Tensor, rows_of: Tensor) -> Tensor:
        context.save_for_backward(token_of)
        return _sum_of_rows(rows, rows_of)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, *context.saved_tensors), None, None
