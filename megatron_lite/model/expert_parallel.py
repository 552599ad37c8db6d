"""Expert parallelism, applied to the plain decoder from outside."""

import torch
from torch import Tensor

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.experts import Experts, MixtureOfExperts
from megatron_lite.model.decoder import Decoder
from megatron_lite.parallel.collectives import Ranks, ranks_of
from megatron_lite.parallel.expert import plan_exchange, send_back, send_to_experts
from megatron_lite.parallel.mesh import Mesh


def apply_expert_parallelism(model: Decoder, mesh: Mesh) -> None:
    """Leave a model on `meta` this rank's experts. It comes before tensor parallelism."""
    model.balancing.mesh = mesh
    if mesh.expert.size == 1:
        return
    torch._dynamo.config.capture_dynamic_output_shape_ops = True  # such as `plan_exchange`
    with torch.device("meta"):
        for block in [each for each in model.modules() if isinstance(each, MixtureOfExperts)]:
            block.experts = ParallelExperts(model.config, ranks_of(mesh.expert))


class ParallelExperts(Experts):
    """Holds one run of the experts, and takes rows for all of them."""

    def __init__(self, config: ModelConfig, ranks: Ranks) -> None:
        count = config.num_experts // ranks.size
        super().__init__(config, range(ranks.rank * count, (ranks.rank + 1) * count))
        self.ranks = ranks.size
        self.group = ranks.name

    def forward(self, rows: Tensor, weights: Tensor, loads: Tensor) -> Tensor:
        sizes, own_loads, order = plan_exchange(loads, self.ranks, self.group)
        arrived, their_weights = send_to_experts([rows, weights], sizes, order, self.group)
        results = super().forward(arrived, their_weights, own_loads)
        return send_back([results], sizes, order, self.group, rows.shape[0])[0]
