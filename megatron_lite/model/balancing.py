"""Keeping experts evenly loaded: the routers' losses, the loss-free bias, and the loads to log.

All of it happens outside the layers, on what their routers report, so recomputing a layer counts
nothing twice. A step's counts start at its first micro-batch, so no pass before that one counts.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.data.batch import Batch
from megatron_lite.model.blocks.router import Router, Routing
from megatron_lite.model.micro_batch import MicroBatch, example_numbers
from megatron_lite.model.objective import LossTerm
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.parallel.split import Split

# By Megatron's name for each kind, the term under which it is logged.
TERMS = {
    "aux_loss": "load_balancing",
    "seq_aux_loss": "seq_load_balancing",
    "global_aux_loss": "global_load_balancing",
    "z_loss": "router_z",
}


class Balancing:
    mesh = Mesh()

    def __init__(self, config: ModelConfig, own_layers: Any) -> None:
        """`own_layers` are this rank's, by their index as text."""
        self.config, self.layers = config, config.expert_layers
        self.routers: dict[int, Router] = {
            n: own_layers[str(n)].mlp.router for n in self.layers if str(n) in own_layers
        }
        self.coefficients = config.router_losses
        self._loads: dict[int, Tensor] = {}  # by layer: [experts], of this step and rank
        self._running: dict[int, Tensor] = {}  # global_aux_loss's, of this step and all ranks

    @property
    def loss_terms(self) -> list[LossTerm]:
        """As in Megatron, each layer's loss is trained in full, and their mean is logged."""
        layers = len(self.layers)

        def count(batch: Batch) -> int:
            numbers = example_numbers(batch)
            return layers * int(batch.tokens.size if numbers is None else np.count_nonzero(numbers))

        return [LossTerm(TERMS[kind], c * layers, count) for kind, c in self.coefficients.items()]

    def losses(
        self, layer: int, routing: Routing, batch: MicroBatch, split: Split
    ) -> dict[str, Tensor]:
        """Count the layer's loads, and return its losses, each summed over own tokens."""
        # Each token's sequence, from 1. Padding has 0, and is left out of everything.
        if batch.example_numbers is None:
            count = len(batch.tokens)
            sequence = torch.arange(1, count + 1, device=batch.tokens.device)[:, None]
        else:
            count, sequence = batch.example_count, split.own_tokens(batch.example_numbers)

        def loads_of(chosen: Tensor) -> Tensor:  # [sequences, experts]
            places = (sequence[..., None] * self.config.num_experts + chosen).flatten()
            loads = places.new_zeros((count + 1) * self.config.num_experts)
            return loads.scatter_add_(0, places, torch.ones_like(places)).view(count + 1, -1)[1:]

        loads = loads_of(routing.chosen)
        _accumulate(self._loads, layer, loads.sum(dim=0), batch)
        sums, is_real = {}, sequence > 0
        if "z_loss" in self.coefficients:
            sums[TERMS["z_loss"]] = (routing.logits.logsumexp(dim=-1).square() * is_real).sum()
        if not (kinds := [kind for kind in self.coefficients if kind != "z_loss"]):
            return sums

        chances, chosen = self.routers[layer].unbiased(routing)
        loads = split.sum_over_sequence(loads if chosen is routing.chosen else loads_of(chosen))
        for kind in kinds:  # They differ only in whose choices make up an expert's share.
            pooled = loads if kind == "seq_aux_loss" else loads.sum(dim=0, keepdim=True)
            if kind == "global_aux_loss":
                pooled = _accumulate(self._running, layer, self.mesh.batch.sum_(pooled), batch)
            shares = (pooled / pooled.sum(dim=1, keepdim=True).clamp(min=1)).expand(count, -1)
            shares = shares[(sequence - 1).clamp(min=0)] * is_real[..., None]
            sums[TERMS[kind]] = self.config.num_experts * (shares * chances).sum()
        return sums

    def finish_step(self, split: Split) -> dict[int, list[int]]:
        """Move the biases, and return the loads of the whole step in every layer of the model."""
        mesh, shape = self.mesh, (len(self.layers), self.config.num_experts)
        loads = torch.zeros(shape, dtype=torch.int64, device=mesh.device)
        row_of = dict(zip(self.layers, loads, strict=True))
        if split.sequence.size > 1 or mesh.tensor.rank == 0:  # Others would repeat its tokens.
            for layer, own in self._loads.items():
                row_of[layer].copy_(own)
        mesh.world.sum_(loads)
        for layer, router in self.routers.items():
            if router.expert_bias is not None:
                direction = (row_of[layer].sum() - shape[1] * row_of[layer]).sign()
                router.expert_bias.add_(direction, alpha=self.config.moe_router_bias_update_rate)
        return dict(zip(self.layers, loads.tolist(), strict=True))


def _accumulate(totals: dict[int, Tensor], layer: int, counts: Tensor, batch: MicroBatch) -> Tensor:
    totals[layer] = counts if batch.is_first else totals[layer] + counts
    return totals[layer]
