"""What each rank of a pipeline holds and does, added up from the blocks' specs."""

import functools
import itertools
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from megatron_lite.config.pipeline_split import embedding_ranks, multi_token_stage
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.model.blocks.layer_spec import layer_spec
from megatron_lite.model.blocks.vocabulary_spec import embedding_spec, head_spec, output_spec
from megatron_lite.model.decoder_spec import layer_costs, multi_token_cost
from megatron_lite.model.spec import Cost, Setting
from megatron_lite.model.stages import stage_layers


@dataclass(frozen=True)
class StageCost:
    rank: int = field(compare=False)  # in the pipeline
    chunks: tuple[int, ...]  # the layers in each, with those of multi-token prediction
    size: float  # parameters, after the split among tensor and expert ranks and before ZeRO's
    all_layers: Cost
    largest_layer: Cost  # the most of each cost that any layer of the model has
    output: Cost  # of the output matrix, tied or not; nothing before the last stage

    @property
    def layers(self) -> int:
        return sum(self.chunks)


def stage_costs(config: TrainConfig, value_bytes: int = 4, on_gpu: bool = False) -> list[StageCost]:
    layout = config.parallel
    setting = Setting(
        config.batch.seq_length,
        layout.tensor_model_parallel_size,
        value_bytes,
        on_gpu,
        context_size=layout.context_parallel_size,
        sequence_parallel=layout.sequence_parallel,
        expert_size=layout.expert_model_parallel_size,
        compiled=bool(layout.compile),
        costs_only=True,
    )
    model, stages, ranks = config.model, stage_layers(config), layout.pipeline_model_parallel_size
    before, largest, embedding, head, output = _costs(model, setting)
    counts = [len(stage) for stage in stages]
    counts[multi_token_stage(config)] += model.mtp_num_layers
    by_stage = np.diff(before[[0, *itertools.accumulate(counts)]], axis=0)
    holders = embedding_ranks(config)
    found = []
    for rank, totals in enumerate(by_stage.reshape(-1, ranks, before.shape[1]).sum(0).tolist()):
        total, is_last = Cost(*totals), rank == ranks - 1
        embeds = rank in holders if model.mtp_num_layers else rank == 0
        size = total.parameters + embeds * embedding.parameters + is_last * head.parameters
        size -= output.parameters if model.tied and embeds and is_last else 0
        chunks = tuple(counts[rank::ranks])
        found.append(StageCost(rank, chunks, size, total, largest, output if is_last else Cost()))
    return found


def micro_batches(config: TrainConfig, world_size: int) -> int:
    """A step's passes on one rank."""
    replicas = config.parallel.data_parallel_size(world_size)
    return config.batch.global_batch_size // (config.batch.micro_batch_size * replicas)


@functools.lru_cache(maxsize=1024)
def _costs(
    model: ModelConfig, setting: Setting
) -> tuple[NDArray[np.float64], Cost, Cost, Cost, Cost]:
    """The array's row n has the fields of `Cost`, summed over the first n layers."""
    kinds = layer_costs(model, Setting(setting.seq_length))  # Equal layers are worked out once.
    example = {kind: index for index, kind in enumerate(kinds)}
    costs = {kind: layer_spec(model, setting, index).cost for kind, index in example.items()}
    further = [multi_token_cost(model, setting) for _ in range(model.mtp_num_layers)]
    layers = (Cost(), *map(costs.__getitem__, kinds), *further)
    rows = np.array([[*vars(cost).values()] for cost in layers])
    # Whole 1024ths add up without rounding, so that equal stages compare equal.
    before = np.cumsum(np.round(rows * 1024) / 1024, axis=0)
    embedding, head, output = (
        spec(model, setting).cost for spec in (embedding_spec, head_spec, output_spec)
    )
    return before, Cost(*rows.max(axis=0).tolist()), embedding, head, output
