"""The decoder's architecture."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from megatron_lite.config.layer_pattern import layer_pattern
from megatron_lite.config.options import option

MAX_LAYERS, MAX_WIDTH, MAX_ROWS, MAX_POSITIONS = 10_000, 1_000_000, 100_000_000, 2**31 - 1
OTHER_ACTIVATIONS = ("swiglu", "geglu", "quick_geglu", "squared_relu")  # than plain GELU
# The options that only one kind of RoPE scaling reads.
OWN_ROPE_OPTIONS = {
    "llama3": ("rope_low_freq_factor", "rope_high_freq_factor"),
    "yarn": ("rope_beta_fast", "rope_beta_slow", "rope_attention_factor"),
}
Balancing = Literal[
    "aux_loss", "seq_aux_loss", "global_aux_loss", "none", "sinkhorn", "quantile_balancing"
]
# These shape training and decide no logit, so a run that continues a model may change them.
BALANCING_OPTIONS = (
    *("moe_router_load_balancing_type", "moe_aux_loss_coeff", "moe_z_loss_coeff"),
    "moe_router_bias_update_rate",
)
MUP_OPTIONS = (
    *("use_mup", "mup_base_hidden_size", "mup_embedding_mult", "mup_output_mult"),
    *("mup_base_head_dim", "mup_attn_scale_power"),
)


def _size(default: int, help: str) -> Any:
    return option(default, help, minimum=1, maximum=MAX_WIDTH)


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
        "Feed-forward width. Default: 4 x width, or about 8/3 x with --swiglu.",
        minimum=1,
        maximum=10 * MAX_WIDTH,
    )
    swiglu: bool = option(False, "Use a gated SiLU feed-forward in place of GELU.")
    geglu: bool = option(False, "Use a gated GELU feed-forward, as Gemma does.")
    quick_geglu: bool = option(False, "The same with x sigmoid(1.702 x) for GELU.")
    squared_relu: bool = option(False, "Use a squared ReLU in place of GELU.")
    openai_gelu: bool = option(False, "Use GPT-2's tanh approximation of GELU.")
    normalization: Literal["layernorm", "rmsnorm"] = option("layernorm", "Kind of norm.")
    layernorm_epsilon: float = option(
        1e-5, "Epsilon of either kind of norm.", aliases=("norm_epsilon",), minimum=0
    )
    norm_placement: Literal["before", "after", "both"] = option(
        "before", "Normalize a block's input, its output (OLMo 2), or both (Gemma)."
    )
    apply_layernorm_1p: bool = option(False, "Scale norms by 1 + weight, and start weights at 0.")
    qk_layernorm: bool = option(
        False, "Normalize each query and key head, as Qwen3 does; or latent attention's latents."
    )
    qk_layernorm_all_heads: bool = option(
        False, "Normalize queries and keys over all heads together, as OLMo 2 does."
    )
    clip_qkv: float | None = option(None, "Clamp queries, keys and values to plus or minus this.")
    softmax_scale: float | None = option(
        None, "Factor of attention's logits. Default: 1 / sqrt(head size)."
    )
    attn_logit_softcapping: float | None = option(
        None, "Soft cap c on attention's logits: c tanh(logit / c)."
    )
    final_logit_softcapping: float | None = option(None, "The same on the output logits.")
    attention_output_gate: bool = option(False, "Multiply attention's result by a sigmoid gate.")
    scale_embeddings: bool = option(False, "Multiply word embeddings by sqrt(width).")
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
    rotary_base_local: float | None = option(
        None, "RoPE's base in layers with a sliding window, which are then not scaled.", minimum=1
    )
    rotary_interleaved: bool = option(False, "RoPE pairs neighbouring channels, as in GPT-J.")
    no_rope_freq: str | None = option(
        None, "N: every Nth layer has no RoPE (NoPE). Or a list, with 1 for such a layer."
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

    multi_latent_attention: bool = option(False, "Use DeepSeek's multi-latent attention (MLA).")
    q_lora_rank: int | None = option(
        None, "MLA: width of the queries' latent. Default: none.", minimum=1, maximum=MAX_WIDTH
    )
    kv_lora_rank: int = _size(32, "MLA: width of the keys' and values' latent.")
    qk_head_dim: int = _size(128, "MLA: channels of a query or key head without RoPE.")
    qk_pos_emb_head_dim: int = _size(64, "MLA: its further channels with RoPE.")
    v_head_dim: int = _size(128, "MLA: size of a value head.")
    latent_norm_epsilon: float | None = option(
        None, "MLA: epsilon of the latents' norms. Default: --layernorm-epsilon.", minimum=0
    )
    mscale: float = option(1.0, "MLA with yarn: weight of ln(factor) in RoPE's scale.", minimum=0)
    mscale_all_dim: float = option(0.0, "The same in the scale of all channels.", minimum=0)

    experimental_attention_variant: Literal["gated_delta_net", "gdn"] | None = option(
        None, "Use Gated DeltaNet (either name) in the layers of --linear-attention-freq."
    )
    linear_attention_freq: str | None = option(
        None, 'N: every Nth layer keeps attention. Or a list, 1 for DeltaNet: "([1]*3+[0])*6".'
    )
    linear_num_key_heads: int = _size(16, "DeltaNet: query and key heads.")
    linear_num_value_heads: int = _size(32, "DeltaNet: value heads, a multiple of those.")
    linear_key_head_dim: int = _size(128, "DeltaNet: size of a query or key head.")
    linear_value_head_dim: int = _size(128, "DeltaNet: size of a value head.")
    linear_conv_kernel_dim: int = _size(4, "DeltaNet: tokens that its convolution sees.")

    attention_block: str | None = option(None, "Your own attention: its name in BLOCKS.")
    mlp_block: str | None = option(None, "Your own feed-forward block, for layers without experts.")
    norm_block: str | None = option(None, "Your own norm, for the layers and before the output.")

    num_experts: int = _size(1, "Routed experts in a mixture-of-experts layer; 1 is a dense model.")
    moe_layer_freq: str = option("1", 'Layers with experts: every Nth, or as "([0]*3+[1]*58)".')
    moe_ffn_hidden_size: int | None = option(
        None, "An expert's width. Default: --ffn-hidden-size.", minimum=1, maximum=10 * MAX_WIDTH
    )
    moe_shared_expert_intermediate_size: int | None = option(
        None, "Total width of the experts that every token takes.", minimum=1, maximum=MAX_WIDTH
    )
    moe_shared_expert_gate: bool = option(False, "Multiply their result by a sigmoid gate.")
    moe_router_topk: int = _size(2, "Routed experts that a token takes.")
    moe_router_score_function: Literal["softmax", "sigmoid", "sqrtsoftplus"] = option(
        "softmax", "How the router's logits become scores."
    )
    moe_router_pre_softmax: bool = option(False, "Do not renormalize the chosen softmax scores.")
    moe_router_topk_scaling_factor: float = option(1.0, "Factor of the chosen experts' weights.")
    moe_router_num_groups: int | None = option(None, "Groups of experts.", minimum=1)
    moe_router_group_topk: int | None = option(None, "Groups that a token may use.", minimum=1)
    moe_router_enable_expert_bias: bool = option(False, "Balance by a bias on the router's choice.")
    moe_router_bias_update_rate: float = option(1e-3, "How far a step moves that bias.", minimum=0)
    moe_router_load_balancing_type: tuple[Balancing, ...] = option(
        ("aux_loss",), "Load-balancing losses. Only seq_aux_loss is the same under every layout."
    )
    moe_aux_loss_coeff: tuple[float, ...] = option((0.0,), "Their weights, per layer.", minimum=0)
    moe_z_loss_coeff: float = option(0.0, "Weight of the router's z-loss, per layer.", minimum=0)

    mtp_num_layers: int = option(
        0, "Multi-token prediction: further tokens to predict.", minimum=0, maximum=100
    )
    mtp_loss_scaling_factor: float = option(0.1, "Weight of their mean loss.", minimum=0)
    z_loss: float = option(0.0, "Weight of the output logits' squared log-sum-exp.", minimum=0)

    use_mup: bool = option(False, "Use muP, so that a narrow model's best --lr suits a wide one.")
    mup_base_hidden_size: int | None = option(
        None, "muP: the narrow model's width. Default: --hidden-size.", minimum=1, maximum=MAX_WIDTH
    )
    mup_embedding_mult: float = option(1.0, "muP: factor of the embeddings.")
    mup_output_mult: float = option(1.0, "muP: factor of the logits; 1 means base width / width.")
    mup_base_head_dim: float | None = option(
        None, "muP: multiply attention's logits by the square root of this head size."
    )
    mup_attn_scale_power: float = option(
        1.0, "muP: divide them by the head size to this power.", minimum=0, maximum=2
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
    def own_blocks(self) -> dict[str, str]:
        """By option, the names of the user's blocks."""
        options = ("attention_block", "mlp_block", "norm_block")
        return {name: getattr(self, name) for name in options if getattr(self, name) is not None}

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """Of a query or a key."""
        if self.multi_latent_attention:
            return self.qk_head_dim + self.qk_pos_emb_head_dim
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def attention_scale(self) -> float:
        standard = self._yarn_scale(self.mscale_all_dim) ** 2 / self.head_size**0.5
        return self.softmax_scale or self.mup_attention_scale or standard

    @property
    def mup_attention_scale(self) -> float | None:
        if not self.use_mup or self.multi_latent_attention:  # Megatron's MLA keeps its own scale.
            return None
        return (self.mup_base_head_dim or 1) ** 0.5 / self.head_size**self.mup_attn_scale_power

    @property
    def width_multiplier(self) -> float:
        """How many times wider the model is than muP's base model."""
        base = self.mup_base_hidden_size if self.use_mup else None
        return self.hidden_size / base if base else 1.0

    @property
    def embedding_multiplier(self) -> float:
        return self.mup_embedding_mult if self.use_mup else 1.0

    @property
    def output_multiplier(self) -> float:
        is_stated = self.use_mup and self.mup_output_mult != 1
        return self.mup_output_mult if is_stated else 1 / self.width_multiplier

    @property
    def rotary_scale(self) -> float:
        """Of the channels that RoPE turns."""
        ratio = self._yarn_scale(self.mscale) / self._yarn_scale(self.mscale_all_dim)
        return (self.rope_attention_factor or ratio) if self.rope_scaling_type == "yarn" else 1.0

    def _yarn_scale(self, weight: float) -> float:
        is_yarn = self.rope_scaling_type == "yarn"
        return 0.1 * weight * math.log(self.rope_scaling_factor) + 1 if is_yarn else 1.0

    @property
    def gated_mlp(self) -> bool:
        return self.swiglu or self.geglu or self.quick_geglu

    @property
    def ffn_size(self) -> int:
        default = 64 * (8 * self.hidden_size // 192) if self.swiglu else 4 * self.hidden_size
        return self.ffn_hidden_size or default

    @property
    def rotary_size(self) -> int:
        if self.multi_latent_attention:
            return self.qk_pos_emb_head_dim
        return int(self.head_size * self.rotary_percent)

    @property
    def tied(self) -> bool:
        return not self.untie_embeddings_and_output_weights

    @property
    def qkv_bias(self) -> bool:
        return self.add_qkv_bias or not (self.disable_bias_linear or self.multi_latent_attention)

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
    def matrix_init_std(self) -> float:
        """Of the layers' matrices, which under muP start smaller in a wider model."""
        return self.init_method_std / math.sqrt(self.width_multiplier)

    @property
    def residual_init_std(self) -> float:
        """Of the matrices whose results are added to the residual stream."""
        return self.matrix_init_std / math.sqrt(2 * self.num_layers)

    def has_rope(self, layer: int) -> bool:
        if not (self.use_rotary_position_embeddings and self.no_rope_freq):
            return self.use_rotary_position_embeddings
        if pattern := layer_pattern(self.no_rope_freq):
            return not pattern[layer]
        return (layer + 1) % int(self.no_rope_freq) > 0

    def has_linear_attention(self, layer: int) -> bool:
        if not (self.experimental_attention_variant and self.linear_attention_freq):
            return False
        if pattern := layer_pattern(self.linear_attention_freq):
            return bool(pattern[layer])
        return (layer + 1) % int(self.linear_attention_freq) > 0

    @property
    def expert_ffn_size(self) -> int:
        return self.moe_ffn_hidden_size or self.ffn_size

    @property
    def expert_layers(self) -> list[int]:
        return list(filter(self.has_experts, range(self.num_layers + self.mtp_num_layers)))

    @property
    def router_losses(self) -> dict[str, float]:
        """The coefficient of each that is on: the load-balancing types, and `z_loss`."""
        given = zip(self.moe_router_load_balancing_type, self.moe_aux_loss_coeff, strict=False)
        losses = dict(given, z_loss=self.moe_z_loss_coeff, none=0.0)
        return {kind: weight for kind, weight in losses.items() if weight and self.num_experts > 1}

    def has_experts(self, layer: int) -> bool:
        """Layers past the last, which predict further tokens, are of the last one's kind."""
        if self.num_experts == 1:
            return False
        layer = min(layer, self.num_layers - 1)
        if pattern := layer_pattern(self.moe_layer_freq):
            return bool(pattern[layer])
        return layer % int(self.moe_layer_freq) == 0

    def window_of(self, layer: int) -> int | None:
        return None if layer in self.full_attention_layers else self.sliding_window

    def padded_vocab_size(self, tensor_parallel_size: int) -> int:
        multiple = self.make_vocab_size_divisible_by * tensor_parallel_size
        return -(-self.vocab_size // multiple) * multiple
