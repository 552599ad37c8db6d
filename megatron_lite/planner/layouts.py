"""The layouts of a run that fit on a GPU, fastest first."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megatron_lite.config.layout import (
    LAYOUT_OPTIONS,
    SPLIT_OPTIONS,
    batch_divides,
    decoder_split_faults,
    divisors,
    layout_faults,
    workable_layouts,
)
from megatron_lite.config.pipeline_split import STAGE_OPTIONS
from megatron_lite.config.train import TrainConfig
from megatron_lite.model.blocks.own_spec import own_split_faults
from megatron_lite.model.fp8_spec import fp8_faults
from megatron_lite.monitoring.flops import GpuSpec
from megatron_lite.planner.memory import rank_memory
from megatron_lite.planner.speed import GPUS_IN_A_HOST, seconds_per_step
from megatron_lite.planner.workload import Workload

# The rest goes to the driver, to NCCL's buffers and to the allocator's fragments.
USABLE_SHARE = 0.9
MOST_CHUNKS = 8
FEWEST_CONTEXT_TOKENS = 2048  # of a sequence, on a context rank
_RECOMPUTATION = (None, "selective", "full")


@dataclass(frozen=True)
class Candidate:
    config: TrainConfig
    memory_gb: float
    seconds_per_step: float

    @property
    def options(self) -> dict[str, Any]:
        names = (*LAYOUT_OPTIONS, *STAGE_OPTIONS, "recompute_granularity")
        values = {name: getattr(self.config.parallel, name) for name in names}
        return values | {"micro_batch_size": self.config.batch.micro_batch_size}


def fitting_layouts(config: TrainConfig, world_size: int, gpu: GpuSpec) -> list[Candidate]:
    """Each layout once, with its best chunks, micro-batch and recomputation. State is offloaded
    only where the same split does not fit otherwise. All give the same result.
    """
    found: list[Candidate] = []
    fitting_splits = set()
    for layout in sorted(
        _layouts(config, world_size), key=lambda run: run.parallel.offload_optimizer
    ):
        split = tuple(getattr(layout.parallel, name) for name in SPLIT_OPTIONS)
        if layout.parallel.offload_optimizer and split in fitting_splits:
            continue
        if fitting := list(_fitting_variants(layout, world_size, gpu)):
            found.append(min(fitting, key=_seconds))
            fitting_splits |= set() if layout.parallel.offload_optimizer else {split}
    return sorted(found, key=_seconds)


def fitting_addition(config: TrainConfig, world_size: int, gpu: GpuSpec) -> Candidate | None:
    """The fastest way to fit that keeps the parallel sizes and the micro-batch."""
    layout, found = config.parallel, []
    for stage, recompute, offload in itertools.product(
        range(layout.zero_stage, 4),
        _RECOMPUTATION[_RECOMPUTATION.index(layout.recompute_granularity) :],
        {layout.offload_optimizer, True},
    ):
        run = _with(
            config, zero_stage=stage, recompute_granularity=recompute, offload_optimizer=offload
        )
        if not any(layout_faults(run, world_size, decoder_split_faults)):
            work = Workload.of(run, world_size, gpu)
            if (memory := rank_memory(work).total_gb) <= USABLE_SHARE * gpu.memory_gb:
                found.append(Candidate(run, memory, seconds_per_step(work, gpu)))
    return min(found, key=_seconds, default=None)


def _layouts(config: TrainConfig, world_size: int) -> Iterator[TrainConfig]:
    length, sizes = config.batch.seq_length, divisors(world_size)
    most_context = max(length // FEWEST_CONTEXT_TOKENS, config.parallel.context_parallel_size)
    values: dict[str, list] = {
        "sequence_parallel": [False],
        "tensor_model_parallel_size": [
            size
            for size in sizes
            if size <= GPUS_IN_A_HOST
            and not any(own_split_faults(config.model, size))
            and not any(fp8_faults(_with(config, tensor_model_parallel_size=size)))
        ],
        "context_parallel_size": [size for size in sizes if size <= most_context],
        "expert_model_parallel_size": divisors(config.model.num_experts),
    }
    for run in workable_layouts(config, world_size, values=values):
        layout = run.parallel
        tensor = layout.tensor_model_parallel_size
        if layout.offload_optimizer or not layout.offload_param:
            splits_sequence = tensor > 1 and length % (tensor * layout.context_parallel_size) == 0
            yield _with(run, sequence_parallel=splits_sequence)


def _fitting_variants(layout: TrainConfig, world_size: int, gpu: GpuSpec) -> Iterator[Candidate]:
    sizes = sorted({1, 2, 4, 8, 16, 32, layout.batch.micro_batch_size})
    runs = (replace(layout, batch=replace(layout.batch, micro_batch_size=size)) for size in sizes)
    batches = [run.batch for run in runs if batch_divides(run, world_size)]
    for chunks in _chunk_counts(layout) if batches else ():
        chunked = _with(layout, num_virtual_stages_per_pipeline_rank=chunks)
        work, fitting = Workload.of(chunked, world_size, gpu), []
        for recompute in _RECOMPUTATION:
            run = _with(chunked, recompute_granularity=recompute)
            for batch in batches:
                variant = replace(work, config=replace(run, batch=batch))
                memory = rank_memory(variant).total_gb
                if memory > USABLE_SHARE * gpu.memory_gb:
                    break
                fitting.append(Candidate(variant.config, memory, seconds_per_step(variant, gpu)))
            if fitting:  # More recomputation costs more than a larger micro-batch gains.
                break
        if not fitting:  # More chunks keep more micro-batches in flight than one does.
            return
        yield from fitting


def _chunk_counts(config: TrainConfig) -> list[int | None]:
    """One chunk, and for each length of chunk the fewest chunks that hold a rank's layers."""
    ranks, layers = config.parallel.pipeline_model_parallel_size, config.model.num_layers
    counts = range(2, min(MOST_CHUNKS, (layers + 1) // ranks) + 1) if ranks > 1 else ()
    by_length = itertools.groupby(counts, key=lambda count: -(-layers // (ranks * count)))
    return [None, *(min(same) for _, same in by_length)]


def _with(config: TrainConfig, **changes: Any) -> TrainConfig:
    return replace(config, parallel=replace(config.parallel, **changes))


def _seconds(candidate: Candidate) -> float:
    return candidate.seconds_per_step
