"""A run on its devices, with the sizes that the estimates of memory and of time both need."""

from dataclasses import dataclass
from typing import Self

from megatron_lite.config.train import TrainConfig
from megatron_lite.model.stage_costs import StageCost, micro_batches, stage_costs
from megatron_lite.monitoring.flops import GpuSpec
from megatron_lite.parallel.pipeline_order import PipelineOrder


def weight_bytes(config: TrainConfig, gpu: GpuSpec | None) -> int:
    precision = config.precision
    return 2 if precision.bf16 or precision.fp16 or (precision.auto_precision and gpu) else 4


@dataclass(frozen=True)
class Workload:
    config: TrainConfig
    world_size: int
    gpu: GpuSpec | None  # None: on CPUs
    width: int  # the bytes of a weight or an activation
    stages: list[StageCost]  # Of equal pipeline ranks only the first, which has most in flight.

    @classmethod
    def of(cls, config: TrainConfig, world_size: int, gpu: GpuSpec | None) -> Self:
        width = weight_bytes(config, gpu)
        stages = stage_costs(config, width, on_gpu=gpu is not None)
        return cls(config, world_size, gpu, width, list(dict.fromkeys(stages)))

    @property
    def tokens(self) -> float:
        """Of a micro-batch, on one context rank."""
        batch = self.config.batch
        return (
            batch.micro_batch_size * batch.seq_length / self.config.parallel.context_parallel_size
        )

    @property
    def hidden_bytes(self) -> float:
        """Of a micro-batch on one rank, between two layers."""
        batch, parts = self.config.batch, self.config.parallel.sequence_parts
        values = batch.micro_batch_size * batch.seq_length * self.config.model.hidden_size
        return self.width * values / parts

    @property
    def order(self) -> PipelineOrder:
        layout = self.config.parallel
        return PipelineOrder(
            layout.pipeline_model_parallel_size,
            len(self.stages[0].chunks),
            micro_batches(self.config, self.world_size),
            layout.microbatch_group_size_per_virtual_pipeline_stage,
        )

    def shard(self, stage: StageCost) -> float:
        """The parameters whose optimizer state a rank has. Fewer ranks share an expert's."""
        layout = self.config.parallel
        experts = stage.all_layers.expert_parameters * (layout.expert_model_parallel_size - 1)
        return (stage.size + experts) / layout.shard_count(self.world_size)
