"""Which ways of laying a run out over ranks work, and the nearest one to one that does not."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from megatron_lite.config.options import as_typed, flag
from megatron_lite.config.pipeline_split import (
    CHUNKS,
    LAYOUT,
    STAGE_OPTIONS,
    given_stage_options,
    pipeline_faults,
)
from megatron_lite.config.sections.parallel import ParallelConfig
from megatron_lite.config.train import TrainConfig

TENSOR, PIPELINE = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
CONTEXT, EXPERT = "--context-parallel-size", "--expert-model-parallel-size"

Faults = Callable[[TrainConfig], Iterable[str]]
Values = Callable[[TrainConfig, int], Sequence[Any]]  # of an option, for a run on so many ranks


def _sizes(config: TrainConfig, world_size: int) -> list[int]:
    return divisors(world_size)


def _switch(config: TrainConfig, world_size: int) -> tuple[bool, bool]:
    return False, True


# The options that make a layout, and the values to try. The first value leaves an option unused.
# The search sets them in this order and gives up at the first fault, so an option must come after
# those that it needs. Each function sees the run as it was asked for.
SPLIT_OPTIONS: dict[str, Values] = {
    "sequence_parallel": _switch,
    "tensor_model_parallel_size": _sizes,
    "context_parallel_size": _sizes,
    "pipeline_model_parallel_size": _sizes,
    "expert_model_parallel_size": lambda run, _: divisors(run.parallel.expert_model_parallel_size),
}
LAYOUT_OPTIONS: dict[str, Values] = SPLIT_OPTIONS | {
    "zero_stage": lambda *_: (1, 2, 3),
    "offload_optimizer": _switch,
    "offload_param": _switch,
}


def data_parallel_only(config: TrainConfig) -> Iterator[str]:
    if sizes := [*_sizes_in_use(config), *map(flag, given_stage_options(config))]:
        yield (
            "A model that transformers runs trains with data parallelism only, not with "
            f"{' and '.join(sizes)}."
        )


def _sizes_in_use(config: TrainConfig) -> list[str]:
    layout = config.parallel
    sizes = {
        TENSOR: layout.tensor_model_parallel_size,
        CONTEXT: layout.context_parallel_size,
        PIPELINE: layout.pipeline_model_parallel_size,
        EXPERT: layout.expert_model_parallel_size,
    }
    return [f"{name} {size}" for name, size in sizes.items() if size > 1]


def decoder_split_faults(config: TrainConfig) -> Iterator[str]:
    model, layout = config.model, config.parallel
    tensor = layout.tensor_model_parallel_size
    yield from pipeline_faults(config)
    split = {
        "--num-attention-heads": model.num_attention_heads,
        "--num-key-value-heads": model.num_key_value_heads or 0,
        "--ffn-hidden-size": model.ffn_size,
        "--moe-ffn-hidden-size": model.moe_ffn_hidden_size or 0,
        "--moe-shared-expert-intermediate-size": model.moe_shared_expert_intermediate_size or 0,
    }
    if model.experimental_attention_variant:
        split["--linear-num-key-heads"] = model.linear_num_key_heads
    uneven = [f"{name} {size}" for name, size in split.items() if size % tensor]
    if uneven:
        yield f"{TENSOR} {tensor} must divide {' and '.join(uneven)}."
    if model.num_experts % (ranks := layout.expert_model_parallel_size):
        yield f"{EXPERT} {ranks} must divide --num-experts {model.num_experts}."
    yield from _sequence_faults(config)


def _sequence_faults(config: TrainConfig) -> Iterator[str]:
    layout, heads = config.parallel, config.model.num_attention_heads
    tensor, context = layout.tensor_model_parallel_size, layout.context_parallel_size
    both = f"{TENSOR} {tensor} x " * (tensor > 1) + f"{CONTEXT} {context}"
    if context > 1 and heads % (tensor * context):
        yield f"{both} must divide --num-attention-heads {heads}."
    values = config.model.linear_num_value_heads
    if context > 1 and config.model.experimental_attention_variant and values % (tensor * context):
        yield f"{both} must divide --linear-num-value-heads {values}."
    if config.batch.seq_length % layout.sequence_parts:
        sizes = f"{CONTEXT} {context}"
        if layout.sequence_parts > context:
            sizes = f"With --sequence-parallel, {both if context > 1 else f'{TENSOR} {tensor}'}"
        yield f"{sizes} must divide --seq-length {config.batch.seq_length}."


def layout_faults(config: TrainConfig, world_size: int, split_faults: Faults) -> Iterator[str]:
    """Each reason why this layout would fail, or would train wrongly without a word."""
    layout = config.parallel
    tensor, stages = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
    if world_size % (replica := layout.model_size * layout.context_parallel_size):
        yield (
            f"{' x '.join(_sizes_in_use(config))} needs a multiple of {replica} "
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
    config: TrainConfig,
    world_size: int,
    split_faults: Faults = decoder_split_faults,
    values: Mapping[str, Sequence[Any]] = {},
) -> Iterator[TrainConfig]:
    """The run under every layout of these ranks that has no fault, with the stages left to us.

    `values` replaces the usual ones of some options.
    """
    config = _with(config, {name: getattr(ParallelConfig, name) for name in STAGE_OPTIONS})
    values = {name: of(config, world_size) for name, of in LAYOUT_OPTIONS.items()} | dict(values)
    layouts = [_with(config, {name: unused for name, (unused, *_) in values.items()})]
    for name, (_, *others) in values.items():
        candidates = [_with(layout, {name: value}) for layout in layouts for value in others]
        layouts += [
            run for run in candidates if not any(layout_faults(run, world_size, split_faults))
        ]
    return iter(layouts)


def _with(config: TrainConfig, changes: dict[str, Any]) -> TrainConfig:
    return dataclasses.replace(config, parallel=dataclasses.replace(config.parallel, **changes))


def nearest_layout(config: TrainConfig, world_size: int, split_faults: Faults) -> str:
    """The flags to change so that the layout works: as few as possible, by as little."""

    def changed(candidate: TrainConfig) -> dict[str, int]:
        values = vars(candidate.parallel)
        return {
            name: value for name, value in values.items() if value != getattr(config.parallel, name)
        }

    def distance(candidate: TrainConfig) -> tuple[bool, int, float]:
        changes = changed(candidate)
        ratios = (
            ((value or 0) + 1) / ((getattr(config.parallel, name) or 0) + 1)
            for name, value in changes.items()
            if name != LAYOUT
        )
        far = sum(abs(math.log(ratio)) for ratio in ratios)
        return not batch_divides(candidate, world_size), len(changes), far

    # The flags for the stages are all kept, or give way to a number of chunks or to nothing.
    asked = {name: getattr(config.parallel, name) for name in STAGE_OPTIONS}
    fewer = [{CHUNKS: chunks} for chunks in range(2, min(asked[CHUNKS] or 0, 32) + 1)]
    candidates = (
        _with(layout, stages)
        for layout in workable_layouts(config, world_size, split_faults)
        for stages in (asked, *fewer, {})
    )
    working = (run for run in candidates if not any(layout_faults(run, world_size, split_faults)))
    changes = changed(min(working, key=distance))
    return " ".join(as_typed(name, value) for name, value in changes.items())


def batch_divides(config: TrainConfig, world_size: int) -> bool:
    """Whether every batch of the run is a whole number of micro-batches on each rank."""
    batch = config.batch
    unit = max(batch.micro_batch_size, 1) * config.parallel.data_parallel_size(world_size)
    sizes = (
        batch.sizes
        if batch.size_schedule
        else (batch.global_batch_size, *batch.rampup_batch_size[:2])
    )
    return all(size % unit == 0 for size in sizes)


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
