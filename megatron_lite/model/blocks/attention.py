"""Self-attention, with grouped-query attention (GQA), RoPE and a sliding window."""

import math

from torch import Tensor

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.norm import Norm
from megatron_lite.model.kernels.attention import Dropout, causal_attention
from megatron_lite.model.kernels.linear import Linear
from megatron_lite.model.kernels.rope import Rotation, rotate
from megatron_lite.model.kv_cache import KeyValueCache
from megatron_lite.model.micro_batch import Documents
from megatron_lite.parallel.split import SplitModule


class SoftmaxAttention(SplitModule):
    """What follows the projections, here and in latent attention."""

    def __init__(self, config: ModelConfig, window: int | None) -> None:
        super().__init__()
        self.window, self.cap = window, config.attn_logit_softcapping
        self.dropout, self.scale = config.attention_dropout, config.attention_scale
        self.interleaved = config.rotary_interleaved

    def attend(
        self,
        query: Tensor,  # [batch, seq, heads, head_size], like the next two and the result
        key: Tensor,
        value: Tensor,
        documents: Documents | None,
        cache: KeyValueCache | None,
        seed: Tensor | None,
    ) -> Tensor:
        factor = self.scale * query.shape[-1] ** 0.5  # The kernels divide by this root.
        if not math.isclose(factor, 1):
            query = query * factor
        if cache is not None:
            return cache.attend(self, query, key, value, self.window, self.cap)
        dropout = None if seed is None else Dropout(self.dropout, seed, self.split.seed_offset)
        return causal_attention(query, key, value, documents, self.window, dropout, self.cap)


class Attention(SoftmaxAttention):
    def __init__(self, config: ModelConfig, window: int | None) -> None:
        super().__init__(config, window)
        self.head_size, self.clip = config.head_size, config.clip_qkv
        width = config.hidden_size
        queries = config.num_attention_heads * config.head_size
        keys = config.kv_heads * config.head_size
        gate = {"gate": queries} if config.attention_output_gate else {}
        projections = {"query": queries, "key": keys, "value": keys, **gate}
        self.qkv = Linear(width, projections, config.qkv_bias)
        self.output = Linear(queries, width, config.attention_output_bias)
        self.query_norm = self.key_norm = None
        self.norms_span_heads = config.qk_layernorm_all_heads
        if config.qk_layernorm or self.norms_span_heads:
            self.query_norm = Norm(config, queries if self.norms_span_heads else self.head_size)
            self.key_norm = Norm(config, keys if self.norms_span_heads else self.head_size)

    def forward(
        self,
        hidden: Tensor,
        rotation: Rotation | None,
        documents: Documents | None,
        cache: KeyValueCache | None,
        seed: Tensor | None,
    ) -> Tensor:
        query, key, value, *gate = self.qkv.each(hidden)
        query, key, value = self.split.scatter_together(
            self._heads(query, self.query_norm), self._heads(key, self.key_norm), self._heads(value)
        )
        if rotation is not None:
            query = rotate(query, rotation, self.interleaved)
            key = rotate(key, rotation, self.interleaved)
            value = value.contiguous()  # A view would keep the unturned queries and keys in memory.
        attended = self.attend(query, key, value, documents, cache, seed)
        attended = self.split.gather_heads(attended).flatten(2)
        return self.output(attended * gate[0].sigmoid() if gate else attended)

    def _heads(self, projected: Tensor, norm: Norm | None = None) -> Tensor:
        """[batch, seq, heads * head_size] -> [batch, seq, heads, head_size]."""
        if norm is not None and self.norms_span_heads:
            projected = norm(projected)
        heads = projected.unflatten(-1, (-1, self.head_size))
        if norm is not None and not self.norms_span_heads:
            heads = norm(heads)
        return heads if self.clip is None else heads.clamp(-self.clip, self.clip)
