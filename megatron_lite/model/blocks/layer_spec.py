"""The spec of `TransformerLayer`."""

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.attention_spec import attention_spec
from megatron_lite.model.blocks.delta_net_spec import delta_net_spec
from megatron_lite.model.blocks.experts_spec import experts_spec
from megatron_lite.model.blocks.feed_forward_spec import feed_forward_spec
from megatron_lite.model.blocks.latent_attention_spec import latent_attention_spec
from megatron_lite.model.blocks.norm_spec import norm_spec
from megatron_lite.model.blocks.own_spec import own_spec
from megatron_lite.model.spec import BlockSpec, Cost, Setting


def layer_spec(config: ModelConfig, setting: Setting, index: int) -> BlockSpec:
    norm = own_spec(config, setting, "norm_block", index)
    norm = norm or norm_spec(config, setting, config.hidden_size, setting.own_share)
    before = BlockSpec() if config.norm_placement == "after" else norm
    after = BlockSpec() if config.norm_placement == "before" else norm
    mask_bytes = (1 if setting.on_gpu else setting.value_bytes) if config.hidden_dropout else 0
    return (
        before.named("attention_norm")
        + _attention(config, setting, index).named("attention")
        + after.named("attention_output_norm")
        + before.named("mlp_norm")
        + _mlp(config, setting, index).named("mlp")
        + after.named("mlp_output_norm")
        + Cost(activation_bytes=2 * mask_bytes * config.hidden_size * setting.own_share)
    )


def _attention(config: ModelConfig, setting: Setting, index: int) -> BlockSpec:
    if config.has_linear_attention(index):
        return delta_net_spec(config, setting)
    spec = latent_attention_spec if config.multi_latent_attention else attention_spec
    own = own_spec(config, setting, "attention_block", index)
    return own or spec(config, setting, config.window_of(index))


def _mlp(config: ModelConfig, setting: Setting, index: int) -> BlockSpec:
    if config.has_experts(index):
        return experts_spec(config, setting)
    return own_spec(config, setting, "mlp_block", index) or feed_forward_spec(config, setting)
