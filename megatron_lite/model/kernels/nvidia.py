"""The few kernels that we pick by hand on NVIDIA's GPUs."""

import importlib.util
import inspect
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from megatron_lite.model.micro_batch import Documents

LARGEST_FLASH_HEAD = 256


def needs_ungrouped_heads(query: Tensor, *, masked: bool) -> bool:
    """Only flash attention groups queries; without it PyTorch would keep all the scores."""
    return _is_cuda(query) and (masked or not _has_flash_attention(query.dtype))


def has_variable_length_kernel(query: Tensor) -> bool:
    fits = query.shape[-1] % 8 == 0 and query.shape[-1] <= LARGEST_FLASH_HEAD
    return _is_cuda(query) and fits and _has_flash_attention(query.dtype)


def has_delta_rule_kernel(key: Tensor) -> bool:
    fits = key.dtype.itemsize == 2 and key.shape[-1] <= LARGEST_FLASH_HEAD
    # PyTorch cannot vouch for another library's kernel, so --deterministic-mode does without it.
    return (
        _is_cuda(key) and fits and _has_fla() and not torch.are_deterministic_algorithms_enabled()
    )


@torch.compiler.assume_constant_result
def _has_fla() -> bool:
    return importlib.util.find_spec("fla") is not None


def multiplies_into_fp32(factor: Tensor) -> bool:
    return _is_cuda(factor) and torch.version.hip is None and _is_ampere_or_later()


def multiplies_in_fp8(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability() >= (8, 9)


@contextmanager
def cudnn_attention(*, allowed: bool) -> Iterator[None]:
    """PyTorch prefers cuDNN's attention on an H100, where it is the fastest. But it has returned
    NaN with masks and builds a plan for each new shape, so allow it only where neither occurs.
    """
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(before and allowed)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def _is_cuda(tensor: Tensor) -> bool:
    return tensor.is_cuda


@torch.compiler.assume_constant_result
def _has_flash_attention(dtype: torch.dtype) -> bool:
    built = torch.backends.cuda.is_flash_attention_available()
    return built and _is_ampere_or_later() and dtype.itemsize == 2


def _is_ampere_or_later() -> bool:
    return torch.cuda.get_device_capability() >= (8, 0)


@torch.compiler.assume_constant_result
def _asks_for_gqa() -> bool:
    """The kernel always takes fewer key heads. After torch 2.11 its wrapper wants to be told."""
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


def variable_length_attention(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents | None, window: int | None
) -> Tensor:
    """All documents in one kernel. The three tensors are [batch, seq, heads, head_size]."""
    from torch.nn.attention.varlen import varlen_attn

    # The longest document only sizes the kernel's grid. A row is as good a bound, and constant.
    batch, longest = query.shape[:2]
    if documents is None:
        bounds = torch.arange(batch + 1, dtype=torch.int32, device=query.device) * longest
    else:
        bounds = documents.bounds
    options: dict = {"enable_gqa": True} if _asks_for_gqa() else {}
    attended = varlen_attn(
        query.flatten(0, 1),
        key.flatten(0, 1),
        value.flatten(0, 1),
        bounds,
        bounds,
        longest,
        longest,
        window_size=(-1 if window is None else window - 1, 0),
        **options,
    )
    assert isinstance(attended, Tensor)
    return attended.view(query.shape)


@torch.compiler.disable  # as fla's function is, so a compiled layer has a graph on each side of it
def fla_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    documents: Documents | None,
) -> Tensor:
    """The kernel of flash-linear-attention, which takes documents as one row."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    group = value.shape[2] // key.shape[2]
    parts = [
        *(part.repeat_interleave(group, dim=2) for part in (query, key)),
        value,
        log_decay,
        beta,
    ]
    bounds = {}
    if documents is not None:
        parts = [part.flatten(0, 1)[None] for part in parts]
        bounds = {
            "cu_seqlens": documents.bounds.long(),
            "cu_seqlens_cpu": documents.host_bounds.long(),
        }
    return chunk_gated_delta_rule(*parts, scale=1.0, **bounds)[0].reshape(value.shape)
