"""One launch of a run, from the flags to the export."""

import gc
import logging
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from pathlib import Path

from megatron_lite.config.pipeline_split import embedding_ranks
from megatron_lite.config.train import TrainConfig
from megatron_lite.engine import device as devices
from megatron_lite.engine.distributed import hosts_of, join, temporary_groups
from megatron_lite.engine.engine import Engine
from megatron_lite.engine.gloo import calm_polling_threads
from megatron_lite.monitoring.metrics import TrainingMetrics
from megatron_lite.monitoring.profiler import Profiler
from megatron_lite.parallel.agreement import on_first_rank
from megatron_lite.parallel.axes import CONTEXT, EXPERT, PIPELINE, TENSOR
from megatron_lite.parallel.mesh import Mesh, build_mesh
from megatron_lite.runtime.atomic import write_text
from megatron_lite.runtime.errors import counted
from megatron_lite.runtime.launch import Launch
from megatron_lite.runtime.tracer import PerformanceTracer
from megatron_lite.training import run_folder
from megatron_lite.training.callbacks import CallbackRunner
from megatron_lite.training.export import export_run
from megatron_lite.training.kept_exclusions import keep_exclusions
from megatron_lite.training.launch_record import LaunchRecord
from megatron_lite.training.loading import Misread, load_state
from megatron_lite.training.models import out_of_memory_explained, start_engine
from megatron_lite.training.plan.prepare import RunPlan
from megatron_lite.training.stalls import StallWatch
from megatron_lite.training.startup import (
    MakePlan,
    pinned_start,
    plan_on_every_rank,
    with_complete_start,
)
from megatron_lite.training.steps.loop import Loop
from megatron_lite.training.steps.reporter import Reporter
from megatron_lite.training.steps.saving import Saver
from megatron_lite.training.stopping import StopConditions

logger = logging.getLogger(__name__)


@out_of_memory_explained()
def run_job(
    config: TrainConfig,
    make_plan: MakePlan,
    launch: Launch,
    stop: StopConditions,
    tracer: PerformanceTracer,
    plan: RunPlan | None,
) -> bool:
    """Whether the run is finished.

    A single rank comes with its plan made: it can refuse bad input before importing torch.
    """
    layout, save = config.parallel, config.checkpoint.save
    ranks = join(launch, timedelta(minutes=layout.distributed_timeout_minutes))
    if ranks.world.from_first(stop.kill_switch_is_set()):
        logger.info("Not starting: --kill-switch-file %s exists.", stop.config.kill_switch_file)
        return False

    with ExitStack() as stack:
        seconds = 60 * layout.distributed_timeout_minutes
        watch = stack.enter_context(StallWatch(ranks.world, seconds, tracer))
        if plan is None:
            with tracer.span("dataset"):
                plan = plan_on_every_rank(make_plan, config.data, ranks, {})
        stack.enter_context(stop)
        stack.enter_context(temporary_groups())
        if save:
            stack.enter_context(run_folder.claimed(Path(save), ranks))
        folder = Path(save) if save and ranks.world.rank == 0 else None
        record = stack.enter_context(LaunchRecord(folder, stop, tracer, watch))
        plan = with_complete_start(plan, make_plan, ranks, thorough=False)
        sizes = {
            PIPELINE: layout.pipeline_model_parallel_size,
            TENSOR: layout.tensor_model_parallel_size,
            CONTEXT: layout.context_parallel_size,
            EXPERT: layout.expert_model_parallel_size,
        }
        mesh = build_mesh(ranks.device, sizes, embedding_ranks(plan.config))
        at_end = plan.start.progress.iteration >= plan.batches.total_iterations
        mark = Path(save or "", run_folder.FINISHED_FILE)
        finished = at_end and ranks.world.from_first(bool(save) and mark.exists())
        if finished:
            logger.info("The run is complete, at step %d.", plan.start.progress.iteration)
        else:
            was_misread = True
            with suppress(Misread):
                finished, was_misread = _train(plan, mesh, stop, tracer, record), False
            if was_misread:  # The files' own checksums tell which is damaged.
                gc.collect()  # Frees the first model.
                plan = with_complete_start(plan, make_plan, ranks, thorough=True)
                finished = _train(plan, mesh, stop, tracer, record)
        if finished and save:
            on_first_rank(ranks, lambda: _finish(plan.config, mark))
    return finished


