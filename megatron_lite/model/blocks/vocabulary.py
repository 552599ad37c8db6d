"""The two ends of the decoder: the embeddings, and the output layer with its loss."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.norm import Norm
from megatron_lite.model.blocks.own import own_block
from megatron_lite.model.kernels.cross_entropy import ChunkedCrossEntropy, Losses
from megatron_lite.model.kernels.embedding import look_up
from megatron_lite.model.kernels.linear import project
from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.parallel.split import SplitModule


def _times(hidden: Tensor, multiplier: float) -> Tensor:
    return hidden if multiplier == 1 else hidden * multiplier


class Embedding(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))

    def forward(self, ids: Tensor) -> Tensor:
        return look_up(ids, self.weight)


class InputEmbedding(SplitModule):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.words = Embedding(config.vocab_size, config.hidden_size)
        self.scale = config.hidden_size**0.5 if config.scale_embeddings else None
        self.multiplier = config.embedding_multiplier
        self.positions = None
        if not config.use_rotary_position_embeddings:
            self.positions = Embedding(config.max_position_embeddings or 0, config.hidden_size)
        self.dropout = nn.Dropout(config.hidden_dropout)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """From whole rows to own tokens."""
        hidden = self.words(self.split.context_tokens(tokens))
        if self.scale is not None:  # Gemma was trained with the factor rounded to 16 bits too.
            hidden = hidden * hidden.new_full((), self.scale)
        if self.positions is not None:
            hidden = hidden + self.positions(self.split.own_tokens(positions))
        return self.dropout(_times(hidden, self.multiplier))


class OutputLayer(SplitModule):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.vocab_size, config.hidden_size))
        # It scales the logits, but is applied to the hidden states, which are far fewer.
        self.multiplier = config.output_multiplier
        self.cross_entropy = ChunkedCrossEntropy(
            config.vocab_size, cap=config.final_logit_softcapping
        )

    def forward(
        self,
        hidden: Tensor,
        batch: MicroBatch,
        z_weight: float = 0.0,
        factor: float | None = None,
        also: Callable[[Tensor, Tensor], None] | None = None,
    ) -> Losses:
        """Of the batch's labels, from own tokens [batch, own seq, width].

        `also` is given the counted rows and the weight, which may be read only within this call.
        """
        hidden = _times(hidden, self.multiplier)
        counted = batch.counted_rows(self.split.copy_to_tensor_parallel(hidden))
        if also is not None:
            also(counted, self.weight)
        return self.cross_entropy(counted, self.weight, batch.labels, batch.draws, z_weight, factor)


class Head(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        own = own_block(config, "norm_block", config.num_layers)
        self.norm = own or Norm(config, config.hidden_size)
        self.output = OutputLayer(config)

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = _times(self.norm(hidden), self.output.multiplier)
        logits, cap = project(hidden, self.output.weight), self.output.cross_entropy.cap
        return logits.float() if cap is None else cap * (logits.float() / cap).tanh()
