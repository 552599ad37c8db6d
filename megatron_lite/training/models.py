"""Building this rank's part of the model, if it fits, and giving it to the engine."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megatron_lite.engine.device import (
    choose_dtype,
    choose_kernels,
    device_name,
    memory_bytes,
    missing_compiler,
)
from megatron_lite.engine.engine import Engine
from megatron_lite.model.recompute import wrap_blocks
from megatron_lite.parallel.agreement import on_every_rank
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.tracer import PerformanceTracer
from megatron_lite.training.plan.prepare import RunPlan
from megatron_lite.training.plan.state_memory import GB, least_memory_gb
from megatron_lite.training.startup import asking_hub_once_a_host

logger = logging.getLogger(__name__)

COMPILE_BACKEND = "inductor"
_FOR_STATE = (
    "Make the model smaller (--num-layers, --hidden-size), or spread it over more devices with "
    "--zero-stage 3, --tensor-model-parallel-size or --pipeline-model-parallel-size. "
    "--dry-run --world-size N --gpu-type TYPE lists the layouts that fit."
)


def start_engine(plan: RunPlan, mesh: Mesh, tracer: PerformanceTracer) -> Engine:
    config, backend, examples = plan.config, plan.backend, plan.datasets.examples
    dtype = choose_dtype(config.precision, mesh.device)
    fixed_shapes = backend.has_static_shapes and examples is None
    choose_kernels(mesh.device, tf32=config.precision.tf32, fixed_shapes=fixed_shapes)
    ranks_on_host = mesh.world.gather_objects(socket.gethostname()).count(socket.gethostname())
    on_every_rank(mesh, lambda: _check_state_fits(plan, mesh, dtype, ranks_on_host))

    special_ids = examples.special_ids if examples else ()
    for statistic in asking_hub_once_a_host(
        mesh, lambda: backend.read_share(config, mesh, plan.tokenizer, special_ids)
    ):
        mesh.world.sum_(statistic)
    model = asking_hub_once_a_host(
        mesh, lambda: backend.build(config, mesh, dtype, plan.tokenizer, special_ids)
    )
    compiler = COMPILE_BACKEND if _should_compile(plan, mesh) else None
    wrap_blocks(model, config.parallel.recompute_granularity, compiler)

    return Engine(model, backend.as_built(config), dtype, mesh, tracer)


def _should_compile(plan: RunPlan, mesh: Mesh) -> bool:
    if not plan.wants_compiling(on_cpu=mesh.device.type == "cpu"):
        return False
    if missing := next(
        filter(None, mesh.world.gather_objects(missing_compiler(mesh.device))), None
    ):
        logger.warning("torch.compile needs %s, which is missing, so layers run eagerly.", missing)
        return False
    logger.info("Compiling the layers, so the first step is slow (--no-compile turns this off).")
    return True


def _check_state_fits(plan: RunPlan, mesh: Mesh, dtype: torch.dtype, ranks_on_host: int) -> None:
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
