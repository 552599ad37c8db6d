"""The decoder's tensors: names, whole shapes and tensor-parallel axes. Needs no torch."""

import math
from dataclasses import dataclass

from megatron_lite.config.model import ModelConfig

WORD_EMBEDDING = "embedding.words.weight"
POSITION_EMBEDDING = "embedding.positions.weight"
OUTPUT_MATRIX = "head.output.weight"
VOCABULARY_TENSORS = (WORD_EMBEDDING, OUTPUT_MATRIX)


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]  # as saved: matrices are [out, in], the vocabulary is not padded
    split_axis: int | None = None  # None: every tensor rank has a copy


def tensor_specs(config: ModelConfig) -> dict[str, TensorSpec]:
    """Every tensor, in the order of the forward pass. A tied model has no output matrix."""
    width = config.hidden_size
    specs = {WORD_EMBEDDING: TensorSpec((config.vocab_size, width), 0)}
    if not config.use_rotary_position_embeddings:
        specs[POSITION_EMBEDDING] = TensorSpec((config.max_position_embeddings or 0, width))
    layer = _layer_specs(config)
    for index in range(config.num_layers):
        specs |= {f"layers.{index}.{name}": spec for name, spec in layer.items()}
    specs |= _norm(config, "head.norm", width)
    if not config.tied:
        specs[OUTPUT_MATRIX] = specs[WORD_EMBEDDING]
    return specs


def count_parameters(config: ModelConfig) -> int:
    return sum(math.prod(spec.shape) for spec in tensor_specs(config).values())


def _layer_specs(config: ModelConfig) -> dict[str, TensorSpec]:
    width, ffn = config.hidden_size, config.ffn_size
    queries = config.num_attention_heads * config.head_size
    keys = config.kv_heads * config.head_size
    specs = _norm(config, "attention_norm", width)
    for name, rows in (("query", queries), ("key", keys), ("value", keys)):
        specs |= _linear(f"attention.{name}", (rows, width), 0, config.qkv_bias)
    specs |= _linear("attention.output", (width, queries), 1, config.attention_output_bias)
    if config.qk_layernorm:
        specs |= _norm(config, "attention.query_norm", config.head_size)
        specs |= _norm(config, "attention.key_norm", config.head_size)
    specs |= _norm(config, "mlp_norm", width)
    if config.swiglu:
        specs |= _linear("mlp.gate", (ffn, width), 0, config.mlp_bias)
    specs |= _linear("mlp.up", (ffn, width), 0, config.mlp_bias)
    return specs | _linear("mlp.down", (width, ffn), 1, config.mlp_bias)


def _linear(name: str, shape: tuple[int, int], axis: int, bias: bool) -> dict[str, TensorSpec]:
    specs = {f"{name}.weight": TensorSpec(shape, axis)}
    if bias:
        specs[f"{name}.bias"] = TensorSpec(shape[:1], 0 if axis == 0 else None)
    return specs


def _norm(config: ModelConfig, name: str, size: int) -> dict[str, TensorSpec]:
    parts = ("weight", "bias") if config.norm_bias else ("weight",)
    return {f"{name}.{part}": TensorSpec((size,)) for part in parts}
