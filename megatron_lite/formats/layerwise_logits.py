"""A model's logits with only one layer in memory at a time."""

import torch
from torch import Tensor

from megatron_lite.formats.source import ModelSource
from megatron_lite.model.decoder import Decoder


@torch.no_grad()
def layerwise_logits(source: ModelSource, tokens: Tensor) -> Tensor:
    """[batch, seq, vocabulary], computed in fp32 on the CPU."""

    def part(layers: range, *, embedding: bool = False, head: bool = False) -> Decoder:
        model = Decoder(source.model_config, layers, with_embedding=embedding, with_head=head)
        return model.load(source.weight)

    hidden = part(range(0), embedding=True).transform(tokens)
    for index in range(source.model_config.num_layers):
        hidden = part(range(index, index + 1)).transform(hidden)
    return part(range(0), head=True).logits(hidden)
