"""Building this rank's part of the model, and giving the engine its starting values."""

import logging
import socket

import torch
from torch import Tensor

from megatron_lite.engine.device import choose_dtype, choose_kernels, missing_compiler
from megatron_lite.engine.engine import Engine
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.decoder_spec import VOCABULARY_TENSORS, count_parameters
from megatron_lite.model.initial_weights import initial_weight, with_rows_for_new_tokens
from megatron_lite.model.recompute import wrap_blocks
from megatron_lite.model.stages import split_layers
from megatron_lite.model.tensor_parallel import apply_tensor_parallelism
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.parallel.agreement import on_every_rank
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.tracer import PerformanceTracer
from megatron_lite.training.memory_check import check_state_fits
from megatron_lite.training.prepare import RunPlan
from megatron_lite.training.startup import asking_hub_once_a_host

logger = logging.getLogger(__name__)

# A rank's work above which compiling repays its minute: roughly a quarter of an hour of training.
COMPILE_FROM_FLOP_ON_CPU = 1e14
COMPILE_FROM_FLOP_ON_ACCELERATOR = 1e17
COMPILE_BACKEND = "inductor"


def start_engine(plan: RunPlan, mesh: Mesh, tracer: PerformanceTracer) -> Engine:
    config, start = plan.config, plan.start
    dtype = choose_dtype(config.precision, mesh.device)
    fixed_shapes = plan.base is None and plan.datasets.examples is None
    choose_kernels(mesh.device, tf32=config.precision.tf32, fixed_shapes=fixed_shapes)
    ranks_on_host = mesh.world.gather_objects(socket.gethostname()).count(socket.gethostname())
    on_every_rank(mesh, lambda: check_state_fits(plan, mesh, dtype, ranks_on_host))

    model = asking_hub_once_a_host(mesh, lambda: _own_part_of_model(plan, mesh, dtype))
    backend = COMPILE_BACKEND if _should_compile(plan, mesh) else None
    wrap_blocks(model, config.parallel.recompute_granularity, backend)

    engine = Engine(model, config, dtype, mesh, tracer)
    engine.state.load(
        lambda name: _starting_weight(plan, model, name),
        optimizer_from=start.source if start.with_optimizer else None,
    )
    engine.restore_loss_scaler(start.progress.loss_scaler)
    return engine


def _own_part_of_model(plan: RunPlan, mesh: Mesh, dtype: torch.dtype) -> TrainableModel:
    config = plan.config
    if plan.base is not None:
        special_ids = plan.datasets.examples.special_ids if plan.datasets.examples else ()
        return plan.base.build(config, plan.tokenizer, dtype, mesh.device, special_ids)
    if plan.start.source is not None:
        plan.start.source.weight("head.norm.weight")  # The first read fetches and checks the files.
    stages = split_layers(config.model, config.batch.seq_length, mesh.pipeline.size)
    if len(stages) > 1:
        logger.info("Layers by pipeline stage: %s", ", ".join(str(len(s)) for s in stages))
    model = Decoder(
        config.model,
        stages[mesh.pipeline.rank],
        with_embedding=mesh.is_first_stage,
        with_head=mesh.is_last_stage,
    )
    apply_tensor_parallelism(model, mesh.tensor)
    return model


def _starting_weight(plan: RunPlan, model: TrainableModel, name: str) -> Tensor:
    source, config = plan.start.source, plan.config
    if source is None:
        return initial_weight(model.specs[name], config.batch.seed, name)
    weight = source.weight(name)
    if source.native and name in VOCABULARY_TENSORS:
        return with_rows_for_new_tokens(weight, config.model.vocab_size)
    return weight


def _should_compile(plan: RunPlan, mesh: Mesh) -> bool:
    wanted = plan.config.parallel.compile
    if wanted is None and plan.base is None:
        # By the whole run and not what is left of it, so that a resume decides the same way.
        tokens = plan.batches.total_samples * plan.config.batch.seq_length
        work = 6 * count_parameters(plan.config.model) * tokens / plan.world_size
        on_cpu = mesh.device.type == "cpu"
        wanted = work > (COMPILE_FROM_FLOP_ON_CPU if on_cpu else COMPILE_FROM_FLOP_ON_ACCELERATOR)
    if not wanted:
        return False
    if missing := next(
        filter(None, mesh.world.gather_objects(missing_compiler(mesh.device))), None
    ):
        logger.warning("torch.compile needs %s, which is missing, so layers run eagerly.", missing)
        return False
    logger.info("Compiling the layers, so the first step is slow (--no-compile turns this off).")
    return True
