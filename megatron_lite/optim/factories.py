"""The table from --optimizer names to optimizers. Looking a name up needs no torch."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_lite.config.sections.optimizer import OptimizerConfig

if TYPE_CHECKING:
    from torch.optim import Optimizer

# Each group has "params", "lr", "weight_decay" and a "name": matrices, embeddings or vectors.
ParameterGroups = list[dict[str, Any]]
OptimizerFactory = Callable[[ParameterGroups, OptimizerConfig], "Optimizer"]


def _adam(groups: ParameterGroups, config: OptimizerConfig) -> "Optimizer":
    from torch.optim import Adam

    betas = (config.adam_beta1, config.adam_beta2)
    return Adam(groups, betas=betas, eps=config.adam_eps, fused=True)


def _adamw(groups: ParameterGroups, config: OptimizerConfig) -> "Optimizer":
    from torch.optim import AdamW

    betas = (config.adam_beta1, config.adam_beta2)
    return AdamW(groups, betas=betas, eps=config.adam_eps, fused=True)


def _adamw8bit(groups: ParameterGroups, config: OptimizerConfig) -> "Optimizer":
    from megatron_lite.optim.adamw8bit import PortableAdamW8bit

    return PortableAdamW8bit(groups, config)


def _sgd(groups: ParameterGroups, config: OptimizerConfig) -> "Optimizer":
    from torch.optim import SGD

    return SGD(groups, momentum=config.sgd_momentum, fused=True)


def _sophia(groups: ParameterGroups, config: OptimizerConfig) -> "Optimizer":
    from megatron_lite.optim.sophia import Sophia

    return Sophia(groups, config)


def _lion(groups: ParameterGroups, config: OptimizerConfig) -> "Optimizer":
    from megatron_lite.optim.lion import Lion

    return Lion(groups, config)


def _muon(groups: ParameterGroups, config: OptimizerConfig) -> "Optimizer":
    from megatron_lite.optim.muon import Muon

    return Muon(groups, config)


OPTIMIZER_FACTORIES: dict[str, OptimizerFactory] = {
    "adam": _adam,
    "adamw": _adamw,
    "adamw8bit": _adamw8bit,
    "sgd": _sgd,
    "sophiag": _sophia,
    "lion": _lion,
    "muon": _muon,
}
