"""Pretraining on DeepSpeed. The names in __all__ are the public API; the rest is internal."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_lite.cli import main
    from megatron_lite.config.sections.model import ModelConfig
    from megatron_lite.data.blend.dataset_config import DatasetConfig
    from megatron_lite.model.blocks.own import BLOCKS, AttentionContext
    from megatron_lite.model.blocks.parallel_linear import ColumnParallelLinear, RowParallelLinear
    from megatron_lite.model.multipliers import PARAMETER_GROUPS, ParameterGroup
    from megatron_lite.model.token_loss import LOSS_TERMS, TokenLoss
    from megatron_lite.monitoring.metrics import TrainingMetrics
    from megatron_lite.optim.factories import OPTIMIZER_FACTORIES
    from megatron_lite.runtime.errors import UserError
    from megatron_lite.runtime.tracer import PerformanceTracer
    from megatron_lite.training.callbacks import CALLBACKS, Callback, Run

__version__ = "0.2.0"
__all__ = [
    "BLOCKS",
    "CALLBACKS",
    "LOSS_TERMS",
    "OPTIMIZER_FACTORIES",
    "PARAMETER_GROUPS",
    "AttentionContext",
    "Callback",
    "ColumnParallelLinear",
    "DatasetConfig",
    "ModelConfig",
    "ParameterGroup",
    "PerformanceTracer",
    "RowParallelLinear",
    "Run",
    "TokenLoss",
    "TrainingMetrics",
    "UserError",
    "main",
]

# Imported on first use, so that preprocessing and --help never wait for torch.
_HOMES = {
    "cli": ("main",),
    "config.sections.model": ("ModelConfig",),
    "data.blend.dataset_config": ("DatasetConfig",),
    "model.blocks.own": ("BLOCKS", "AttentionContext"),
    "model.blocks.parallel_linear": ("ColumnParallelLinear", "RowParallelLinear"),
    "model.multipliers": ("PARAMETER_GROUPS", "ParameterGroup"),
    "model.token_loss": ("LOSS_TERMS", "TokenLoss"),
    "monitoring.metrics": ("TrainingMetrics",),
    "optim.factories": ("OPTIMIZER_FACTORIES",),
    "runtime.errors": ("UserError",),
    "runtime.tracer": ("PerformanceTracer",),
    "training.callbacks": ("CALLBACKS", "Callback", "Run"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
