"""The arithmetic in a token, and how fast common GPUs can do it."""

import re
from dataclasses import dataclass

from megatron_lite.config.train import TrainConfig
from megatron_lite.model.decoder_spec import training_flops
from megatron_lite.model.spec import Setting
from megatron_lite.runtime.errors import UserError, suggest


@dataclass(frozen=True)
class GpuSpec:
    """Vendors' peak rates, without sparsity."""

    name: str
    memory_gb: float  # 2^30 bytes, as `peak_memory_gb` counts them
    tflops_16: float
    tflops_tf32: float
    tflops_fp32: float
    link_gbps: float  # GB/s each way between the GPUs of a host
    pattern: str  # of the name that the driver reports
    has_bf16: bool = True
    has_fp8: bool = False  # that we can use, at twice the 16-bit rate

    def peak_tflops(self, config: TrainConfig) -> float:
        precision = config.precision
        if precision.bf16 or precision.fp16 or precision.auto_precision:
            return self.tflops_16
        return self.tflops_tf32 if precision.tf32 else self.tflops_fp32


# The first match wins, so a variant comes before its family.
GPU_SPECS = (
    GpuSpec("gb200", 184, 2500, 1250, 80, 900, r"\bGB200", has_fp8=True),
    GpuSpec("b200", 178, 2250, 1100, 75, 900, r"\bB200", has_fp8=True),
    GpuSpec("gh200", 95, 989, 495, 67, 450, r"\bGH200", has_fp8=True),
    GpuSpec("h200", 140, 989, 495, 67, 450, r"\bH200(?! NVL)", has_fp8=True),
    GpuSpec("h100-pcie", 79, 756, 378, 51, 50, r"\bH100 PCIe", has_fp8=True),
    GpuSpec("h100", 79, 989, 495, 67, 450, r"\bH100(?! NVL)", has_fp8=True),
    GpuSpec("a100-40gb", 39.4, 312, 156, 19.5, 300, r"\bA100.*40GB"),
    GpuSpec("a100-80gb", 79, 312, 156, 19.5, 300, r"\bA100\b"),
    GpuSpec("l40s", 44.4, 362, 183, 91.6, 25, r"\bL40S", has_fp8=True),
    GpuSpec("l4", 22, 121, 60, 30.3, 25, r"\bL4\b", has_fp8=True),
    GpuSpec("a10", 22, 125, 62.5, 31.2, 25, r"\bA10\b"),
    GpuSpec("rtx4090", 23.5, 165, 83, 83, 25, r"RTX 4090$", has_fp8=True),
    GpuSpec("rtx3090", 23.5, 71, 36, 36, 25, r"RTX 3090$"),
    GpuSpec("v100-16gb", 15.7, 125, 15.7, 15.7, 150, r"\bV100.*16GB", has_bf16=False),
    GpuSpec("v100-32gb", 31.7, 125, 15.7, 15.7, 150, r"\bV100", has_bf16=False),
    GpuSpec("t4", 14.7, 65, 8.1, 8.1, 12, r"\bT4\b", has_bf16=False),
    GpuSpec("mi300x", 191, 1307, 654, 163, 448, r"MI300X"),
    GpuSpec("mi250x", 63, 191.5, 48, 48, 100, r"MI250X"),  # one of its two dies, which is one rank
    # Aurora's: one of its two tiles, which is one rank. 448 engines x 512 operations x 1.3 GHz.
    GpuSpec("max1550", 63, 298, 149, 18.6, 50, r"\b(Max|MAX) 1550"),
)


def gpu_of_device(device_name: str) -> GpuSpec | None:
    return next((gpu for gpu in GPU_SPECS if re.search(gpu.pattern, device_name)), None)


def gpu_named(gpu_type: str) -> GpuSpec:
    by_name = {gpu.name: gpu for gpu in GPU_SPECS}
    gpu = by_name.get(gpu_type.lower()) or gpu_of_device(gpu_type.upper())
    if gpu is None:
        raise UserError(
            f"Unknown --gpu-type {gpu_type}.{suggest(gpu_type.lower(), by_name)} "
            f"Known: {', '.join(by_name)}."
        )
    return gpu


def flops_per_token(
    config: TrainConfig, context: float | None = None, scored_share: float = 1.0
) -> float | None:
    """None for LoRA and transformers models, which the specs do not describe.

    Fine-tuning attends within examples of `context` tokens, and scores only a share of them.
    """
    if not config.model.num_layers or config.finetuning.lora_rank:
        return None
    setting = Setting(
        context or config.batch.seq_length, config.parallel.tensor_model_parallel_size
    )
    return training_flops(config.model, setting, scored_share)
