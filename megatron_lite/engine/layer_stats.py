"""What --log-layer-stats measures in one step, with the same result under every layout."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from megatron_lite.engine.shards import Shard, Shards
from megatron_lite.engine.zero import Zero
from megatron_lite.model.activation_stats import ActivationStats
from megatron_lite.model.decoder import Decoder

_RUN = 2**22  # elements that are held in fp64 at a time


class LayerStats:
    """Make one before the step's passes. All ranks call both methods."""

    def __init__(self, zero: Zero, shards: Shards) -> None:
        model = zero.model
        assert isinstance(model, Decoder)
        self._zero, self._mesh = zero, shards.mesh
        layers = model.config.num_layers + model.config.mtp_num_layers
        self._parts = ["embedding", *map(str, range(layers)), "head"]
        # A tied matrix goes to the later of its two holders, which is the embedding.
        modules = {"head": model.head, "embedding": model.embedding, **model.layers}
        part_of = {p: part for part, held in modules.items() if held for p in held.parameters()}
        self._shards = [(part_of[shard.parameter], shard) for shard in shards.counted_once()]
        self._sums: dict[tuple[str, str], Tensor | float] = defaultdict(float)  # by kind and part
        self._activations = ActivationStats(model)

    def before_update(self) -> None:
        """Once the gradients are reduced. The weights are copied to the host, which has room."""
        self._activations.close()
        self._loss_scale = self._zero.scaler.scale
        self._old_weights = [_weights(shard).to("cpu", copy=True) for _, shard in self._shards]
        for part, shard in self._shards:
            gradient = self._zero.gradient_of(shard.parameter, shard.in_partition)
            self._sums["gradient", part] += _squares(gradient)
            self._sums["weight", part] += _squares(_weights(shard))

    def after_update(self) -> dict[str, dict[str, float]]:
        """By statistic, and then by layer or part. One that a part lacks is left out."""
        for (part, shard), old in zip(self._shards, self._old_weights, strict=True):
            new = _weights(shard)
            self._sums["update", part] += _squares(old.to(new.device).sub_(new))
        # Tensor ranks that have the same tokens multiply both sums alike.
        for part, (squares, count) in self._activations.squares.items():
            self._sums["output", part], self._sums["count", part] = squares, count
        gradients, weights = self._total("gradient"), self._total("weight")
        return {
            "grad_norm": {
                part: math.sqrt(gradients[part]) / self._loss_scale
                for part in self._parts
                if weights[part] or gradients[part]  # LoRA leaves parts frozen.
            },
            "update_ratio": _roots_of_ratios(self._total("update"), weights),
            "activation_rms": _roots_of_ratios(self._total("output"), self._total("count")),
            "max_attention_logit": self._largest_logits(),
        }

    def _largest_logits(self) -> dict[str, float]:
        found, mesh = self._activations.largest_logits, self._mesh
        own = [float(found.get(part, -math.inf)) for part in self._parts]
        largest = torch.stack(mesh.world.gather(torch.tensor(own, device=mesh.device))).amax(dim=0)
        pairs = zip(self._parts, largest.tolist(), strict=True)
        return {part: logit for part, logit in pairs if logit != -math.inf}

    def _total(self, kind: str) -> dict[str, float]:
        own = [float(self._sums[kind, part]) for part in self._parts]
        return dict(zip(self._parts, self._mesh.total(own, self._mesh.world), strict=True))


def _weights(shard: Shard) -> Tensor:
    return shard.partition.detach()[shard.in_partition]


def _squares(values: Tensor) -> Tensor | float:
    return sum(run.double().square().sum() for run in values.split(_RUN))


def _roots_of_ratios(above: dict[str, float], below: dict[str, float]) -> dict[str, float]:
    return {part: math.sqrt(above[part] / below[part]) for part in below if below[part]}
