"""Causal attention with a soft cap on its logits, which none of PyTorch's fused kernels has.

Only one block of queries has its scores in memory at a time, in either pass.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.model.kernels.attention_operator import register_attention
from megatron_lite.model.kernels.dropout import seeded

QUERY_BLOCK = 256


def capped_scores_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, cap: float, dropout: float = 0.0
) -> Tensor:
    """The plain formula, on [batch, seq, heads, head_size]. `visible`: [..., queries, keys]."""
    grouped = query.unflatten(2, (key.shape[2], -1)) / (cap * query.shape[-1] ** 0.5)
    scores = cap * torch.einsum("bqhgd,bkhd->bhgqk", grouped, key).float().tanh()
    weights = scores.masked_fill(~visible[..., None, :, :], float("-inf")).softmax(dim=-1)
    weights = F.dropout(weights, dropout).to(value.dtype)
    return torch.einsum("bhgqk,bkhd->bqhgd", weights, value).flatten(2, 3)


def visible_blocks(
    query: Tensor, bounds: Tensor | None, window: int | None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """With the rows end to end: each block's queries and keys, and which of those each one sees."""
    batch, length = query.shape[:2]
    bounds = torch.arange(batch + 1) * length if bounds is None else bounds.long()
    first_seen = bounds[:-1].repeat_interleave(bounds.diff())
    if window is not None:
        first_seen = first_seen.maximum(torch.arange(batch * length) - window + 1)
    places = torch.arange(batch * length, device=query.device)
    first_on_device = first_seen.to(query.device, non_blocking=True)
    for start in range(0, batch * length, QUERY_BLOCK):
        asking = slice(start, start + QUERY_BLOCK)
        seen = slice(int(first_seen[start]), asking.stop)
        keys = places[seen]
        visible = (keys <= places[asking, None]) & (keys >= first_on_device[asking, None])
        yield asking, seen, visible


def _blocks(
    query: Tensor, bounds: Tensor | None, window: int | None, cap: float, dropout: float
) -> Iterator[tuple[tuple[slice, ...], Callable[..., Tensor]]]:
    """Each block's queries, keys and values, and its function of them."""
    for asking, seen, visible in visible_blocks(query, bounds, window):

        def attend(*parts: Tensor, visible: Tensor = visible) -> Tensor:
            query, key, value = (part[None] for part in parts)
            return capped_scores_attention(query, key, value, visible, cap, dropout)[0]

        yield (asking, seen, seen), attend


@torch.library.custom_op("megatron_lite::capped_attention", mutates_args=())
def capped_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor | None,  # of the documents, on the host
    seed: Tensor | None,
    window: int | None,
    cap: float,
    dropout: float,
    tensor_rank: int,
) -> Tensor:
    parts = [part.flatten(0, 1) for part in (query, key, value)]
    with seeded(seed, tensor_rank, query.device):
        blocks = [
            attend(*(part[run] for part, run in zip(parts, runs, strict=True)))
            for runs, attend in _blocks(query, bounds, window, cap, dropout)
        ]
    return torch.cat(blocks).contiguous().view(query.shape)


@torch.library.custom_op("megatron_lite::capped_attention_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor | None,
    seed: Tensor | None,
    window: int | None,
    cap: float,
    dropout: float,
    tensor_rank: int,
) -> list[Tensor]:
    parts, gradient = [part.flatten(0, 1) for part in (query, key, value)], gradient.flatten(0, 1)
    totals = [part.new_zeros(part.shape, dtype=torch.float32) for part in parts]
    with seeded(seed, tensor_rank, query.device):
        for runs, attend in _blocks(query, bounds, window, cap, dropout):
            inputs = (part[run] for part, run in zip(parts, runs, strict=True))
            found = torch.func.vjp(attend, *inputs)[1](gradient[runs[0]])
            for total, run, share in zip(totals, runs, found, strict=True):
                total[run] += share
    return [total.to(query.dtype).unflatten(0, query.shape[:2]) for total in totals]


register_attention(capped_attention, _gradients)
