"""DeepSpeed's configuration, written from ours."""

import json
from typing import Any

import torch

from megatron_lite.config.buffers import bucket_elements
from megatron_lite.config.train import TrainConfig


def deepspeed_settings(
    config: TrainConfig, dtype: torch.dtype, device: torch.device
) -> dict[str, Any]:
    settings = {
        # DeepSpeed takes context ranks for replicas, each with rows of its own.
        "train_batch_size": config.batch.global_batch_size * config.parallel.context_parallel_size,
        "train_micro_batch_size_per_gpu": config.batch.micro_batch_size,
        "gradient_clipping": config.optimizer.clip_grad,
        "zero_optimization": _zero_settings(config, device),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # Without either of these two, small gradients are rounded away in the sum.
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "timers": {"throughput": {"enabled": False}},  # It waits for the device at every pass.
    }
    if dtype == torch.bfloat16:
        # Each gradient joins the fp32 sum as it arrives, so no bf16 copy of them all is kept.
        settings["bf16"] = {"enabled": True, "immediate_grad_update": True}
    if dtype == torch.float16:
        precision = config.precision
        settings["fp16"] = {
            "enabled": True,
            "loss_scale": precision.loss_scale or 0,
            "loss_scale_window": precision.loss_scale_window,
            "hysteresis": precision.hysteresis,
        }
    return settings


def _zero_settings(config: TrainConfig, device: torch.device) -> dict[str, Any]:
    layout, on_accelerator = config.parallel, device.type != "cpu"
    bucket = bucket_elements(on_cpu=not on_accelerator)
    zero = {
        "reduce_bucket_size": bucket,
        "overlap_comm": on_accelerator and layout.zero_stage > 1,
    }
    if (
        layout.zero_stage == 2
    ):  # Reduce to each gradient's owner: an all-reduce sends twice as much.
        zero["use_multi_rank_bucket_allreduce"] = False
    if layout.zero_stage == 3:
        zero |= {
            "stage3_prefetch_bucket_size": bucket,
            # By default a billion parameters stay gathered between forward and backward.
            "stage3_max_reuse_distance": 0,
            "sub_group_size": 4 * bucket,
        }
    host = {"device": "cpu", "pin_memory": on_accelerator}
    required: dict[str, Any] = {"stage": layout.zero_stage}
    if layout.pipeline_model_parallel_size > 1:  # Tied gradients are summed before any reduction.
        required["overlap_comm"] = False
    if layout.offload_optimizer:
        required["offload_optimizer"] = host
    if layout.offload_param:
        required["offload_param"] = host
    return zero | json.loads(layout.zero_tuning or "{}") | required
