"""What the families with experts share: their tensor names, their layers, and balancing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_lite.config.layer_pattern import pattern_text
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families import llama
from megatron_lite.families.rotary import RotaryFamily

_OF_EXPERTS = ("moe_", "num_experts", "renormalized")


def projections(ours: str, theirs: str) -> dict[str, str]:
    return {
        f"layers.{{}}.mlp.{ours}.{name}": f"model.layers.{{}}.mlp.{theirs}.{name}_proj"
        for name in ("gate", "up", "down")
    }


MODULES = (
    llama.NAMES.modules
    | {"layers.{}.mlp.router": "model.layers.{}.mlp.gate"}
    | projections("experts.{}", "experts.{}")
)


@dataclass(frozen=True)
class MixtureFamily(RotaryFamily):
    """By itself, a family with a softmax router and with experts in every layer."""

    balance: float = 0.001  # transformers' default of router_aux_loss_coef

    def suits(self, config: ModelConfig) -> bool:
        return config.num_experts > 1

    def read(self, stated: Mapping[str, Any], refused: dict[str, Any]) -> dict[str, Any]:
        values = super().read(stated, refused)
        pattern = [self.has_experts(stated, layer) for layer in range(values["num_layers"])]
        if not any(pattern):
            return {k: v for k, v in values.items() if not k.startswith(_OF_EXPERTS)}
        if values["num_experts"] == 1:
            refused["the number of experts"] = 1
        values["moe_layer_freq"] = "1" if all(pattern) else pattern_text(pattern)
        # transformers pools the micro-batch. Row by row, the loss is the same under every layout.
        values["moe_router_load_balancing_type"] = "seq_aux_loss"
        values |= self.read_router(stated, values, sum(pattern), refused)
        return values

    def has_experts(self, stated: Mapping[str, Any], layer: int) -> bool:
        return True

    def read_router(
        self,
        stated: Mapping[str, Any],
        values: dict[str, Any],
        layers: int,
        refused: dict[str, Any],
    ) -> dict[str, Any]:
        """transformers' loss is a mean over the layers, and top-k when the loads are even.
        Megatron's is a sum of terms that are then 1.
        """
        weight = float(stated.get("router_aux_loss_coef", self.balance) or 0)
        return {
            "moe_aux_loss_coeff": weight * values["moe_router_topk"] / layers,
            "moe_router_pre_softmax": not values.pop("renormalized", True),
        }

    def write(self, config: ModelConfig, activation: str | None) -> dict[str, Any]:
        written = super().write(config, activation) | self.write_router(config)
        if "moe_intermediate_size" not in written:
            written["intermediate_size"] = config.expert_ffn_size
        return written

    def write_router(self, config: ModelConfig) -> dict[str, Any]:
        losses = zip(config.moe_router_load_balancing_type, config.moe_aux_loss_coeff, strict=False)
        weight = sum(weight for kind, weight in losses if kind != "none")
        layers = sum(map(config.has_experts, range(config.num_layers)))
        return {"router_aux_loss_coef": round(weight * layers / config.moe_router_topk, 12)}
