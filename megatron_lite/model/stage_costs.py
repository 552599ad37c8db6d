"""What one rank of each pipeline stage holds and does, added up from the blocks' specs."""

import functools
from dataclasses import dataclass

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.model.blocks.vocabulary_spec import embedding_spec, head_spec, output_spec
from megatron_lite.model.decoder_spec import layer_costs
from megatron_lite.model.spec import Cost, Setting
from megatron_lite.model.stages import split_layers


@dataclass(frozen=True)
class StageCost:
    index: int
    layers: int
    size: float  # parameters, after the split among tensor ranks and before ZeRO's
    all_layers: Cost
    largest_layer: Cost
    output: Cost  # of the output matrix, tied or not; nothing before the last stage


def stage_costs(config: TrainConfig, value_bytes: int = 4, on_gpu: bool = False) -> list[StageCost]:
    layout, length = config.parallel, config.batch.seq_length
    setting = Setting(
        length,
        layout.tensor_model_parallel_size,
        value_bytes,
        on_gpu,
        layout.context_parallel_size,
        layout.sequence_parallel,
    )
    return _stage_costs(config.model, setting, layout.pipeline_model_parallel_size)


def micro_batches(config: TrainConfig, world_size: int) -> int:
    """A step's passes on one rank."""
    replicas = config.parallel.data_parallel_size(world_size)
    return config.batch.global_batch_size // (config.batch.micro_batch_size * replicas)


@functools.cache
def _stage_costs(model: ModelConfig, setting: Setting, count: int) -> list[StageCost]:
    stages = []
    for index, layers in enumerate(split_layers(model, int(setting.seq_length), count)):
        costs = layer_costs(model, setting)[layers.start : layers.stop]
        total, output = sum(costs, Cost()), Cost()
        size = total.parameters + (index == 0) * embedding_spec(model, setting).cost.parameters
        if index == count - 1:
            output = output_spec(model, setting).cost
            size += head_spec(model, setting).cost.parameters
            size -= output.parameters if model.tied and count == 1 else 0
        largest = max(costs, key=lambda cost: cost.parameters, default=Cost())
        stages.append(StageCost(index, len(costs), size, total, largest, output))
    return stages
