"""A rough model of a step's time: arithmetic, traffic, and the pipeline's idle share."""

import time

import numpy as np

from megatron_lite.config.train import TrainConfig
from megatron_lite.model.stage_costs import StageCost, micro_batches, stage_costs
from megatron_lite.monitoring.flops import GpuSpec, flops_per_token
from megatron_lite.planner.memory import weight_bytes

# Assumptions, not measurements: enough to rank layouts and to tell days from weeks.
SHARE_OF_PEAK = 0.5
GPUS_IN_A_HOST = 8
NETWORK_GBPS = 50.0  # a ring's rate between hosts
HOST_LINK_GBPS = 20.0
HOST_UPDATES_PER_SECOND = 5e8  # parameters that a rank's share of the CPU updates
_HALF_SPEED_ELEMENTS = 2**19  # A GPU is half idle when a pass's activations are this few.
_HOOK_COSTS = {1: 1.0, 2: 1.01, 3: 1.05}  # by ZeRO stage: DeepSpeed's work around each tensor
_UNHIDDEN = 0.2  # of traffic that runs beside arithmetic


def seconds_per_step(config: TrainConfig, world_size: int, gpu: GpuSpec) -> float:
    passes, stages = micro_batches(config, world_size), stage_costs(config)
    slowest = max(_pass_seconds(config, world_size, gpu, stage) for stage in stages)
    update = _update_seconds(config, world_size, gpu, max(stage.size for stage in stages))
    return slowest * (passes + len(stages) - 1) + update


def seconds_per_step_here(config: TrainConfig) -> float:
    """With all ranks on this machine's CPU, from a moment's measurement of its matmul rate."""
    matrix = np.ones((512, 512), np.float32)
    fastest = float("inf")
    for _ in range(5):
        began = time.perf_counter()
        np.matmul(matrix, matrix.T.copy())
        fastest = min(fastest, time.perf_counter() - began)
    tokens = config.batch.global_batch_size * config.batch.seq_length
    return (flops_per_token(config) or 0) * tokens / (SHARE_OF_PEAK * 2 * 512**3 / fastest)


def _pass_seconds(config: TrainConfig, world_size: int, gpu: GpuSpec, stage: StageCost) -> float:
    model, layout, batch = config.model, config.parallel, config.batch
    tensor, tokens = layout.tensor_model_parallel_size, batch.micro_batch_size * batch.seq_length
    linear, scores = (
        stage.all_layers.linear_flops,
        2 * stage.all_layers.attention_flops,
    )  # at half rate
    repeated = {None: 0, "selective": scores, "full": scores + linear}[layout.recompute_granularity]
    elements = tokens * model.hidden_size
    busy = elements / (elements + _HALF_SPEED_ELEMENTS * tensor)
    rate = gpu.peak_tflops(config) * 1e12 * SHARE_OF_PEAK * busy
    arithmetic = tokens * (3 * (linear + scores + stage.output.linear_flops) + repeated) / rate
    arithmetic *= _HOOK_COSTS[layout.zero_stage]

    width = weight_bytes(config, gpu)
    sums = stage.layers * (6 if layout.recompute_granularity == "full" else 4)
    tensor_traffic = _ring_seconds(2 * sums * elements * width, tensor, gpu.link_gbps)
    # ZeRO-2 sums gradients after every pass, and ZeRO-3 also gathers the weights twice.
    sent = stage.size * {1: 0, 2: 4, 3: 4 + 2 * width}[layout.zero_stage]
    traffic = _data_parallel_seconds(sent, config, world_size, gpu)
    offloaded = 2 * width * layout.offload_param + 8 * layout.offload_optimizer
    shard = stage.size / layout.data_parallel_size(world_size)
    traffic += shard * offloaded / (HOST_LINK_GBPS * 1e9)
    return max(arithmetic, traffic) + _UNHIDDEN * min(arithmetic, traffic) + tensor_traffic


def _update_seconds(config: TrainConfig, world_size: int, gpu: GpuSpec, size: float) -> float:
    layout, width = config.parallel, weight_bytes(config, gpu)
    sent = size * {1: 8 + width, 2: width, 3: 0}[layout.zero_stage]
    on_host = layout.offload_optimizer * size / layout.data_parallel_size(world_size)
    return _data_parallel_seconds(sent, config, world_size, gpu) + on_host / HOST_UPDATES_PER_SECOND


def _data_parallel_seconds(
    sent: float, config: TrainConfig, world_size: int, gpu: GpuSpec
) -> float:
    gbps = gpu.link_gbps if world_size <= GPUS_IN_A_HOST else min(gpu.link_gbps, NETWORK_GBPS)
    return _ring_seconds(sent, config.parallel.data_parallel_size(world_size), gbps)


def _ring_seconds(sent: float, ranks: int, gbps: float) -> float:
    return sent * (ranks - 1) / ranks / (gbps * 1e9)
