"""The decoder's tensors and FLOPs, from the specs of its blocks. Needs no torch."""

import functools
import math
from dataclasses import replace

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.layer_spec import layer_spec
from megatron_lite.model.blocks.vocabulary_spec import embedding_spec, head_spec
from megatron_lite.model.spec import Cost, Setting, TensorSpec

WORD_EMBEDDING = "embedding.words.weight"
OUTPUT_MATRIX = "head.output.weight"
VOCABULARY_TENSORS = (WORD_EMBEDDING, OUTPUT_MATRIX)


def tensor_specs(config: ModelConfig) -> dict[str, TensorSpec]:
    """Every tensor, in the order of the forward pass. A tied model has no output matrix."""
    setting = Setting()
    specs = dict(embedding_spec(config, setting).named("embedding").tensors)
    for index in range(config.num_layers):
        specs |= layer_spec(config, setting, index).named(f"layers.{index}").tensors
    specs |= head_spec(config, setting).named("head").tensors
    if config.tied:
        del specs[OUTPUT_MATRIX]
    return specs


def count_parameters(config: ModelConfig) -> int:
    return sum(math.prod(spec.shape) for spec in tensor_specs(config).values())


@functools.lru_cache(maxsize=64)
def layer_costs(config: ModelConfig, setting: Setting) -> tuple[Cost, ...]:
    setting = replace(setting, costs_only=True)
    return tuple(layer_spec(config, setting, index).cost for index in range(config.num_layers))


def training_flops(config: ModelConfig, setting: Setting, scored_share: float = 1.0) -> float:
    """Of both passes of one token, on all ranks and without recomputation, as NVIDIA's Megatron-LM
    counts them. In fine-tuning, only a share of the tokens reaches the output layer.
    """
    layers = sum(cost.linear_flops + cost.attention_flops for cost in layer_costs(config, setting))
    output = scored_share * head_spec(config, setting).cost.linear_flops
    return 3 * setting.tensor_size * (layers + output)
