"""Weights before training. Each depends on the seed and its own name, never on the layout."""

import math

import torch
from torch import Tensor

from megatron_lite.config.model import ModelConfig
from megatron_lite.model.tensors import WORD_EMBEDDING
from megatron_lite.runtime.seeds import derive_seed

_ADDED_TO_THE_RESIDUAL = ("attention.output.weight", "mlp.down.weight")


def initial_weight(config: ModelConfig, seed: int, name: str, shape: tuple[int, ...]) -> Tensor:
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith(".bias") else torch.ones(shape)
    deviation = config.init_method_std
    if name.endswith(_ADDED_TO_THE_RESIDUAL):
        deviation /= math.sqrt(2 * config.num_layers)
    elif name == WORD_EMBEDDING and config.adjust_word_embedding_init:
        deviation = config.word_embedding_init_std
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    return torch.randn(shape, generator=generator).mul_(deviation)


def with_rows_for_new_tokens(table: Tensor, vocab_size: int) -> Tensor:
    """New rows start at the mean of the old, which leaves predictions nearly as they were."""
    if len(table) >= vocab_size:
        return table
    table = table.float()
    return torch.cat([table, table.mean(dim=0).expand(vocab_size - len(table), -1)])
