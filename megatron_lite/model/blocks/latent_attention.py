"""Multi-latent attention (MLA): all heads' keys and values come from one narrow latent."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.attention import SoftmaxAttention
from megatron_lite.model.blocks.norm import Norm
from megatron_lite.model.kernels.linear import Linear
from megatron_lite.model.kernels.rope import Rotation, rotate
from megatron_lite.model.kv_cache import KeyValueCache
from megatron_lite.model.micro_batch import Documents


class LatentAttention(SoftmaxAttention):
    def __init__(self, config: ModelConfig, window: int | None) -> None:
        super().__init__(config, window)
        self.plain_size, self.rotary_size = config.qk_head_dim, config.qk_pos_emb_head_dim
        self.value_size, self.rank = config.v_head_dim, config.kv_lora_rank
        width, heads, query_rank = (
            config.hidden_size,
            config.num_attention_heads,
            config.q_lora_rank,
        )
        latents = {"query_down": query_rank} if query_rank else {}
        latents["key_value_down"] = self.rank + self.rotary_size
        self.down = Linear(width, latents, config.qkv_bias)
        if query_rank:
            self.query_norm = _latent_norm(config, query_rank)
            self.query_up = Linear(query_rank, heads * config.head_size, False)
        else:
            self.query = Linear(width, heads * config.head_size, False)
        self.key_value_norm = _latent_norm(config, self.rank)
        self.key_value_up = Linear(self.rank, heads * (self.plain_size + self.value_size), False)
        self.output = Linear(heads * self.value_size, width, config.attention_output_bias)

    def forward(
        self,
        hidden: Tensor,
        rotation: Rotation,
        documents: Documents | None,
        cache: KeyValueCache | None,
        seed: Tensor | None,
    ) -> Tensor:
        *query_latent, latent = self.down.each(hidden)
        if query_latent:
            query = self.query_up(_normalized(query_latent[0], self.query_norm))
        else:
            query = self.query(hidden)
        query, rotary_query = self._heads(query, self.plain_size, self.rotary_size)
        latent, rotary_key = latent.split([self.rank, self.rotary_size], dim=-1)
        latent = _normalized(latent, self.key_value_norm)
        # One rotary key serves all heads.
        rotary_key = self.split.copy_to_tensor_parallel(rotary_key)[:, :, None]
        rotary_key = rotate(self.split.scatter_heads(rotary_key), rotation, interleaved=True)
        rotary_query = rotate(rotary_query, rotation, interleaved=True)
        if cache is not None:
            attended = self._attend_to_latents(query, rotary_query, latent, rotary_key, cache)
            return self.output(attended.flatten(2))

        key, value = self._heads(self.key_value_up(latent), self.plain_size, self.value_size)
        query = torch.cat([query, rotary_query], dim=-1)
        key = torch.cat([key, rotary_key.expand_as(rotary_query)], dim=-1)
        size = max(query.shape[-1], self.value_size)  # The fused kernels take one head size.
        query, key, value = (_widened(part, size) for part in (query, key, value))
        attended = self.attend(query, key, value, documents, None, seed)[..., : self.value_size]
        return self.output(self.split.gather_heads(attended).flatten(2))

    def _heads(self, projected: Tensor, *sizes: int) -> tuple[Tensor, ...]:
        """The parts [batch, seq, heads, size] of which each head consists."""
        heads = self.split.scatter_heads(projected.unflatten(-1, (-1, sum(sizes))))
        return heads.split(sizes, dim=-1)

    def _attend_to_latents(
        self,
        query: Tensor,
        rotary_query: Tensor,
        latent: Tensor,
        rotary_key: Tensor,
        cache: KeyValueCache,
    ) -> Tensor:
        """With the up projection moved to the queries and the result, only latents are cached."""
        up = self.key_value_up.weight.unflatten(0, (query.shape[2], -1))  # [heads, size, rank]
        key_up, value_up = up.split([self.plain_size, self.value_size], dim=1)
        query = torch.cat([torch.einsum("bshk,hkr->bshr", query, key_up), rotary_query], dim=-1)
        key = torch.cat([latent[:, :, None], rotary_key], dim=-1)
        attended = self.attend(query, key, key, None, cache, None)[..., : self.rank]
        return torch.einsum("bshr,hvr->bshv", attended, value_up)


def _latent_norm(config: ModelConfig, size: int) -> Norm | None:
    if config.latent_norm_epsilon is not None:
        config = replace(config, layernorm_epsilon=config.latent_norm_epsilon)
    return Norm(config, size) if config.qk_layernorm else None


def _normalized(latent: Tensor, norm: Norm | None) -> Tensor:
    return latent if norm is None else norm(latent)


def _widened(heads: Tensor, size: int) -> Tensor:
    return (
        heads.contiguous() if heads.shape[-1] == size else F.pad(heads, (0, size - heads.shape[-1]))
    )
