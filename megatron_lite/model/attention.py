"""Causal attention, within documents and windows, with no sequence-by-sequence mask.

Queries are [batch, seq, heads, head_size]; keys and values may have fewer heads.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.model import nvidia
from megatron_lite.model.matmul import arithmetic_dtype
from megatron_lite.model.micro_batch import Documents
from megatron_lite.model.widened_attention import widened_attention

WINDOW_BLOCK = 512  # queries that share one band mask


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents | None,
    window: int | None,
    dropout: float,
) -> Tensor:
    if documents is None and (window is None or window >= query.shape[1]):
        return fused_attention(query, key, value, None, dropout)
    return _attention_in_pieces(query, key, value, documents, window, dropout)


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, dropout: float = 0.0
) -> Tensor:
    """PyTorch's fused kernel: causal, unless `visible` [..., queries, keys] says otherwise."""
    dtype = arithmetic_dtype(query.dtype, query.device.type)
    if nvidia.needs_ungrouped_heads(query, masked=visible is not None):
        key, value = _one_for_each_query(query, key, value)
    by_head = [part.transpose(1, 2) for part in (query, key, value)]
    if dtype != query.dtype and visible is None and not dropout:
        return widened_attention(*by_head)[0].transpose(1, 2)
    attended = F.scaled_dot_product_attention(
        by_head[0].to(dtype),
        by_head[1].to(dtype),
        by_head[2].to(dtype),
        attn_mask=visible,
        dropout_p=dropout,
        is_causal=visible is None,
        enable_gqa=key.shape[2] != query.shape[2],
    )
    return attended.transpose(1, 2).to(query.dtype)


def visible_keys(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """[queries, keys], from their places in the sequence."""
    distance = queries[:, None] - keys
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


@torch.compiler.disable  # The lengths differ in every batch, and each set would be compiled.
def _attention_in_pieces(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents | None,
    window: int | None,
    dropout: float,
) -> Tensor:
    if not dropout and nvidia.has_variable_length_kernel(query):
        key, value = _one_for_each_query(query, key, value)
        return nvidia.variable_length_attention(query, key, value, documents, window)
    if documents is None:
        return _windowed_attention(query, key, value, window, dropout)
    pieces = (part.flatten(0, 1)[None].split(documents.lengths, 1) for part in (query, key, value))
    attended = [
        _windowed_attention(q, k, v, window, dropout) for q, k, v in zip(*pieces, strict=True)
    ]
    return torch.cat(attended, dim=1).view(query.shape)


def _windowed_attention(
    query: Tensor, key: Tensor, value: Tensor, window: int | None, dropout: float
) -> Tensor:
    length = query.shape[1]
    if window is None or window >= length:
        return fused_attention(query, key, value, None, dropout)
    places = torch.arange(length, device=query.device)
    blocks = []
    for start in range(0, length, WINDOW_BLOCK):
        asking = slice(start, start + WINDOW_BLOCK)
        seen = slice(max(0, start - window + 1), asking.stop)
        visible = visible_keys(places[asking], places[seen], window)
        blocks.append(
            fused_attention(query[:, asking], key[:, seen], value[:, seen], visible, dropout)
        )
    return torch.cat(blocks, dim=1)


def _one_for_each_query(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    group = query.shape[2] // key.shape[2]
    if group == 1:
        return key, value
    return key.repeat_interleave(group, dim=2), value.repeat_interleave(group, dim=2)
