"""A transformer layer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.attention import Attention
from megatron_lite.model.blocks.delta_net import GatedDeltaNet
from megatron_lite.model.blocks.experts import MixtureOfExperts
from megatron_lite.model.blocks.feed_forward import FeedForward
from megatron_lite.model.blocks.latent_attention import LatentAttention
from megatron_lite.model.blocks.norm import Norm
from megatron_lite.model.blocks.own import own_block
from megatron_lite.model.kernels.rope import Rotation
from megatron_lite.model.kv_cache import KeyValueCache
from megatron_lite.model.micro_batch import Documents

ROUTING = "routing"


class TransformerLayer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.attention_norm = _norm(config, index, "before")
        self.attention = _attention(config, index)
        self.attention_output_norm = _norm(config, index, "after")
        self.mlp_norm = _norm(config, index, "before")
        self.mlp = _mlp(config, index)
        self.mlp_output_norm = _norm(config, index, "after")
        self.dropout = nn.Dropout(config.hidden_dropout)

    def forward(
        self,
        hidden: Tensor,  # [batch, seq, width]
        rotation: Rotation | None,
        documents: Documents | None = None,
        cache: KeyValueCache | None = None,
        seed: Tensor | None = None,  # of attention's dropout, where that is on
    ) -> tuple[Tensor, dict[str, Any]]:
        """The new hidden states, and what the layer adds to the sums of loss terms.

        A layer with experts also gives its `Routing` there, under the key ROUTING.
        """
        attended = self.attention(self.attention_norm(hidden), rotation, documents, cache, seed)
        hidden = hidden + self.dropout(self.attention_output_norm(attended))
        output, added = self.mlp(self.mlp_norm(hidden)), {}
        if isinstance(self.mlp, MixtureOfExperts):
            output, added[ROUTING] = output
        return hidden + self.dropout(self.mlp_output_norm(output)), added


def _attention(config: ModelConfig, index: int) -> nn.Module:
    if config.has_linear_attention(index):
        return GatedDeltaNet(config)
    kind = LatentAttention if config.multi_latent_attention else Attention
    return own_block(config, "attention_block", index) or kind(config, config.window_of(index))


def _mlp(config: ModelConfig, index: int) -> nn.Module:
    if config.has_experts(index):
        return MixtureOfExperts(config)
    return own_block(config, "mlp_block", index) or FeedForward(config)


def _norm(config: ModelConfig, index: int, place: str) -> Callable[[Tensor], Tensor]:
    if config.norm_placement not in (place, "both"):
        return _unchanged
    return own_block(config, "norm_block", index) or Norm(config, config.hidden_size)


def _unchanged(hidden: Tensor) -> Tensor:
    return hidden
