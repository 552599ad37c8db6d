"""The spec of `GatedDeltaNet`."""

import math
from dataclasses import replace

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.norm_spec import norm_spec
from megatron_lite.model.spec import BlockSpec, Cost, Setting, TensorSpec, holding, linear_spec
from megatron_lite.parallel.axes import TENSOR

# Megatron draws the decay's rate from U(1, 16). Its logarithm has this mean and deviation.
LOG_RATE_MEAN, LOG_RATE_STD = 1.957, 0.673


def delta_net_spec(config: ModelConfig, setting: Setting) -> BlockSpec:
    width, taps, ranks = config.hidden_size, config.linear_conv_kernel_dim, setting.tensor_size
    key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    convolved = {
        "query": key_heads * key_size,
        "key": key_heads * key_size,
        "value": heads * value_size,
    }
    projected = convolved | {"gate": convolved["value"], "beta": heads, "decay": heads}
    spec, std = BlockSpec(), config.matrix_init_std
    for name, size in projected.items():
        fused = name != "query"
        spec += linear_spec(setting, width, size, bias=False, std=std, fused=fused).named(name)
    for name, size in convolved.items():  # with the deviation of PyTorch's default
        kernel = TensorSpec((size, 1, taps), {TENSOR: 0}, initial_std=(3 * taps) ** -0.5)
        spec += holding(setting, weight=kernel).named(f"convolution.{name}")
    by_head = TensorSpec((heads,), {TENSOR: 0}, initial_mean=1.0)
    log_rate = replace(by_head, initial_mean=LOG_RATE_MEAN, initial_std=LOG_RATE_STD)
    spec += holding(setting, decay_log_rate=log_rate, decay_bias=by_head)
    plain = replace(config, normalization="rmsnorm", apply_layernorm_1p=False)
    spec += norm_spec(plain, setting, value_size, heads / ranks).shared_by_heads().named("norm")
    std = config.residual_init_std
    output = linear_spec(setting, convolved["value"], width, bias=False, std=std, row_parallel=True)

    keys = math.lcm(max(key_heads // ranks, 1), setting.context_size) * key_size
    values = convolved["value"] / ranks
    channels = 2 * keys + values
    kept = sum(projected.values()) / ranks + channels
    kept += setting.unless_compiled(width * setting.own_share + channels + 3 * values)
    if setting.context_size > 1:  # The exchanged heads are copies.
        kept += setting.unless_compiled(channels + values + 2 * heads / ranks)
    return (
        spec
        + output.named("output")
        + Cost(
            # As in NVIDIA's count: the recurrence's four products with the state, and the taps.
            attention_flops=2 * (4 * key_size * values + taps * sum(convolved.values()) / ranks),
            activation_bytes=setting.value_bytes * kept
            + setting.unless_compiled(4 * (channels + 2 * keys)),
            context_bytes=setting.sent(
                2 * (channels + values + 2 * heads / ranks), setting.context_size
            ),
        )
    )
