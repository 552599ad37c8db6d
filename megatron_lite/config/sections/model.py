"""The decoder's architecture."""

import math
from dataclasses import dataclass
from typing import Literal

from megatron_lite.config.options import option

MAX_LAYERS, MAX_WIDTH, MAX_ROWS, MAX_POSITIONS = 10_000, 1_000_000, 100_000_000, 2**31 - 1
# The options that only one kind of RoPE scaling reads.
OWN_ROPE_OPTIONS = {
    "llama3": ("rope_low_freq_factor", "rope_high_freq_factor"),
    "yarn": ("rope_beta_fast", "rope_beta_slow", "rope_attention_factor"),
}


@dataclass(frozen=True)
class ModelConfig:
    """Model.

    The four sizes that default to 0 are required, or filled in from the tokenizer or a model.
    Read derived sizes from the properties: the fields hold only what was given.
    """

    num_layers: int = option(0, "Transformer layers.", minimum=0, maximum=MAX_LAYERS)
    hidden_size: int = option(0, "Width of the residual stream.", minimum=0, maximum=MAX_WIDTH)
    num_attention_heads: int = option(0, "Query heads.", minimum=0, maximum=MAX_WIDTH)
    vocab_size: int = option(
        0, "Embedding rows; 0 takes the tokenizer's size.", minimum=0, maximum=MAX_ROWS
    )
    max_position_embeddings: int | None = option(
        None,
        "Longest sequence that the model takes. Default: --seq-length.",
        minimum=1,
        maximum=MAX_POSITIONS,
    )
    num_key_value_heads: int | None = option(
        None,
        "Key/value heads, for grouped-query attention. Default: all heads.",
        minimum=1,
        maximum=MAX_WIDTH,
    )
    kv_channels: int | None = option(
        None, "Head size. Default: width / heads.", minimum=1, maximum=MAX_WIDTH
    )
    ffn_hidden_size: int | None = option(
        None,
        "Feed-forward width. Default: 4 x width, or about 8/3 x with SwiGLU.",
        minimum=1,
        maximum=10 * MAX_WIDTH,
    )
    swiglu: bool = option(False, "Use a gated SiLU feed-forward in place of GELU.")
    openai_gelu: bool = option(False, "Use GPT-2's tanh approximation of GELU.")
    normalization: Literal["layernorm", "rmsnorm"] = option("layernorm", "Kind of norm.")
    layernorm_epsilon: float = option(
        1e-5, "Epsilon of either kind of norm.", aliases=("norm_epsilon",), minimum=0
    )
    qk_layernorm: bool = option(False, "Normalize each query and key head, as Qwen3 does.")
    disable_bias_linear: bool = option(False, "Give linear layers no biases.")
    add_qkv_bias: bool = option(False, "Keep query, key and value biases all the same.")
    add_attention_output_bias: bool = option(False, "Keep the attention output bias all the same.")
    add_mlp_bias: bool = option(False, "Keep the feed-forward biases all the same.")
    disable_bias_norm: bool = option(False, "Give LayerNorm no bias.")
    untie_embeddings_and_output_weights: bool = option(
        False, "Give the output layer a matrix of its own."
    )
    sliding_window: int | None = option(
        None, "A token attends to this many tokens, itself included.", minimum=1
    )
    full_attention_layers: tuple[int, ...] = option(
        (), "Layers, from 0, that --sliding-window leaves alone.", minimum=0
    )

    use_rotary_position_embeddings: bool = option(False, "Use RoPE in place of learned positions.")
    rotary_position_embeddings_theta: float = option(
        10000.0, "RoPE's base.", aliases=("rotary_base",), minimum=1
    )
    rotary_percent: float = option(1.0, "Share of a head that RoPE turns.", minimum=0, maximum=1)
    rope_scaling_type: Literal["none", "linear", "llama3", "yarn"] = option(
        "none", "How to stretch RoPE to a longer context."
    )
    rope_scaling_factor: float = option(1.0, "How far to stretch it.", minimum=1)
    rope_original_max_position_embeddings: int | None = option(
        None, "llama3 and yarn: the context that the model was first trained at.", minimum=1
    )
    rope_low_freq_factor: float = option(1.0, "llama3: bound of the stretched frequencies.")
    rope_high_freq_factor: float = option(4.0, "llama3: bound of the untouched frequencies.")
    rope_beta_fast: float = option(32.0, "yarn: turns above which a frequency is untouched.")
    rope_beta_slow: float = option(1.0, "yarn: turns below which it is fully stretched.")
    rope_attention_factor: float | None = option(
        None, "yarn: scale of queries and keys. Default: 0.1 ln(factor) + 1."
    )

    hidden_dropout: float = option(0.1, "Dropout on the residual stream.", minimum=0, maximum=1)
    attention_dropout: float = option(0.1, "Dropout on attention weights.", minimum=0, maximum=1)
    init_method_std: float = option(0.02, "Standard deviation of initial weights.", minimum=0)
    adjust_word_embedding_init: bool = option(
        False, "Draw word embeddings with --word-embedding-init-std."
    )
    word_embedding_init_std: float = option(0.02, "See --adjust-word-embedding-init.", minimum=0)
    make_vocab_size_divisible_by: int = option(
        128,
        "Pad the embedding for speed. Changes no result; padding is not saved.",
        minimum=1,
        maximum=MAX_WIDTH,
    )

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def ffn_size(self) -> int:
        default = 64 * (8 * self.hidden_size // 192) if self.swiglu else 4 * self.hidden_size
        return self.ffn_hidden_size or default

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rotary_percent)

    @property
    def tied(self) -> bool:
        return not self.untie_embeddings_and_output_weights

    @property
    def qkv_bias(self) -> bool:
        return self.add_qkv_bias or not self.disable_bias_linear

    @property
    def attention_output_bias(self) -> bool:
        return self.add_attention_output_bias or not self.disable_bias_linear

    @property
    def mlp_bias(self) -> bool:
        return self.add_mlp_bias or not self.disable_bias_linear

    @property
    def norm_bias(self) -> bool:
        return self.normalization == "layernorm" and not self.disable_bias_norm

    @property
    def residual_init_std(self) -> float:
        """Of the matrices whose results are added to the residual stream."""
        return self.init_method_std / math.sqrt(2 * self.num_layers)

    def window_of(self, layer: int) -> int | None:
        return None if layer in self.full_attention_layers else self.sliding_window

    def padded_vocab_size(self, tensor_parallel_size: int) -> int:
        multiple = self.make_vocab_size_divisible_by * tensor_parallel_size
        return -(-self.vocab_size // multiple) * multiple
