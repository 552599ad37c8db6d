"""AdamW with both moments in 8 bits (Dettmers et al., 2022), from bitsandbytes."""

from typing import Any

import torch
from bitsandbytes import functional
from bitsandbytes.optim import AdamW8bit
from torch import Tensor

from megatron_lite.config.sections.optimizer import OptimizerConfig

BLOCK = 256  # values that share a scale in bitsandbytes' optimizers
PIECE_ELEMENTS = 2**30  # Its kernels count in int32, and a flat partition can pass 2^31.
_MOMENTS = {"exp_avg": 1, "exp_avg_sq": 2}  # PyTorch's names, and bitsandbytes' numbers


class PortableAdamW8bit(torch.optim.Optimizer):
    """Offers its state as AdamW's, so that checkpoints show neither the packing nor the layout."""

    def __init__(self, groups: list[dict[str, Any]], config: OptimizerConfig) -> None:
        # Paged state moves to host memory when the GPU runs short, in place of failing.
        paged = groups[0]["params"][0].is_cuda
        betas = (config.adam_beta1, config.adam_beta2)
        self._inner = AdamW8bit(groups, betas=betas, eps=config.adam_eps, is_paged=paged)
        super().__init__(self._inner.param_groups, {})
        self._pieces: dict[Tensor, tuple[Tensor, ...]] = {}  # what `_inner` steps

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weights in group["params"]:
                views = weights.detach().view(-1).split(PIECE_ELEMENTS)
                gradients = weights.grad.view(-1).split(PIECE_ELEMENTS)
                pieces = self._pieces.setdefault(weights, views)
                for piece, view, gradient in zip(pieces, views, gradients, strict=True):
                    piece.data, piece.grad = view, gradient
                    self._inner.param_groups = [group | {"params": [piece]}]
                    self._inner.step()
                    piece.grad = None

    def unpacked_state(self, partition: Tensor) -> dict[str, Any]:
        states = [self._inner.state[piece] for piece in self._pieces.get(partition, ())]
        if not states:
            return {}
        unpacked = {"step": states[0]["step"]}
        for name, number in _MOMENTS.items():
            unpacked[name] = torch.empty_like(partition)
            for state, into in zip(states, unpacked[name].split(PIECE_ELEMENTS), strict=True):
                values = state[f"state{number}"].to(partition.device)
                if values.dtype == torch.uint8:  # Very small tensors stay in fp32.
                    scales, code = state[f"absmax{number}"], state[f"qmap{number}"]
                    values = functional.dequantize_blockwise(
                        values, absmax=scales, code=code, blocksize=BLOCK
                    )
                into.copy_(values)
        return unpacked

    def load_unpacked_state(self, partition: Tensor, unpacked: dict[str, Any]) -> None:
        states = [self._inner.state[piece] for piece in self._pieces[partition]]
        for name, number in _MOMENTS.items():
            for state, values in zip(states, unpacked[name].split(PIECE_ELEMENTS), strict=True):
                state["step"], target = int(unpacked["step"]), state[f"state{number}"]
                if target.dtype == torch.uint8:
                    values, scales = _pack(values, state[f"qmap{number}"])
                    state[f"absmax{number}"].copy_(scales)
                target.copy_(values)


def _pack(values: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
    """Each value's nearest code, and each block's scale. It undoes unpacking without loss."""
    blocks = torch.nn.functional.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
    # The code reaches +1 but not quite -1, so a block's extreme may lie inside its scale.
    scales = torch.maximum(blocks.amax(dim=1), blocks.amin(dim=1) / min(float(code[0]), -0.5))
    divisors = scales.clamp(min=torch.finfo(torch.float32).tiny)[:, None]
    nearest = torch.bucketize(blocks / divisors, (code[:-1] + code[1:]) / 2, out_int32=True)
    # A scale from `amin` may be off by one rounding. The right one gives back the whole block.
    levels = code.index_select(0, nearest.view(-1)).view_as(blocks)
    for other in [scales.nextafter(scales * side) for side in (0, 2)]:
        scales = other.where((levels * other[:, None] == blocks).all(dim=1), scales)
    return nearest.view(-1)[: len(values)].to(torch.uint8), scales
