"""Expert parallelism's exchange: rows travel to the rank that holds their expert, and back.

How many rows arrive depends on the routing. Only `plan_exchange` reads that on the host. Compiled
code takes the number as a size that it knows nothing about, so one graph serves every load.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

_group_named: Any = _resolve_process_group  # An operator's arguments can hold only its name.


@torch.library.custom_op("megatron_lite::plan_exchange", mutates_args=())
def plan_exchange(loads: Tensor, ranks: int, group: str) -> tuple[Tensor, Tensor, Tensor]:
    """From this rank's rows for each of all experts, three things about the exchange:

    the rows sent to and received from each rank, [2, ranks] on the host; the loads of own experts;
    and the order that sorts the received rows, which come by rank and then by expert, by expert.
    """
    arriving = torch.empty_like(loads)
    dist.all_to_all_single(arriving, loads.contiguous(), group=_group_named(group))
    sizes = torch.stack([loads, arriving]).view(2, ranks, -1).sum(dim=2).cpu()
    own = torch.arange(len(loads), device=loads.device) % (len(loads) // ranks)
    experts = own.repeat_interleave(arriving, output_size=int(sizes[1].sum()))
    return sizes, arriving.view(ranks, -1).sum(dim=0), experts.argsort(stable=True)


@plan_exchange.register_fake
def _(loads: Tensor, ranks: int, group: str) -> tuple[Tensor, Tensor, Tensor]:
    sizes = loads.new_empty(2, ranks, device="cpu")
    arriving = torch.library.get_ctx().new_dynamic_size()
    return sizes, loads.new_empty(loads.shape[0] // ranks), loads.new_empty(arriving)


@torch.library.custom_op("megatron_lite::send_to_experts", mutates_args=())
def send_to_experts(parts: list[Tensor], sizes: Tensor, order: Tensor, group: str) -> list[Tensor]:
    """Each of `parts` has an entry for each row. They share one operator, so that no compiler can
    put their collectives in different orders on different ranks.
    """
    sent, received = sizes.tolist()
    return [part.index_select(0, order) for part in _all_to_all(parts, sent, received, group)]


@torch.library.custom_op("megatron_lite::send_back", mutates_args=())
def send_back(
    parts: list[Tensor], sizes: Tensor, order: Tensor, group: str, rows: int
) -> list[Tensor]:
    """The inverse, and so also the gradient. `rows` is how many this rank had sent."""
    received, sent = sizes.tolist()
    places = torch.arange(len(order), device=order.device)
    inverse = torch.empty_like(order).scatter_(0, order, places)
    return _all_to_all([part.index_select(0, inverse) for part in parts], sent, received, group)


def _all_to_all(
    parts: list[Tensor], sent: list[int], received: list[int], group: str
) -> list[Tensor]:
    results, ranks = _with_rows(parts, sum(received)), _group_named(group)
    pending = [
        dist.all_to_all_single(result, part.contiguous(), received, sent, ranks, async_op=True)
        for result, part in zip(results, parts, strict=True)
    ]
    for work in pending:
        work.wait()
    return results


def _with_rows(parts: list[Tensor], rows: int) -> list[Tensor]:
    return [part.new_empty(rows, *part.shape[1:]) for part in parts]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    parts, sizes, order, ctx.group, *_ = inputs
    ctx.rows = parts[0].shape[0]
    ctx.save_for_backward(sizes, order)


send_to_experts.register_fake(lambda parts, _, order, __: _with_rows(parts, order.shape[0]))
send_back.register_fake(lambda parts, _, __, ___, rows: _with_rows(parts, rows))
send_to_experts.register_autograd(
    lambda ctx, parts: (send_back(parts, *ctx.saved_tensors, ctx.group, ctx.rows), *[None] * 3),
    setup_context=_remember,
)
send_back.register_autograd(
    lambda ctx, parts: (send_to_experts(parts, *ctx.saved_tensors, ctx.group), *[None] * 4),
    setup_context=_remember,
)
