"""The spec of `Attention`."""

import math

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.norm_spec import norm_spec
from megatron_lite.model.spec import BlockSpec, Cost, Setting, linear_spec


def attention_spec(config: ModelConfig, setting: Setting, window: int | None) -> BlockSpec:
    width, size, std = config.hidden_size, config.head_size, config.matrix_init_std
    heads = {"query": config.num_attention_heads, "key": config.kv_heads, "value": config.kv_heads}
    if config.attention_output_gate:
        heads["gate"] = heads["query"]
    own = {name: count / setting.tensor_size for name, count in heads.items()}
    spec = BlockSpec()
    for name, count in heads.items():
        bias, fused = config.qkv_bias, name != "query"
        spec += linear_spec(setting, width, count * size, bias=bias, std=std, fused=fused).named(
            name
        )
    spec += output_spec(config, setting, heads["query"] * size)
    for name in ("query", "key"):
        if config.qk_layernorm_all_heads:
            spec += norm_spec(config, setting, heads[name] * size, split=True).named(f"{name}_norm")
        elif config.qk_layernorm:
            norm = norm_spec(config, setting, size, own[name])
            spec += norm.shared_by_heads().named(f"{name}_norm")

    kept = setting.unless_compiled(width * setting.own_share) + (
        2 - setting.compiled
    ) * size * own.get("gate", 0)
    if config.clip_qkv:
        kept += size * (own["query"] + 2 * own["key"])
    spec += Cost(activation_bytes=setting.value_bytes * kept)
    return spec + scores_cost(config, setting, window, config.kv_heads, size)


def output_spec(config: ModelConfig, setting: Setting, inputs: int) -> BlockSpec:
    bias, std = config.attention_output_bias, config.residual_init_std
    output = linear_spec(setting, inputs, config.hidden_size, bias=bias, std=std, row_parallel=True)
    return output.named("output")


def scores_cost(
    config: ModelConfig, setting: Setting, window: int | None, key_heads: int, value_size: int
) -> Cost:
    """Of `SoftmaxAttention.attend`, and of the way to and from a context rank's own heads."""
    size, queries = config.head_size, config.num_attention_heads / setting.tensor_size
    keys = math.lcm(max(key_heads // setting.tensor_size, 1), setting.context_size)
    # As in NVIDIA's count, the masked scores are left out: without a window, half of them.
    length = setting.seq_length
    keys_seen = window - window**2 / (2 * length) if window and window < length else length / 2
    kept = setting.value_bytes * 2 * max(size, value_size) * (queries + keys)
    if config.attention_dropout and not (setting.on_gpu or config.attn_logit_softcapping):
        kept += 12 * length * queries  # unfused: scores, mask and their product
    if setting.context_size > 1 or size != value_size:  # The output layer keeps a copy.
        kept += setting.value_bytes * queries * value_size
    return Cost(
        attention_flops=2 * keys_seen * queries * (size + value_size),
        activation_bytes=kept,
        context_bytes=setting.sent(
            2 * (queries + keys) * (size + value_size), setting.context_size
        ),
    )
