"""The decoder's tensors and FLOPs, from the specs of its blocks. Needs no torch."""

import functools
import math
from dataclasses import replace

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.layer_spec import layer_spec
from megatron_lite.model.blocks.multi_token_spec import multi_token_spec
from megatron_lite.model.blocks.vocabulary_spec import embedding_spec, head_spec
from megatron_lite.model.spec import Cost, Setting, TensorSpec

WORD_EMBEDDING = "embedding.words.weight"
POSITION_EMBEDDING = "embedding.positions.weight"
OUTPUT_MATRIX = "head.output.weight"
VOCABULARY_TENSORS = (WORD_EMBEDDING, OUTPUT_MATRIX)


def multi_token_layers(config: ModelConfig) -> range:
    """Multi-token prediction's layers are numbered on from the others."""
    return range(config.num_layers, config.num_layers + config.mtp_num_layers)


def tensor_specs(config: ModelConfig) -> dict[str, TensorSpec]:
    """Every tensor, in the order of the forward pass. A tied model has no output matrix."""
    setting = Setting()
    specs = dict(embedding_spec(config, setting).named("embedding").tensors)
    for index in range(config.num_layers):
        specs |= layer_spec(config, setting, index).named(f"layers.{index}").tensors
    for index in multi_token_layers(config):
        specs |= multi_token_spec(config, setting).named(f"layers.{index}").tensors
    specs |= head_spec(config, setting).named("head").tensors
    if config.tied:
        del specs[OUTPUT_MATRIX]
    return specs


@functools.lru_cache(maxsize=8)
def count_parameters(config: ModelConfig) -> int:
    specs = tensor_specs(config).values()
    return sum(math.prod(spec.shape) for spec in specs if not spec.is_buffer)


@functools.lru_cache(maxsize=64)
def layer_costs(config: ModelConfig, setting: Setting) -> tuple[Cost, ...]:
    setting = replace(setting, costs_only=True)
    return tuple(layer_spec(config, setting, index).cost for index in range(config.num_layers))


def multi_token_cost(config: ModelConfig, setting: Setting) -> Cost:
    """Of one of those layers. Each also runs the output layer once more."""
    return multi_token_spec(config, replace(setting, costs_only=True)).cost


def training_flops(config: ModelConfig, setting: Setting, scored_share: float = 1.0) -> float:
    """Of both passes of one token, on all ranks and without recomputation, as NVIDIA's Megatron-LM
    counts them. In fine-tuning, only a share of the tokens reaches the output layer.
    """
    alone = replace(setting, tensor_size=1, context_size=1)  # Work that ranks repeat counts once.
    depths = config.mtp_num_layers
    costs = [*layer_costs(config, alone), *[multi_token_cost(config, alone)] * depths]
    layers = sum(cost.linear_flops + cost.attention_flops for cost in costs)
    output = (1 + depths) * scored_share * head_spec(config, setting).cost.linear_flops
    return 3 * (layers + setting.tensor_size * output)
