"""Weight gradients that go straight into their fp32 sums, each a parameter's `main_grad`.

Compiled code never sees a sum. It would have to save it for the backward pass, and could add to a
copy. It sees the parameter's slot instead: a number on the host that names the sum. A slot asks for
a gradient, always zero, which keeps the compiler from dropping the addition as dead code.
"""

from weakref import WeakValueDictionary

import torch
from torch import Tensor

from megatron_lite.model.kernels import nvidia

_SUMS: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def give_main_grad(parameter: Tensor, total: Tensor) -> None:
    """From here on, products add the parameter's gradient to `total` and leave `.grad` empty."""
    _SUMS[id(total)] = total
    slot = torch.tensor([id(total)], dtype=torch.float64, device="cpu", requires_grad=True)
    vars(parameter).update(main_grad=total, gradient_slot=slot)


def gradient_slot(weight: Tensor) -> Tensor | None:
    return getattr(weight, "gradient_slot", None)


def sum_in(slot: Tensor) -> Tensor:
    return _SUMS[int(slot.item())]


def add_product(
    total: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0, beta: int = 1
) -> None:
    """`addmm_`, also of 16-bit factors into an fp32 sum; where the device can, in one kernel."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, alpha=alpha, beta=beta)
    elif nvidia.multiplies_into_fp32(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, alpha=alpha, beta=beta, out=total)
    else:
        (total if beta else total.zero_()).add_(left @ right, alpha=alpha)


@torch.library.custom_op("megatron_lite::add_weight_gradient", mutates_args=())
def add_weight_gradient(slot: Tensor, gradient: Tensor, rows: Tensor) -> Tensor:
    """Add the transpose of [tokens, out] times [tokens, in]. Returns the slot's gradient."""
    add_product(sum_in(slot), gradient.T, rows)
    return torch.zeros_like(slot)


add_weight_gradient.register_fake(lambda slot, *_: torch.empty_like(slot))
