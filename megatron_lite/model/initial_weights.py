"""Weights before training. Each depends on the seed and its own name, never on the layout."""

import torch
from torch import Tensor

from megatron_lite.model.spec import TensorSpec
from megatron_lite.runtime.seeds import derive_seed


def initial_weight(spec: TensorSpec, seed: int, name: str) -> Tensor:
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    return (
        torch.randn(spec.shape, generator=generator).mul_(spec.initial_std).add_(spec.initial_mean)
    )


def with_rows_for_new_tokens(table: Tensor, vocab_size: int) -> Tensor:
    """New rows start at the mean of the old, which leaves predictions nearly as they were."""
    if len(table) >= vocab_size:
        return table
    table = table.float()
    return torch.cat([table, table.mean(dim=0).expand(vocab_size - len(table), -1)])
