"""A rank's peak memory, counted from what the engine keeps."""

import json
from dataclasses import dataclass

from megatron_lite.config.buffers import SHORTEST_CHUNK, bucket_elements, logits_chunk_bytes
from megatron_lite.config.train import TrainConfig
from megatron_lite.model.decoder_spec import count_parameters
from megatron_lite.model.stage_costs import StageCost, micro_batches, stage_costs
from megatron_lite.monitoring.flops import GpuSpec
from megatron_lite.training.state_memory import GB, optimizer_bytes

PROCESS_GB = 0.4  # Python with torch and DeepSpeed loaded


@dataclass(frozen=True)
class Memory:
    parts_gb: dict[str, float]
    host_gb: float  # what a GPU's rank offloads

    @property
    def total_gb(self) -> float:
        return sum(self.parts_gb.values())


def weight_bytes(config: TrainConfig, gpu: GpuSpec | None) -> int:
    precision = config.precision
    return 2 if precision.bf16 or precision.fp16 or (precision.auto_precision and gpu) else 4


def rank_memory(config: TrainConfig, world_size: int, gpu: GpuSpec | None) -> Memory:
    """The fullest rank's peak: allocated on a GPU, or without one, resident on a CPU."""
    stages = stage_costs(config, weight_bytes(config, gpu), on_gpu=gpu is not None)
    by_stage = (_stage_memory(config, world_size, gpu, stage) for stage in stages)
    return max(by_stage, key=lambda memory: memory.total_gb)


def checkpoint_gb(config: TrainConfig) -> float:
    """fp32 weights and the optimizer's state."""
    size = count_parameters(config.model)
    in_layers = (
        size - (1 if config.model.tied else 2) * config.model.vocab_size * config.model.hidden_size
    )
    state = 0 if config.checkpoint.no_save_optim else optimizer_bytes(config, size, in_layers)
    return (4 * size + state) / GB


def _stage_memory(
    config: TrainConfig, world_size: int, gpu: GpuSpec | None, stage: StageCost
) -> Memory:
    layout, width = config.parallel, weight_bytes(config, gpu)
    replicas = layout.data_parallel_size(world_size)
    size, shard = stage.size, stage.size / replicas
    state = optimizer_bytes(config, size, stage.all_layers.parameters) / replicas
    activations = _activation_bytes(config, world_size, gpu, stage)
    buffers, update = _buffer_bytes(config, gpu, stage), _update_bytes(config, gpu, shard)
    parts = {
        "weights": width * (shard if layout.zero_stage == 3 else size),
        "gradients": 4 * (size if layout.zero_stage == 1 else shard),
        "optimizer": 4 * shard + state,
        "activations": activations,
    }
    # An offloading optimizer has gradients of its own, and stages the new weights.
    staging = (4 + width) * shard if layout.offload_optimizer else 0
    host = 0.0
    if gpu is None:
        # The heap keeps what is freed, in pieces too small for the update's flat copies. The
        # holes come to about one fp32 copy of the weights. Under ZeRO-3 it keeps nothing.
        holes = 4 * size if layout.zero_stage < 3 else 0
        parts |= {"buffers": buffers + update + staging, "process": PROCESS_GB * GB + holes}
        saving = config.checkpoint
        if saving.save and (saving.save_interval or saving.rolling_save_minutes):
            parts["saving"] = checkpoint_gb(config) * GB / world_size
    else:
        parts["buffers"] = max(buffers, update - activations)  # The passes are over by the update.
        if layout.offload_optimizer:
            host += parts.pop("optimizer") + staging
            host += parts.pop("gradients") if layout.zero_stage > 1 else 0
        if layout.offload_param:
            host += parts.pop("weights")
    return Memory({name: value / GB for name, value in parts.items()}, host / GB)


def _activation_bytes(
    config: TrainConfig, world_size: int, gpu: GpuSpec | None, stage: StageCost
) -> float:
    """What waits for the backward pass, and one layer's worth more while that runs."""
    layout, costs = config.parallel, stage.all_layers
    inputs = stage.layers * weight_bytes(config, gpu) * config.model.hidden_size
    kept = {
        None: costs.activation_bytes,
        "selective": inputs + costs.linear_output_bytes,
        "full": inputs,
    }
    stages = layout.pipeline_model_parallel_size
    in_flight = min(stages - stage.index, micro_batches(config, world_size))
    per_token = (
        in_flight * kept[layout.recompute_granularity] + stage.largest_layer.activation_bytes
    )
    return per_token * config.batch.micro_batch_size * config.batch.seq_length


def _buffer_bytes(config: TrainConfig, gpu: GpuSpec | None, stage: StageCost) -> float:
    """The loss's chunk of logits and weight gradient, and what is on its way between ranks."""
    layout, width = config.parallel, weight_bytes(config, gpu)
    rows = stage.output.parameters / config.model.hidden_size
    tokens = config.batch.micro_batch_size * config.batch.seq_length
    logit_bytes = width if gpu else 4  # Most CPUs multiply in fp32.
    chunk = logits_chunk_bytes(on_cpu=gpu is None) / logit_bytes
    logits = min(tokens * rows, max(chunk, SHORTEST_CHUNK * rows))
    total = (4 + width) * (logits + stage.output.parameters)
    if layout.zero_stage > 1:
        tuning = json.loads(layout.zero_tuning or "{}")
        bucket = tuning.get("reduce_bucket_size", bucket_elements(on_cpu=gpu is None))
        total += 2 * 4 * min(bucket, stage.size)
    if layout.zero_stage == 3:  # gathered: the block at work, its gradient, and the next block
        total += width * (3 * stage.largest_layer.parameters + stage.output.parameters)
    return total


def _update_bytes(config: TrainConfig, gpu: GpuSpec | None, shard: float) -> float:
    """The flat copy of the gradients that DeepSpeed makes for the step."""
    layout = config.parallel
    if layout.offload_optimizer:
        return 0
    if layout.zero_stage == 3:
        return 4 * min(shard, 4 * bucket_elements(on_cpu=gpu is None))
    if layout.zero_stage == 1 and weight_bytes(config, gpu) == 2 and not config.precision.fp16:
        return 0  # That wrapper steps on its gradient sums where they are.
    return 4 * shard
