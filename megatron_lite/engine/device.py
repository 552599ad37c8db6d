"""What this rank's device can do, and getting the most from it."""

import ctypes
import os
import platform
import resource
import shutil
import socket
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch
from deepspeed.accelerator import get_accelerator

from megatron_lite.config.sections.parallel import PrecisionConfig
from megatron_lite.model.kernels.linear import cpu_multiplies
from megatron_lite.model.kernels.nvidia import multiplies_in_fp8
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


def choose_dtype(precision: PrecisionConfig, device: torch.device) -> torch.dtype:
    if precision.fp8_format and not (device.type == "cpu" or multiplies_in_fp8(device)):
        raise UserError(
            f"{device_name(device)} cannot compute in fp8, which needs an NVIDIA GPU of compute "
            "capability 8.9 or later, such as an H100. Drop --fp8-format."
        )
    accelerator = get_accelerator()
    has_bf16, has_fp16 = accelerator.is_bf16_supported(), accelerator.is_fp16_supported()
    module = torch.get_device_module(device)
    if hasattr(module, "is_bf16_supported"):  # Older GPUs emulate it, slowly.
        has_bf16 = module.is_bf16_supported(including_emulation=False)
    if precision.bf16 or precision.fp16:
        if not (has_bf16 if precision.bf16 else has_fp16):
            raise UserError(
                f"{device_name(device)} cannot compute in {'bf16' if precision.bf16 else 'fp16'}. "
                "Pass --auto-precision in place of that flag, or none for fp32."
            )
        return torch.bfloat16 if precision.bf16 else torch.float16
    if not precision.auto_precision:
        return torch.float32
    if device.type == "cpu":
        return torch.bfloat16 if cpu_multiplies(torch.bfloat16) else torch.float32
    return torch.bfloat16 if has_bf16 else torch.float16 if has_fp16 else torch.float32


def device_name(device: torch.device) -> str:
    module = torch.get_device_module(device)
    return module.get_device_name(device) if hasattr(module, "get_device_name") else device.type


def memory_bytes(device: torch.device) -> int:
    """A GPU's memory. For a CPU, the host's memory and swap, within the job's cgroup limits."""
    if device.type != "cpu":
        return get_accelerator().total_memory(device.index)
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):  # There are none but on Linux.
        own = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().split(":")[-1].strip())
        files = [folder / "memory.max" for folder in (own, *own.parents)]
        stated = [file.read_text().strip() for file in files if file.exists()]
        limits += [int(text) for text in stated if text.isdecimal()]
    return min(limits) + psutil.swap_memory().total


def choose_kernels(device: torch.device, *, tf32: bool, fixed_shapes: bool) -> None:
    """Set PyTorch's global switches. `fixed_shapes`: attention gets one shape, and no mask."""
    if device.type == "cpu" and tf32:
        raise UserError("--tf32 is for GPUs. Leave it out on a CPU.")
    # TF32 would also round what a 16-bit model computes in fp32 on purpose, such as RoPE's angles.
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    torch.backends.cuda.enable_cudnn_sdp(fixed_shapes)  # model/kernels/nvidia.py says why.


def missing_compiler(device: torch.device) -> str | None:
    """What torch.compile lacks on this host, if anything."""
    if device.type == "cpu":
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
        return None if shutil.which(compiler) else f"a C++ compiler ({compiler})"
    if find_spec("triton") is None:
        return "the package triton"
    compilers = (os.environ.get("CC", "gcc"), "clang")
    return None if any(map(shutil.which, compilers)) else "a C compiler (gcc)"


def share_cores(mesh: Mesh) -> None:
    """Divide the cores among the ranks that may run on them, unless the user chose a count."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    place = (socket.gethostname(), cores)
    sharing = mesh.world.gather_objects(place).count(place)
    if "OMP_NUM_THREADS" not in os.environ:
        physical = psutil.cpu_count(logical=False) or 1
        torch.set_num_threads(max(1, min(physical, len(cores or range(physical))) // sharing))


def tune_host_allocator(*, keep_freed: bool) -> None:
    """Whether glibc keeps freed tensors' pages, which the next step would fault in again.

    That is faster, but holes in the heap can take back all that ZeRO-3 saves.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if keep_freed:
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
    else:
        libc.mallopt(_M_MMAP_THRESHOLD, 2**18)


def seed_dropout(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        get_accelerator().manual_seed(seed)


def peak_memory_gb(device: torch.device) -> float:
    if device.type != "cpu":
        return get_accelerator().max_memory_allocated() / 2**30
    if sys.platform == "linux":  # There getrusage also counts the peak of the parent process.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
