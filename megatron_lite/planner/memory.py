"""A rank's peak memory, counted from what the engine keeps."""

import functools
import itertools
from dataclasses import dataclass, replace

from megatron_lite.config.buffers import SHORTEST_CHUNK, bucket_elements, logits_chunk_bytes
from megatron_lite.config.train import TrainConfig
from megatron_lite.model.decoder_spec import count_parameters
from megatron_lite.model.stage_costs import StageCost
from megatron_lite.parallel.pipeline_order import PipelineOrder
from megatron_lite.planner.workload import Workload
from megatron_lite.training.plan.state_memory import GB, optimizer_bytes

PROCESS_GB = 0.4  # Python with torch and DeepSpeed loaded
HEAP_HOLES = 0.08  # of a CPU rank's tensors, as measured; see engine.device.tune_host_allocator


@dataclass(frozen=True)
class Memory:
    parts_gb: dict[str, float]
    host_gb: float  # what a GPU's rank offloads

    @property
    def total_gb(self) -> float:
        return sum(self.parts_gb.values())


def rank_memory(work: Workload) -> Memory:
    """The fullest rank's peak: allocated on a GPU, or without one, resident on a CPU."""
    by_stage = (_stage_memory(work, stage) for stage in work.stages)
    return max(by_stage, key=lambda memory: memory.total_gb)


def checkpoint_gb(config: TrainConfig) -> float:
    """fp32 weights and the optimizer's state."""
    size = count_parameters(config.model)
    in_layers = (
        size - (1 if config.model.tied else 2) * config.model.vocab_size * config.model.hidden_size
    )
    state = 0 if config.checkpoint.no_save_optim else optimizer_bytes(config, size, in_layers)
    return (4 * size + state) / GB


def _stage_memory(work: Workload, stage: StageCost) -> Memory:
    config, layout, width = work.config, work.config.parallel, work.width
    size, shard = stage.size, work.shard(stage)
    in_layers = shard - (size - stage.all_layers.parameters) / layout.shard_count(work.world_size)
    state = optimizer_bytes(config, shard, in_layers)
    activations = _activation_bytes(work, stage)
    buffers, update = _buffer_bytes(work, stage), _update_bytes(work, stage)
    is_own_master = width == 4 and layout.zero_stage < 3 and not layout.offload_optimizer
    parts = {
        "weights": width * (shard if layout.zero_stage == 3 else size),
        "gradients": 4 * (size if layout.zero_stage == 1 else shard),
        "optimizer": (0 if is_own_master else 4 * shard) + state,
        "activations": activations,
    }
    # An offloading optimizer reads gradients of its own. DeepSpeed's also stages the new weights.
    staging = layout.offload_optimizer * shard * {1: 4, 2: 0, 3: 4 + width}[layout.zero_stage]
    host = 0.0
    if work.gpu is None:
        parts["buffers"] = buffers + update + staging
        holes = HEAP_HOLES * sum(parts.values()) if layout.zero_stage < 3 else 0
        parts["process"] = PROCESS_GB * GB + holes
        saving = config.checkpoint
        if saving.save and (saving.save_interval or saving.rolling_save_minutes):
            parts["saving"] = checkpoint_gb(config) * GB / work.world_size
    else:
        parts["buffers"] = max(buffers, update - activations)  # The passes are over by the update.
        if layout.offload_optimizer:
            host += parts.pop("optimizer") + staging
            host += parts.pop("gradients") if layout.zero_stage > 1 else 0
        if layout.offload_param:
            host += parts.pop("weights")
    return Memory({name: value / GB for name, value in parts.items()}, host / GB)


def _activation_bytes(work: Workload, stage: StageCost) -> float:
    """What waits for the backward pass, and one layer's worth more while that runs."""
    costs, inputs = stage.all_layers, stage.layers * work.hidden_bytes
    kept = {
        None: work.tokens * costs.activation_bytes,
        "selective": inputs + work.tokens * costs.linear_output_bytes,
        "full": inputs,
    }[work.config.parallel.recompute_granularity]
    order = work.order
    waiting = _layers_in_flight(order, stage.rank, stage.chunks) / max(stage.layers, 1) * kept
    outputs = (order.ranks > 1) * (order.warm_up(stage.rank) + 1) * work.hidden_bytes  # of chunks
    return waiting + outputs + work.tokens * stage.largest_layer.activation_bytes


@functools.lru_cache(maxsize=2**14)
def _layers_in_flight(order: PipelineOrder, rank: int, chunks: tuple[int, ...]) -> int:
    """The most forward passes through a layer that wait for their backward pass at one time."""
    if order.chunks == 1:
        return chunks[0] * min(order.warm_up(rank) + 1, order.micro_batches)
    largest = order.groups()[0]  # After a few groups, the schedule repeats itself.
    start = replace(order, group_size=largest, micro_batches=min(order.micro_batches, 4 * largest))
    changes = (chunks[chunk] * (1 if forward else -1) for forward, chunk, _ in start.passes(rank))
    return max(itertools.accumulate(changes))


def _buffer_bytes(work: Workload, stage: StageCost) -> float:
    """The loss's chunk of logits and weight gradient, and what is on its way between ranks."""
    layout, width, gpu, tokens = work.config.parallel, work.width, work.gpu, work.tokens
    rows = stage.output.parameters / work.config.model.hidden_size
    logit_bytes = width if gpu else 4  # Most CPUs multiply in fp32.
    chunk = logits_chunk_bytes(on_cpu=gpu is None) / logit_bytes
    logits = min(tokens * rows, max(chunk, SHORTEST_CHUNK * rows))
    total = (width if layout.compile and gpu else 4 + width) * logits  # Eager softmax widens them.
    bucket = min(_bucket_elements(work), stage.size)
    if layout.zero_stage == 1:  # Products add to the sums. Only gloo needs room to reduce them.
        return total + (0 if gpu else 2 * 4 * bucket * (1 - work.shard(stage) / stage.size))
    total += (4 * (1 + work.config.model.mtp_num_layers) + width) * stage.output.parameters
    total += 3 * 4 * bucket
    if layout.zero_stage == 3:  # gathered: the block at work, its gradient, and the next block
        total += width * (3 * stage.largest_layer.parameters + stage.output.parameters)
    return total


def _update_bytes(work: Workload, stage: StageCost) -> float:
    """Muon's matrices, or the flat copy of the gradients that DeepSpeed makes for the step."""
    layout, bucket = work.config.parallel, _bucket_elements(work)
    if work.config.optimizer.optimizer == "muon":
        return 6 * 4 * min(bucket, stage.size)
    if layout.zero_stage == 3 and not layout.offload_optimizer:
        return 4 * min(work.shard(stage), 4 * bucket)
    return 0


def _bucket_elements(work: Workload) -> int:
    default = bucket_elements(on_cpu=work.gpu is None)
    return work.config.parallel.tuning.get("reduce_bucket_size", default)
