"""How the work is laid out over devices, and in which precision."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from megatron_lite.config.options import option

# Keys of DeepSpeed's zero_optimization that are handed to it as they are.
ZERO_TUNING_SIZES = (
    *("reduce_bucket_size", "allgather_bucket_size", "stage3_max_live_parameters"),
    *("stage3_max_reuse_distance", "stage3_param_persistence_threshold"),
    *("stage3_prefetch_bucket_size", "stage3_model_persistence_threshold", "sub_group_size"),
)

_stage_option = functools.partial(option, None, accepts_none=True)


@dataclass(frozen=True)
class ParallelConfig:
    """Layout and speed (these change no result)."""

    tensor_model_parallel_size: int = option(
        1, "Ranks that share each layer.", minimum=1, maximum=10_000
    )
    sequence_parallel: bool = option(
        False, "Tensor-parallel ranks split the activations between blocks along the sequence."
    )
    context_parallel_size: int = option(
        1, "Ranks that split each sequence, and exchange heads.", minimum=1, maximum=10_000
    )
    pipeline_model_parallel_size: int = option(1, "Pipeline stages.", minimum=1, maximum=10_000)
    num_virtual_stages_per_pipeline_rank: int | None = _stage_option(
        "Interleaved 1F1B: runs of layers (chunks) on each rank.", minimum=1, maximum=1000
    )
    num_layers_per_virtual_pipeline_stage: int | None = _stage_option(
        "Interleaved 1F1B, by the layers in a chunk.", minimum=1
    )
    microbatch_group_size_per_virtual_pipeline_stage: int | None = _stage_option(
        "Micro-batches that cross a chunk together. Default: the pipeline size.", minimum=1
    )
    pipeline_model_parallel_layout: str | None = _stage_option(
        "Every stage's contents, such as 'Et*3|(tt|)*29,m|L'. Default: balanced by FLOPs."
    )
    decoder_first_pipeline_num_layers: int | None = _stage_option(
        "Layers on the first pipeline rank.", minimum=0
    )
    decoder_last_pipeline_num_layers: int | None = _stage_option(
        "Layers on the last pipeline rank.", minimum=0
    )
    account_for_embedding_in_pipeline_split: bool = option(
        False, "Split the layers evenly, counting the embedding as one."
    )
    account_for_loss_in_pipeline_split: bool = option(
        False, "Split the layers evenly, counting the output layer and the loss as one."
    )
    expert_model_parallel_size: int = option(
        1, "Data-parallel ranks that divide each layer's experts.", minimum=1, maximum=10_000
    )
    zero_stage: int = option(1, "ZeRO stage; 0 runs as 1.", minimum=0, maximum=3)
    offload_optimizer: bool = option(False, "Keep optimizer state in host memory.")
    offload_param: bool = option(False, "Keep parameters in host memory (ZeRO-3).")
    recompute_granularity: Literal["full", "selective"] | None = option(
        None, "Recompute whole layers in the backward pass, or all but their matmuls."
    )
    compile: bool | None = option(
        None, "Compile each layer (--no-compile: do not). Default: where it repays the wait."
    )
    deterministic_mode: bool = option(
        False, "Use only kernels and collectives that give the same bits on every launch."
    )
    zero_tuning: str | None = option(
        None, "JSON of DeepSpeed zero_optimization keys that only tune, such as bucket sizes."
    )
    distributed_timeout_minutes: float = option(
        10.0, "How long a rank waits for the others before it gives up.", minimum=0.01
    )

    @property
    def model_size(self) -> int:
        """The ranks that together hold each weight once."""
        return self.tensor_model_parallel_size * self.pipeline_model_parallel_size

    @property
    def sequence_parts(self) -> int:
        """Among how many ranks a row's activations are split between blocks."""
        tensor = self.tensor_model_parallel_size if self.sequence_parallel else 1
        return self.context_parallel_size * tensor

    @property
    def tuning(self) -> dict[str, int]:
        return json.loads(self.zero_tuning or "{}")

    def data_parallel_size(self, world_size: int) -> int:
        """The ranks that split the batch."""
        return world_size // (self.model_size * self.context_parallel_size)

    def shard_count(self, world_size: int) -> int:
        """The ranks that sum a weight's gradient and share its ZeRO state: data x context."""
        return world_size // self.model_size


def zero_tuning_faults(text: str | None) -> Iterator[str]:
    kinds = dict.fromkeys(ZERO_TUNING_SIZES, int) | {"overlap_comm": bool}
    try:
        tuning = json.loads(text or "{}")
    except (ValueError, RecursionError):
        tuning = None
    if not isinstance(tuning, dict) or any(
        type(value) is not kinds.get(key) or value < 0 for key, value in tuning.items()
    ):
        yield (
            "--zero-tuning must be a JSON object of whole numbers (true or false for "
            f"overlap_comm) under these keys: {', '.join(kinds)}."
        )


@dataclass(frozen=True)
class PrecisionConfig:
    """Precision (fp32 unless chosen; master weights and gradient sums are always fp32)."""

    bf16: bool = option(False, "Compute in bfloat16.")
    fp16: bool = option(False, "Compute in float16, with loss scaling.")
    auto_precision: bool = option(False, "bf16 or fp16, whichever the device does well, else fp32.")
    tf32: bool = option(False, "On a GPU, let fp32 matmuls round their inputs to TF32.")
    fp8_format: Literal["e4m3", "hybrid"] | None = option(
        None, "Run the layers' linear products in fp8. hybrid gives gradients e5m2's wider range."
    )
    first_last_layers_bf16: bool = option(False, "Keep the first and last layers out of fp8.")
    num_layers_at_start_in_bf16: int = option(1, "How many at the start.", minimum=0)
    num_layers_at_end_in_bf16: int = option(1, "How many at the end.", minimum=0)
    loss_scale: float | None = option(None, "Fixed fp16 loss scale. Default: dynamic.", minimum=0)
    initial_loss_scale: float = option(2.0**32, "First dynamic loss scale.", minimum=1)
    min_loss_scale: float = option(1.0, "Lowest dynamic loss scale.", minimum=0)
    loss_scale_window: int = option(1000, "Clean steps before the scale doubles.", minimum=1)
    hysteresis: int = option(2, "Overflows before it halves.", minimum=1)
