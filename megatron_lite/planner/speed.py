"""A rough model of a step's time: arithmetic, traffic, and the pipeline's idle share."""

import time

import numpy as np

from megatron_lite.config.train import TrainConfig
from megatron_lite.model.fp8_spec import fp8_layers
from megatron_lite.model.stage_costs import StageCost
from megatron_lite.monitoring.flops import GpuSpec, flops_per_token
from megatron_lite.planner.workload import Workload

# Assumptions, not measurements: enough to rank layouts and to tell days from weeks.
SHARE_OF_PEAK = 0.5
GPUS_IN_A_HOST = 8
NETWORK_GBPS = 50.0  # a ring's rate between hosts
HOST_LINK_GBPS = 20.0
HOST_UPDATES_PER_SECOND = 5e8  # parameters that a rank's share of the CPU updates
_HALF_SPEED_ELEMENTS = 2**19  # A GPU is half idle when a pass's activations are this few.
_HOOK_COSTS = {1: 1.0, 2: 1.01, 3: 1.05}  # by ZeRO stage: DeepSpeed's work around each tensor
_UNHIDDEN = 0.2  # of traffic that runs beside arithmetic
_TENSOR_TRAFFIC_HIDDEN = 0.5  # the backward pass's, behind the products for the weights' gradients
_FLOPS_IN_A_BYTE = 250  # that a GPU's peak rate does while its memory moves one byte
_ROW_MOVES = 10  # reads and writes of a token's copy for one expert, in both passes
_FP8_SPEEDUP = 1.5  # of the layers' products, with their casts


def seconds_per_step(work: Workload, gpu: GpuSpec) -> float:
    order, slowest, slowest_chunk, update = work.order, 0.0, 0.0, 0.0
    for stage in work.stages:
        layers, output = _pass_seconds(work, gpu, stage)
        chunks = [layers * count / max(stage.layers, 1) for count in stage.chunks]
        slowest = max(slowest, layers + output)
        slowest_chunk = max(slowest_chunk, *chunks, chunks[-1] + output)
        # A rank's gradients leave, and its new weights arrive, during one group's passes.
        beside = (layers + output) * (1 + (order.chunks - 1) * order.ranks) / order.chunks
        update = max(update, _update_seconds(work, gpu, stage, beside))
    # With fewer micro-batches than ranks, each further chunk waits for them to come round.
    waits = order.ranks - 1 + (order.chunks - 1) * max(order.ranks - order.micro_batches, 0)
    return slowest * order.micro_batches + slowest_chunk * waits + update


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


def _pass_seconds(work: Workload, gpu: GpuSpec, stage: StageCost) -> tuple[float, float]:
    """Of a micro-batch, forward and backward: in the rank's layers, and in its output layer."""
    config, layout, costs, tokens = work.config, work.config.parallel, stage.all_layers, work.tokens
    tensor, recompute = layout.tensor_model_parallel_size, layout.recompute_granularity
    in_fp8 = len(fp8_layers(config)) / config.model.num_layers
    linear = costs.linear_flops * (1 - in_fp8 + in_fp8 / _FP8_SPEEDUP)
    scores = 2 * costs.attention_flops  # at half rate
    repeated = {None: 0, "selective": scores, "full": scores + linear}[recompute]
    elements, peak = tokens * config.model.hidden_size, gpu.peak_tflops(config) * 1e12
    busy = elements / (elements + _HALF_SPEED_ELEMENTS * tensor)
    rate = peak * SHARE_OF_PEAK * busy / _HOOK_COSTS[layout.zero_stage]
    arithmetic = tokens * (3 * (linear + scores) + repeated) / rate
    arithmetic += _expert_memory_traffic(work, stage) * _FLOPS_IN_A_BYTE / peak

    exchanges = costs.tensor_bytes * (1 - _TENSOR_TRAFFIC_HIDDEN) / _link_rate(gpu, tensor)
    exchanges += _all_to_all_seconds(costs.context_bytes, layout.context_parallel_size, tensor, gpu)
    exchanges += _all_to_all_seconds(
        costs.expert_bytes, layout.expert_model_parallel_size, tensor, gpu
    )
    exchanges *= tokens * (1.5 if recompute else 1)

    # ZeRO-2 sums gradients after every pass, and ZeRO-3 also gathers the weights twice.
    traffic = _shard_seconds(
        work, gpu, stage, {1: 0, 2: 4, 3: 4 + 2 * work.width}[layout.zero_stage]
    )
    offloaded = 2 * work.width * layout.offload_param
    offloaded += 8 * (layout.offload_optimizer and layout.zero_stage > 1)
    traffic += work.shard(stage) * offloaded / (HOST_LINK_GBPS * 1e9)
    between = 2 * len(stage.chunks) * work.hidden_bytes / _link_rate(gpu, work.world_size)
    if len(stage.chunks) > 1:  # Only an interleaved rank has another pass to run meanwhile.
        traffic += between
    elif layout.pipeline_model_parallel_size > 1:
        exchanges += between
    layers = arithmetic + _exposed(traffic, arithmetic) + exchanges
    return layers, tokens * 3 * (1 + config.model.mtp_num_layers) * stage.output.linear_flops / rate


def _expert_memory_traffic(work: Workload, stage: StageCost) -> float:
    """Bytes that no arithmetic hides. An expert gets few tokens for reading its weights twice and
    updating their sums, and each tensor rank sorts, multiplies and adds up rows of the full width.
    """
    model, held = work.config.model, stage.all_layers.expert_parameters
    layers = held and held / stage.largest_layer.expert_parameters
    rows = layers * work.tokens * model.moe_router_topk
    return held * (2 * work.width + 8) + _ROW_MOVES * rows * model.hidden_size * work.width


def _update_seconds(work: Workload, gpu: GpuSpec, stage: StageCost, beside: float) -> float:
    layout = work.config.parallel
    sent = {1: 4 + work.width, 2: work.width, 3: 0}[layout.zero_stage]
    traffic = _shard_seconds(work, gpu, stage, sent)
    copied = 8 * (layout.zero_stage == 1)  # The other stages copy gradients in every pass.
    on_host = 1 / HOST_UPDATES_PER_SECOND + copied / (HOST_LINK_GBPS * 1e9)
    return _exposed(traffic, beside) + layout.offload_optimizer * work.shard(stage) * on_host


def _exposed(traffic: float, arithmetic: float) -> float:
    return traffic - (1 - _UNHIDDEN) * min(traffic, arithmetic)


def _shard_seconds(work: Workload, gpu: GpuSpec, stage: StageCost, parameter_bytes: int) -> float:
    """To gather or to scatter: a rank sends all that it holds but its own shard."""
    ranks = work.world_size // work.config.parallel.pipeline_model_parallel_size
    return parameter_bytes * (stage.size - work.shard(stage)) / _link_rate(gpu, ranks)


def _all_to_all_seconds(sent: float, ranks: int, tensor: int, gpu: GpuSpec) -> float:
    """Among ranks that are `tensor` apart. What stays in the host goes at the same time."""
    in_host = min(ranks, max(GPUS_IN_A_HOST // tensor, 1))
    leaving = sent * (ranks - in_host) / max(ranks - 1, 1)
    return max(leaving / _link_rate(gpu, ranks * tensor), (sent - leaving) / _link_rate(gpu, 1))


def _link_rate(gpu: GpuSpec, span: int) -> float:
    """Bytes a second, within a run of so many neighbouring ranks."""
    return 1e9 * (gpu.link_gbps if span <= GPUS_IN_A_HOST else min(gpu.link_gbps, NETWORK_GBPS))
