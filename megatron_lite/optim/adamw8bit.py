"""AdamW with both moments in 8 bits (Dettmers et al., 2022), from bitsandbytes."""

from typing import Any

import torch
from bitsandbytes import functional
from bitsandbytes.optim import AdamW8bit
from torch import Tensor

from megatron_lite.config.optimizer import OptimizerConfig

BLOCK = 256  # values that share a scale in bitsandbytes' optimizers
_MOMENTS = {"exp_avg": 1, "exp_avg_sq": 2}  # PyTorch's names, and bitsandbytes' numbers


class PortableAdamW8bit(AdamW8bit):
    """Offers its state as AdamW's, so that checkpoints show neither the packing nor the layout."""

    def unpacked_state(self, partition: Tensor) -> dict[str, Any]:
        state = self.state.get(partition)
        if not state:
            return {}
        unpacked = {"step": state["step"]}
        for name, number in _MOMENTS.items():
            values = state[f"state{number}"]
            if values.dtype == torch.uint8:  # Very small tensors stay in fp32.
                scales, code = state[f"absmax{number}"], state[f"qmap{number}"]
                values = functional.dequantize_blockwise(
                    values.to(partition.device), absmax=scales, code=code, blocksize=BLOCK
                )
            unpacked[name] = values.to(partition.device)
        return unpacked

    def load_unpacked_state(self, partition: Tensor, unpacked: dict[str, Any]) -> None:
        state = self.state[partition]
        state["step"] = int(unpacked["step"])
        for name, number in _MOMENTS.items():
            values, target = unpacked[name], state[f"state{number}"]
            if target.dtype == torch.uint8:
                values, scales = _pack(values, state[f"qmap{number}"])
                state[f"absmax{number}"].copy_(scales)
            target.copy_(values)


def _pack(values: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
    """Each value's nearest code, and each block's scale. It undoes unpacking without loss."""
    blocks = torch.nn.functional.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
    # The code reaches +1 but not quite -1, so a block's extreme may lie inside its scale.
    scales = torch.maximum(blocks.amax(dim=1), blocks.amin(dim=1) / min(float(code[0]), -0.5))
    scaled = blocks / scales.clamp(min=torch.finfo(torch.float32).tiny)[:, None]
    nearest = torch.bucketize(scaled, (code[:-1] + code[1:]) / 2, out_int32=True)
    return nearest.view(-1)[: len(values)].to(torch.uint8), scales


def build_adamw8bit(groups: list[dict[str, Any]], config: OptimizerConfig) -> torch.optim.Optimizer:
    # Paged state moves to host memory when the card runs short, in place of failing.
    paged = groups[0]["params"][0].is_cuda
    betas = (config.adam_beta1, config.adam_beta2)
    return PortableAdamW8bit(groups, betas=betas, eps=config.adam_eps, is_paged=paged)
