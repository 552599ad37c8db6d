"""Multi-token prediction (MTP), as in DeepSeek-V3: each further layer predicts one token more."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.data.batch import IGNORED, Batch, Integers
from megatron_lite.model.blocks.layer import TransformerLayer
from megatron_lite.model.blocks.norm import Norm
from megatron_lite.model.kernels.linear import Linear
from megatron_lite.model.objective import LossTerm, counted_tokens


class MultiTokenLayer(TransformerLayer):
    """A layer of the last layer's kind, after a projection and before a norm of its own."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.num_layers - 1)
        width = config.hidden_size
        self.embedding_norm, self.hidden_norm = Norm(config, width), Norm(config, width)
        self.projection = Linear(2 * width, width, False)
        self.final_norm = Norm(config, width)

    def forward(  # type: ignore[override]
        self, joined: Tensor, *context: Any, **named: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`joined` [batch, seq, 2 x width]: the next tokens' embeddings, then the hidden states."""
        embedded, hidden = joined.chunk(2, dim=-1)
        joined = torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], dim=-1)
        hidden, sums = super().forward(self.projection(joined), *context, **named)
        return self.final_norm(hidden), sums


def shifted(batch: Batch, depth: int) -> Batch:
    """The batch as that depth sees it. What would come from another row or document is left out."""
    places = np.arange(batch.tokens.shape[1])
    is_inside = np.broadcast_to(places + depth < len(places), batch.tokens.shape)
    if batch.documents is not None:
        is_inside = is_inside & (np.roll(batch.documents, -depth, axis=1) == batch.documents)

    def ahead(values: Integers, filler: int) -> Integers:
        return np.where(is_inside, np.roll(values, -depth, axis=-1), filler)

    return replace(
        batch,
        tokens=ahead(batch.tokens, 0),
        labels=ahead(batch.labels, IGNORED),
        positions=ahead(places if batch.positions is None else batch.positions, 0),
    )


def multi_token_name(depth: int) -> str:
    return f"mtp_{depth}"


def multi_token_terms(config: ModelConfig) -> list[LossTerm]:
    depths = range(1, config.mtp_num_layers + 1)
    return [
        LossTerm(
            multi_token_name(depth),
            config.mtp_loss_scaling_factor / len(depths),
            functools.partial(_counted_at, depth),
        )
        for depth in depths
    ]


def _counted_at(depth: int, batch: Batch) -> int:
    return counted_tokens(shifted(batch, depth))
