"""The spec of `LatentAttention`."""

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.attention_spec import output_spec, scores_cost
from megatron_lite.model.blocks.norm_spec import norm_spec
from megatron_lite.model.spec import BlockSpec, Cost, Setting, linear_spec, replicated_linear_spec


def latent_attention_spec(config: ModelConfig, setting: Setting, window: int | None) -> BlockSpec:
    width, heads, std = config.hidden_size, config.num_attention_heads, config.matrix_init_std
    query_rank, rank, rotary = config.q_lora_rank or 0, config.kv_lora_rank, config.rotary_size

    def down(name: str, outputs: int) -> BlockSpec:
        spec = replicated_linear_spec(setting, width, outputs, bias=config.qkv_bias, std=std)
        return spec.named(f"{name}_down")

    def up(name: str, inputs: int, head_size: int) -> BlockSpec:
        spec = linear_spec(setting, inputs, heads * head_size, bias=False, std=std).named(name)
        if name == "query" or not config.qk_layernorm:
            return spec
        norm = norm_spec(config, setting, inputs, setting.own_share)
        return norm.named(name.replace("_up", "_norm")) + spec

    spec = down("query", query_rank) if query_rank else BlockSpec()
    spec += down("key_value", rank + rotary)
    spec += up("query_up" if query_rank else "query", query_rank or width, config.head_size)
    spec += up("key_value_up", rank, config.qk_head_dim + config.v_head_dim)
    spec += output_spec(config, setting, heads * config.v_head_dim)
    # A context rank is sent the rotary key once, and not once for each of its heads.
    spared = rotary * (heads / setting.tensor_size - setting.context_size)
    kept = setting.unless_compiled(width + query_rank + rank) + rotary
    return (
        spec
        + scores_cost(config, setting, window, heads, config.v_head_dim)
        + Cost(
            activation_bytes=setting.value_bytes * kept * setting.own_share,
            tensor_bytes=setting.sent(2 * rotary, setting.tensor_size),
            context_bytes=-setting.sent(2 * spared, setting.context_size),
        )
    )
