"""The spec of `FeedForward`."""

import functools

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.spec import BlockSpec, Cost, Setting, linear_spec


def feed_forward_spec(config: ModelConfig, setting: Setting) -> BlockSpec:
    width, inner, bias = config.hidden_size, config.ffn_size, config.mlp_bias
    up = functools.partial(
        linear_spec, setting, width, inner, bias=bias, std=config.matrix_init_std
    )
    down = linear_spec(
        setting, inner, width, bias=bias, std=config.residual_init_std, row_parallel=True
    )
    spec = up().named("gate") if config.gated_mlp else BlockSpec()
    tensors = 1 + config.gated_mlp if setting.compiled else kept_by_activation(config)
    kept = (
        setting.unless_compiled(width * setting.own_share) + tensors * inner / setting.tensor_size
    )
    spec += up(fused=config.gated_mlp).named("up") + down.named("down")
    return spec + Cost(activation_bytes=setting.value_bytes * kept)


def kept_by_activation(config: ModelConfig) -> int:
    """How many tensors of the inner width wait for the backward pass."""
    return 4 + config.quick_geglu if config.gated_mlp else 2
