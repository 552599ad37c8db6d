"""The spec of `MultiTokenLayer`."""

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.layer_spec import layer_spec
from megatron_lite.model.blocks.norm_spec import norm_spec
from megatron_lite.model.spec import BlockSpec, Cost, Setting, replicated_linear_spec


def multi_token_spec(config: ModelConfig, setting: Setting) -> BlockSpec:
    """Of one depth, without its further use of the embedding and the output layer."""
    width, std = config.hidden_size, config.matrix_init_std
    norm = norm_spec(config, setting, width, setting.own_share)
    return (
        layer_spec(config, setting, config.num_layers - 1)
        + norm.named("embedding_norm")
        + norm.named("hidden_norm")
        + replicated_linear_spec(setting, 2 * width, width, bias=False, std=std).named("projection")
        + norm.named("final_norm")
        + Cost(activation_bytes=setting.value_bytes * 2 * width * setting.own_share)
    )
