"""The spec of `Attention`."""

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.norm_spec import norm_spec
from megatron_lite.model.spec import BlockSpec, Cost, Setting, linear_spec


def attention_spec(config: ModelConfig, setting: Setting, window: int | None) -> BlockSpec:
    width, size, std = config.hidden_size, config.head_size, config.init_method_std
    heads = {"query": config.num_attention_heads, "key": config.kv_heads, "value": config.kv_heads}
    own = {name: count / setting.tensor_size for name, count in heads.items()}
    spec = BlockSpec()
    for name, count in heads.items():
        spec += linear_spec(setting, width, count * size, bias=config.qkv_bias, std=std).named(name)
    spec += linear_spec(
        setting,
        heads["query"] * size,
        width,
        bias=config.attention_output_bias,
        std=config.residual_init_std,
        row_parallel=True,
    ).named("output")
    for name in ("query", "key") if config.qk_layernorm else ():
        spec += norm_spec(config, setting, size, own[name]).named(f"{name}_norm")

    # As in NVIDIA's count, the masked scores are left out: without a window, half of them.
    length = setting.seq_length
    keys_seen = window - window**2 / (2 * length) if window and window < length else length / 2
    kept = setting.value_bytes * (width + size * (sum(own.values()) + own["query"]))
    if config.attention_dropout and not setting.on_gpu:  # unfused: scores, mask and their product
        kept += 12 * length * own["query"]
    return spec + Cost(attention_flops=4 * keys_seen * own["query"] * size, activation_bytes=kept)
