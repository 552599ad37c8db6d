"""The decoder's parts, written for one device. model/split.py spreads them over several."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.model import ModelConfig
from megatron_lite.model.attention import Dropout, causal_attention
from megatron_lite.model.cache import KeyValueCache
from megatron_lite.model.loss import ChunkedCrossEntropy
from megatron_lite.model.matmul import Linear, project
from megatron_lite.model.micro_batch import Documents
from megatron_lite.model.rope import Rotation, rotate


class Norm(nn.Module):
    def __init__(self, config: ModelConfig, size: int) -> None:
        super().__init__()
        self.is_rms = config.normalization == "rmsnorm"
        self.epsilon = config.layernorm_epsilon
        self.weight = nn.Parameter(torch.empty(size))
        self.bias = nn.Parameter(torch.empty(size)) if config.norm_bias else None

    def forward(self, inputs: Tensor) -> Tensor:
        return self.normalize(inputs, self.weight, self.bias)

    def normalize(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.is_rms:
            return F.rms_norm(inputs, inputs.shape[-1:], weight, self.epsilon)
        return F.layer_norm(inputs, inputs.shape[-1:], weight, bias, self.epsilon)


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


def _tanh_gelu(inputs: Tensor) -> Tensor:
    """GPT-2's logits pass 300, where the fused kernel's rounding moves them by 1e-3. So fp32
    inference spells the formula out, as transformers does. Training would have to store each term.
    """
    if inputs.requires_grad or inputs.dtype != torch.float32:
        return F.gelu(inputs, approximate="tanh")
    inner = math.sqrt(2 / math.pi) * (inputs + 0.044715 * inputs.pow(3))
    return 0.5 * inputs * (1 + inner.tanh())


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.ffn_size
        self.gelu = _tanh_gelu if config.openai_gelu else F.gelu
        self.gate = Linear(width, inner, config.mlp_bias) if config.swiglu else None
        self.up = Linear(width, inner, config.mlp_bias)
        self.down = Linear(inner, width, config.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.gelu(self.up(hidden)))
        return self.down(F.silu(self.gate(hidden)) * self.up(hidden))


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.attention_norm = Norm(config, config.hidden_size)
        self.attention = Attention(config, config.window_of(index))
        self.mlp_norm = Norm(config, config.hidden_size)
        self.mlp = FeedForward(config)
        self.dropout = nn.Dropout(config.hidden_dropout)

    def forward(
        self,
        hidden: Tensor,  # [batch, seq, width]
        rotation: Rotation | None,
        documents: Documents | None = None,
        cache: KeyValueCache | None = None,
        seed: Tensor | None = None,  # of attention's dropout, where that is on
    ) -> Tensor:
        attended = self.attention(self.attention_norm(hidden), rotation, documents, cache, seed)
        hidden = hidden + self.dropout(attended)
        return hidden + self.dropout(self.mlp(self.mlp_norm(hidden)))


class Table(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class Embedding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.words = Table(config.vocab_size, config.hidden_size)
        self.positions = None
        if not config.use_rotary_position_embeddings:
            self.positions = Table(config.max_position_embeddings or 0, config.hidden_size)
        self.dropout = nn.Dropout(config.hidden_dropout)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        hidden = self.words(tokens)
        if self.positions is not None:
            hidden = hidden + self.positions(positions)
        return self.dropout(hidden)


class Output(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.vocab_size, config.hidden_size))
        self.cross_entropy = ChunkedCrossEntropy(config.vocab_size)

    def forward(
        self, hidden: Tensor, labels: Tensor, draws: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self.cross_entropy(hidden, self.weight, labels, draws)


class Head(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = Norm(config, config.hidden_size)
        self.output = Output(config)

    def logits(self, hidden: Tensor) -> Tensor:
        return project(self.norm(hidden), self.output.weight).float()
