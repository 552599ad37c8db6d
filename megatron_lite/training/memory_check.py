"""Saying what to change when a model does not fit, before the start if that is plain already."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megatron_lite.engine.device import device_name, memory_bytes
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.errors import UserError
from megatron_lite.training.prepare import RunPlan
from megatron_lite.training.state_memory import GB, least_memory_gb

_FOR_STATE = (
    "Make the model smaller (--num-layers, --hidden-size), or spread it over more devices with "
    "--zero-stage 3, --tensor-model-parallel-size or --pipeline-model-parallel-size. "
    "--dry-run --world-size N --gpu-type TYPE lists the layouts that fit."
)


def check_state_fits(plan: RunPlan, mesh: Mesh, dtype: torch.dtype, ranks_on_host: int) -> None:
    """Counts only what must be held, so a model that could run is never refused."""
    size, trained = plan.backend.parameter_counts(plan.config, mesh.pipeline.rank)
    needed = least_memory_gb(plan.config, mesh.shards.size, dtype.itemsize, size, trained)
    on_cpu = mesh.device.type == "cpu"
    available = memory_bytes(mesh.device) / GB / (ranks_on_host if on_cpu else 1)
    if needed > available:
        place = "this host" if on_cpu else f"its {device_name(mesh.device)}"
        raise UserError(
            f"The model does not fit in memory: a rank needs {needed:,.1f} GB for weights, "
            f"gradients and optimizer state, and has {available:,.1f} GB on {place}. {_FOR_STATE}"
        )


@contextmanager
def out_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (is_memory or "can't allocate memory" in str(error)):
            raise
        cause = ". ".join(str(error).split(". ")[:3]).strip()
        raise UserError(
            "The run is out of memory. Lower --micro-batch-size, or pass --recompute-granularity "
            f"full; neither changes the result. If that is not enough: {_FOR_STATE} ({cause})"
        ) from None
