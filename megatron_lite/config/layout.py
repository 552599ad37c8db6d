"""Which ways of laying a run out over ranks work, and the nearest one to one that does not."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from megatron_lite.config.options import as_typed
from megatron_lite.config.train import TrainConfig

TENSOR, PIPELINE = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
EXPERT = "--expert-model-parallel-size"
LAYOUT_OPTIONS = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "zero_stage",
    "offload_optimizer",
    "offload_param",
    "expert_model_parallel_size",
)


Faults = Callable[[TrainConfig], Iterable[str]]


def data_parallel_only(config: TrainConfig) -> Iterator[str]:
    layout = config.parallel
    tensor, stages = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
    if tensor * stages > 1:
        yield (
            "LoRA, and a transformers model that has no native form, train with data "
            f"parallelism only, not with {TENSOR} {tensor} and {PIPELINE} {stages}."
        )


def decoder_split_faults(config: TrainConfig) -> Iterator[str]:
    if config.finetuning.lora_rank:
        yield from data_parallel_only(config)
        return
    model, layout = config.model, config.parallel
    tensor, stages = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
    if stages > model.num_layers > 0:
        yield f"{PIPELINE} {stages} is more stages than --num-layers {model.num_layers}."
    split = {
        "--num-attention-heads": model.num_attention_heads,
        "--num-key-value-heads": model.num_key_value_heads or 0,
        "--ffn-hidden-size": model.ffn_size,
    }
    uneven = [f"{name} {size}" for name, size in split.items() if size % tensor]
    if uneven:
        yield f"{TENSOR} {tensor} must divide {' and '.join(uneven)}."


def layout_faults(config: TrainConfig, world_size: int, split_faults: Faults) -> Iterator[str]:
    """Each reason why this layout would fail, or would train wrongly without a word."""
    layout = config.parallel
    tensor, stages = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
    if world_size % (tensor * stages):
        yield (
            f"{TENSOR} {tensor} x {PIPELINE} {stages} needs a multiple of {tensor * stages} "
            f"ranks, and there {'is 1' if world_size == 1 else f'are {world_size}'}."
        )
    if stages > 1 and layout.zero_stage > 1:
        yield f"{PIPELINE} {stages} needs --zero-stage 1, not {layout.zero_stage}."
    experts = layout.expert_model_parallel_size
    if experts > 1 and world_size % (tensor * stages * experts):
        yield (
            f"{EXPERT} {experts} x {TENSOR} {tensor} x {PIPELINE} {stages} needs a multiple of "
            f"{tensor * stages * experts} ranks, not {world_size}."
        )
    if experts > 1 and layout.zero_stage > 1:
        yield f"{EXPERT} {experts} needs --zero-stage 1, not {layout.zero_stage}."
    if layout.offload_param and layout.zero_stage != 3:
        yield f"--offload-param needs --zero-stage 3, not {layout.zero_stage}."
    yield from split_faults(config)


def workable_layouts(
    config: TrainConfig, world_size: int, split_faults: Faults = decoder_split_faults
) -> Iterator[TrainConfig]:
    """The run under every layout of these ranks that has no fault."""
    sizes = divisors(world_size)
    both, experts = (False, True), divisors(config.parallel.expert_model_parallel_size)
    for choice in itertools.product(sizes, sizes, (1, 2, 3), both, both, experts):
        if world_size % (choice[0] * choice[1]) == 0:
            changes: dict = dict(zip(LAYOUT_OPTIONS, choice, strict=True))
            layout = dataclasses.replace(config.parallel, **changes)
            candidate = dataclasses.replace(config, parallel=layout)
            if not any(layout_faults(candidate, world_size, split_faults)):
                yield candidate


def nearest_layout(config: TrainConfig, world_size: int, split_faults: Faults) -> str:
    """The flags to change so that the layout works: as few as possible, by as little."""

    def changed(candidate: TrainConfig) -> dict[str, int]:
        values = {name: getattr(candidate.parallel, name) for name in LAYOUT_OPTIONS}
        return {
            name: value for name, value in values.items() if value != getattr(config.parallel, name)
        }

    def distance(candidate: TrainConfig) -> tuple[bool, int, float]:
        changes = changed(candidate)
        ratios = (
            (value + 1) / (getattr(config.parallel, name) + 1) for name, value in changes.items()
        )
        far = sum(abs(math.log(ratio)) for ratio in ratios)
        return not batch_divides(candidate, world_size), len(changes), far

    nearest = min(workable_layouts(config, world_size, split_faults), key=distance)
    return " ".join(as_typed(name, value) for name, value in changed(nearest).items())


def batch_divides(config: TrainConfig, world_size: int) -> bool:
    """Whether every batch of the run is a whole number of micro-batches on each rank."""
    batch = config.batch
    unit = max(batch.micro_batch_size, 1) * config.parallel.data_parallel_size(world_size)
    return all(size % unit == 0 for size in (batch.global_batch_size, *batch.rampup_batch_size[:2]))


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
