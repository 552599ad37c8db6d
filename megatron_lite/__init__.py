"""Pretraining on DeepSpeed. The names in __all__ are the public API; the rest is internal."""

import importlib
from typing import Any

__version__ = "0.1.0"
__all__ = [
    "OPTIMIZER_FACTORIES",
    "PARAMETER_GROUPS",
    "DatasetConfig",
    "ParameterGroup",
    "PerformanceTracer",
    "TrainingMetrics",
    "UserError",
    "main",
]

# Imported on first use, so that preprocessing and --help never wait for torch.
_HOMES = {
    "OPTIMIZER_FACTORIES": "optim.factories",
    "PARAMETER_GROUPS": "model.multipliers",
    "DatasetConfig": "data.blend.dataset_config",
    "ParameterGroup": "model.multipliers",
    "PerformanceTracer": "runtime.tracer",
    "TrainingMetrics": "monitoring.metrics",
    "UserError": "runtime.errors",
    "main": "cli",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