def _introduce(plan: RunPlan, engine: Engine) -> None:
    mesh, start, batches = engine.mesh, plan.start, plan.batches
    further = {
        "context": mesh.context.size,
        "expert": plan.config.parallel.expert_model_parallel_size,
    }
    logger.info(
        "Training %s parameters in %s on %d x %s (data %d, pipeline %d, tensor %d, %sZeRO-%d) "
        "for %s.",
        f"{engine.state.parameter_count():,}",
        str(engine.dtype).removeprefix("torch.")
        + " and fp8" * bool(plan.config.precision.fp8_format),
        mesh.world.size,
        devices.device_name(mesh.device),
        *(mesh.batch.size, mesh.pipeline.size, mesh.tensor.size),
        "".join(f"{axis} {size}, " for axis, size in further.items() if size > 1),
        plan.config.parallel.zero_stage,
        counted(batches.total_iterations - start.progress.origin[0], "step"),
    )
    if start.source is None:
        logger.info("Starting from random weights.")
    elif start.continues:
        logger.info(
            "Resuming after step %d of %s", start.progress.iteration, start.source.description
        )
    else:
        logger.info("Starting from the weights of %s", start.source.description)
    if not plan.config.checkpoint.save:
        logger.warning("Without --save, nothing of this run is kept.")
    if mesh.world.rank == 0:
        ahead = range(start.progress.consumed_samples, batches.total_samples)
        logger.info("%s", plan.datasets.train.summary(ahead))


def _train(
    plan: RunPlan, mesh: Mesh, stop: StopConditions, tracer: PerformanceTracer, record: LaunchRecord
) -> bool:
    config = plan.config
    hosts = hosts_of(range(mesh.world.size)) if mesh.world.rank == 0 else []
    record.begin(plan, mesh, hosts)
    devices.share_cores(mesh)
    profiler = Profiler(config.logging, mesh.world.rank, config.checkpoint.save)
    with profiler, ExitStack() as stack:  # It must outlast the engine's last messages.
        with pinned_start(plan.start, mesh.world):
            engine = stack.enter_context(closing(start_engine(plan, mesh, tracer)))
            load_state(engine, plan)
        _introduce(plan, engine)
        if config.checkpoint.save and mesh.world.rank == 0:
            run_folder.begin_run(Path(config.checkpoint.save), config, plan.start)
            keep_exclusions(Path(config.checkpoint.save), plan.datasets)
        metrics = stack.enter_context(_metrics(plan, mesh, hosts)) if mesh.world.rank == 0 else None
        saver = None
        if config.checkpoint.save:
            saver = stack.enter_context(Saver(Path(config.checkpoint.save), plan, engine, tracer))
        if mesh.device.type == "cpu":
            devices.tune_host_allocator(keep_freed=config.parallel.zero_stage < 3)
            calm_polling_threads()
        reporter = Reporter(plan, engine, tracer, metrics)
        chosen = plan.extensions.callbacks
        callbacks = CallbackRunner(chosen, plan.start.progress, engine.state, metrics, stop)
        return Loop(plan, engine, reporter, callbacks, saver, stop, tracer, profiler).run()


def _metrics(plan: RunPlan, mesh: Mesh, hosts: list[str]) -> TrainingMetrics:
    return TrainingMetrics(
        plan.config,
        start=plan.start.progress,
        total_iterations=plan.batches.total_iterations,
        world_size=mesh.world.size,
        device_name=devices.device_name(mesh.device),
        token_work=examples.token_work if (examples := plan.datasets.examples) else (),
        hosts=hosts,
    )


def _finish(config: TrainConfig, mark: Path) -> None:
    if config.export.export_hf:
        export_run(config)
    write_text(mark, "")
