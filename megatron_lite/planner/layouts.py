"""The layouts of a run that fit on a GPU, fastest first."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron_lite.config.layout import LAYOUT_OPTIONS, batch_divides, workable_layouts
from megatron_lite.config.train import TrainConfig
from megatron_lite.monitoring.flops import GpuSpec
from megatron_lite.planner.memory import rank_memory
from megatron_lite.planner.speed import GPUS_IN_A_HOST, seconds_per_step

# The rest goes to the driver, to NCCL's buffers and to the allocator's fragments.
USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Candidate:
    config: TrainConfig
    memory_gb: float
    seconds_per_step: float

    @property
    def options(self) -> dict[str, Any]:
        names = (*LAYOUT_OPTIONS, "recompute_granularity")
        values = {name: getattr(self.config.parallel, name) for name in names}
        return values | {"micro_batch_size": self.config.batch.micro_batch_size}


def fitting_layouts(config: TrainConfig, world_size: int, gpu: GpuSpec) -> list[Candidate]:
    """Each layout once, with its best micro-batch and recomputation. All give the same result."""
    best = []
    for layout in workable_layouts(config, world_size):
        parallel = layout.parallel
        if parallel.tensor_model_parallel_size > GPUS_IN_A_HOST:
            continue
        if parallel.offload_param and not parallel.offload_optimizer:
            continue
        fitting = []
        sizes = sorted({1, 2, 4, 8, 16, 32, config.batch.micro_batch_size})
        for size, recompute in itertools.product(sizes, (None, "selective", "full")):
            variant = _with(layout, size, recompute)
            if batch_divides(variant, world_size):
                memory = rank_memory(variant, world_size, gpu).total_gb
                if memory <= USABLE_SHARE * gpu.memory_gb:
                    seconds = seconds_per_step(variant, world_size, gpu)
                    fitting.append(Candidate(variant, memory, seconds))
        best += sorted(fitting, key=_seconds)[:1]
    return list(_without_needless_offload(sorted(best, key=_seconds)))


def _without_needless_offload(fastest_first: list[Candidate]) -> Iterator[Candidate]:
    seen = set()
    for candidate in fastest_first:
        layout = candidate.config.parallel
        shape = (layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size)
        if not (layout.offload_optimizer and shape in seen):
            yield candidate
        seen.add(shape)


def _with(config: TrainConfig, micro_batch_size: int, recompute: Any) -> TrainConfig:
    return dataclasses.replace(
        config,
        batch=dataclasses.replace(config.batch, micro_batch_size=micro_batch_size),
        parallel=dataclasses.replace(config.parallel, recompute_granularity=recompute),
    )


def _seconds(candidate: Candidate) -> float:
    return candidate.seconds_per_step
