"""The few kernels that we pick by hand on NVIDIA's cards."""

import torch
from torch import Tensor

from megatron_lite.model.micro_batch import Documents


def needs_ungrouped_heads(query: Tensor, *, masked: bool) -> bool:
    """Only flash attention groups queries; without it PyTorch would keep all the scores."""
    return query.is_cuda and (masked or not _has_flash_attention(query.dtype))


def has_variable_length_kernel(query: Tensor) -> bool:
    return query.is_cuda and query.shape[-1] % 8 == 0 and _has_flash_attention(query.dtype)


def multiplies_into_fp32(factor: Tensor) -> bool:
    return factor.is_cuda and torch.version.hip is None and _is_ampere_or_later()


@torch.compiler.assume_constant_result
def _has_flash_attention(dtype: torch.dtype) -> bool:
    built = torch.backends.cuda.is_flash_attention_available()
    return built and _is_ampere_or_later() and dtype.itemsize == 2


def _is_ampere_or_later() -> bool:
    return torch.cuda.get_device_capability() >= (8, 0)


def variable_length_attention(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents | None, window: int | None
) -> Tensor:
    """All documents in one kernel. The three tensors are [batch, seq, heads, head_size]."""
    from torch.nn.attention.varlen import varlen_attn

    batch, longest = query.shape[:2]
    if documents is None:
        bounds = torch.arange(batch + 1, dtype=torch.int32, device=query.device) * longest
    else:
        bounds, longest = documents.bounds, max(documents.lengths)
    attended = varlen_attn(
        query.flatten(0, 1),
        key.flatten(0, 1),
        value.flatten(0, 1),
        bounds,
        bounds,
        longest,
        longest,
        window_size=(-1 if window is None else window - 1, 0),
    )
    assert isinstance(attended, Tensor)
    return attended.view(query.shape)
