"""Causal attention, within documents and windows, with no sequence-by-sequence mask.

Queries are [batch, seq, heads, head_size]; keys and values may have fewer heads. Every path stays
inside a compiled layer's graph, and no graph depends on the lengths of the documents.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.model.kernels import nvidia
from megatron_lite.model.kernels.attention_operator import register_attention
from megatron_lite.model.kernels.capped_attention import capped_attention
from megatron_lite.model.kernels.dropout import seeded
from megatron_lite.model.micro_batch import Documents

WINDOW_BLOCK = 512  # queries that share one band mask


class Dropout(NamedTuple):
    rate: float
    seed: Tensor  # [1], on the host; drawn outside the layer, so that recomputation gets the same
    # Tensor-parallel ranks share a random stream, but their heads need masks of their own.
    tensor_rank: int | None = None


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents | None,
    window: int | None,
    dropout: Dropout | None = None,
    cap: float | None = None,  # the logits' soft cap
) -> Tensor:
    rate, seed, tensor_rank = dropout or (0.0, None, None)
    bounds = None if documents is None else documents.host_bounds
    if cap is not None:
        return capped_attention(
            query, key, value, bounds, seed, window, cap, rate, tensor_rank or 0
        )
    if documents is None and (window is None or window >= query.shape[1]) and tensor_rank is None:
        return fused_attention(query, key, value, None, rate)
    if not rate and nvidia.has_variable_length_kernel(query):
        return nvidia.variable_length_attention(query, key, value, documents, window)
    return _attention_in_pieces(query, key, value, bounds, seed, window, rate, tensor_rank or 0)


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, dropout: float = 0.0
) -> Tensor:
    """PyTorch's fused kernel: causal, unless `visible` [..., queries, keys] says otherwise."""
    if nvidia.needs_ungrouped_heads(query, masked=visible is not None):
        key, value = _one_for_each_query(query, key, value)
    attended = F.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=visible,
        dropout_p=dropout,
        is_causal=visible is None,
        enable_gqa=key.shape[2] != query.shape[2],
    )
    return attended.transpose(1, 2)


def visible_keys(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """[queries, keys], from their places in the sequence."""
    distance = queries[:, None] - keys
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def _piece_by_piece(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor | None,
    seed: Tensor | None,
    window: int | None,
    dropout: float,
    tensor_rank: int,
) -> Tensor:
    """One call of the fused kernel for each document, or for each block of a window."""
    parts = (query, key, value)
    pieces = [[part] for part in parts]
    if bounds is not None:
        pieces = [[*part.flatten(0, 1)[None].split(bounds.diff().tolist(), 1)] for part in parts]
    with seeded(seed, tensor_rank, query.device), nvidia.cudnn_attention(allowed=False):
        attended = [
            _windowed_attention(q, k, v, window, dropout) for q, k, v in zip(*pieces, strict=True)
        ]
    return torch.cat(attended, dim=1).contiguous().view(query.shape)


# As operators these two are opaque to the compiler, which would compile each set of lengths.
_attention_in_pieces = torch.library.custom_op(
    "megatron_lite::attention_in_pieces", _piece_by_piece, mutates_args=()
)


@torch.library.custom_op("megatron_lite::attention_in_pieces_backward", mutates_args=())
def _gradients_in_pieces(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor | None,
    seed: Tensor | None,
    window: int | None,
    dropout: float,
    tensor_rank: int,
) -> list[Tensor]:
    """It repeats the forward pass, since what each kernel would save has no fixed shape."""
    _, pull_back, *_ = torch.func.vjp(
        lambda q, k, v: _piece_by_piece(q, k, v, bounds, seed, window, dropout, tensor_rank),
        *(query, key, value),
    )
    return [part.contiguous() for part in pull_back(gradient.contiguous())]


register_attention(_attention_in_pieces, _gradients_in_pieces)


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
