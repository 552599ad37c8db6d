"""Self-attention, with grouped-query attention (GQA), RoPE and a sliding window."""

from torch import Tensor, nn

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.norm import Norm
from megatron_lite.model.kernels.attention import Dropout, causal_attention
from megatron_lite.model.kernels.linear import Linear
from megatron_lite.model.kernels.rope import Rotation, rotate
from megatron_lite.model.kv_cache import KeyValueCache
from megatron_lite.model.micro_batch import Documents


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, window: int | None) -> None:
        super().__init__()
        self.head_size, self.window = config.head_size, window
        self.dropout = config.attention_dropout
        self.tensor_rank: int | None = None
        width = config.hidden_size
        queries = config.num_attention_heads * config.head_size
        keys = config.kv_heads * config.head_size
        self.query = Linear(width, queries, config.qkv_bias)
        self.key = Linear(width, keys, config.qkv_bias)
        self.value = Linear(width, keys, config.qkv_bias)
        self.output = Linear(queries, width, config.attention_output_bias)
        self.query_norm = Norm(config, config.head_size) if config.qk_layernorm else None
        self.key_norm = Norm(config, config.head_size) if config.qk_layernorm else None

    def forward(
        self,
        hidden: Tensor,
        rotation: Rotation | None,
        documents: Documents | None,
        cache: KeyValueCache | None,
        seed: Tensor | None,
    ) -> Tensor:
        heads = (-1, self.head_size)  # [batch, seq, heads, head_size]
        query = self.query(hidden).unflatten(-1, heads)
        key = self.key(hidden).unflatten(-1, heads)
        value = self.value(hidden).unflatten(-1, heads)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if rotation is not None:
            query, key = rotate(query, rotation), rotate(key, rotation)
        if cache is None:
            dropout = None if seed is None else Dropout(self.dropout, seed, self.tensor_rank)
            attended = causal_attention(query, key, value, documents, self.window, dropout)
        else:
            attended = cache.attend(self, query, key, value, self.window)
        return self.output(attended.flatten(2))
