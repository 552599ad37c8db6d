"""An embedding's look-up, whose gradient touches only the rows that were looked up."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.model.kernels.main_grad import gradient_slot, sum_in


def look_up(ids: Tensor, weight: Tensor) -> Tensor:
    slot = gradient_slot(weight)
    return F.embedding(ids, weight) if slot is None else _LookUp.apply(ids, weight, slot)


@torch.library.custom_op("megatron_lite::add_embedding_gradient", mutates_args=())
def _add_gradient(slot: Tensor, ids: Tensor, gradient: Tensor) -> Tensor:
    total, ids, rows = sum_in(slot), ids.flatten().long(), gradient.flatten(0, -2).float()
    # Each of these adds a repeated id's rows in a fixed order on its device, and not on the other.
    if total.is_cpu:
        total.index_add_(0, ids, rows)
    else:
        total.index_put_((ids,), rows, accumulate=True)
    return torch.zeros_like(slot)


_add_gradient.register_fake(lambda slot, *_: torch.empty_like(slot))


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ids: Tensor, weight: Tensor, slot: Tensor) -> Tensor:
        context.save_for_backward(slot, ids)
        return F.embedding(ids, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, _add_gradient(*context.saved_tensors, gradient)
