"""What one rank of each pipeline stage holds."""

import dataclasses
import functools
import math
from dataclasses import dataclass

from megatron_lite.config.model import ModelConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.model.tensors import POSITION_EMBEDDING, tensor_specs
from megatron_lite.parallel.stages import split_layers


@dataclass(frozen=True)
class Stage:
    """Sizes count parameters, after the split among tensor ranks and before ZeRO's."""

    index: int
    layers: int
    layer_size: int
    embedding_size: int  # of the input and output matrices that it holds
    output_size: int  # of the output matrix, tied or not; 0 before the last stage

    @property
    def size(self) -> int:
        return self.layers * self.layer_size + self.embedding_size


def stages_of(config: TrainConfig) -> list[Stage]:
    layout = config.parallel
    tensor, count = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
    return _stages(config.model, config.batch.seq_length, tensor, count)


def micro_batches(config: TrainConfig, world_size: int) -> int:
    """A step's passes on one rank."""
    replicas = config.parallel.data_parallel_size(world_size)
    return config.batch.global_batch_size // (config.batch.micro_batch_size * replicas)


@functools.cache
def _stages(model: ModelConfig, seq_length: int, tensor: int, count: int) -> list[Stage]:
    specs = tensor_specs(dataclasses.replace(model, num_layers=1))
    layer = sum(
        math.prod(spec.shape) // (1 if spec.split_axis is None else tensor)
        for name, spec in specs.items()
        if name.startswith("layers.")
    )
    words = model.padded_vocab_size(tensor) * model.hidden_size // tensor
    positions = math.prod(specs[POSITION_EMBEDDING].shape) if POSITION_EMBEDDING in specs else 0
    stages = []
    for index, layers in enumerate(split_layers(model, seq_length, count)):
        is_first, is_last = index == 0, index == count - 1
        has_own_output = is_last and not (is_first and model.tied)
        embeddings = is_first * (words + positions) + has_own_output * words
        stages.append(Stage(index, len(layers), layer, embeddings, is_last * words))
    return stages
