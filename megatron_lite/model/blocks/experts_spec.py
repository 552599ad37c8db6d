"""The spec of `MixtureOfExperts`."""

from dataclasses import replace

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.feed_forward_spec import feed_forward_spec
from megatron_lite.model.spec import BlockSpec, Cost, Setting, TensorSpec, holding


def experts_spec(config: ModelConfig, setting: Setting) -> BlockSpec:
    spec = _scores(config, setting, config.num_experts).named("router")
    if config.moe_router_enable_expert_bias:
        spec += BlockSpec({"router.expert_bias": TensorSpec((config.num_experts,))})
    spec += _routed_experts(config, setting).named("experts")
    if inner := config.moe_shared_expert_intermediate_size:
        spec += feed_forward_spec(replace(config, ffn_hidden_size=inner), setting).named("shared")
    if config.moe_shared_expert_gate:
        spec += _scores(config, setting, 1).named("shared_gate")
    return spec


def _scores(config: ModelConfig, setting: Setting, count: int) -> BlockSpec:
    weight = TensorSpec((count, config.hidden_size), initial_std=config.init_method_std)
    flops = 2 * count * config.hidden_size * setting.own_share
    return holding(setting, weight=weight) + Cost(linear_flops=flops)


def _routed_experts(config: ModelConfig, setting: Setting) -> BlockSpec:
    """A token costs what its top-k experts do. Loads are taken to be even."""
    width, topk, size = config.hidden_size, config.moe_router_topk, setting.value_bytes
    one = feed_forward_spec(replace(config, ffn_hidden_size=config.expert_ffn_size), setting)
    marked = {name: replace(spec, is_expert=True) for name, spec in one.tensors.items()}
    listed = range(0 if setting.costs_only else config.num_experts)
    held = one.cost.parameters * config.num_experts / setting.expert_size
    inner = config.expert_ffn_size / setting.tensor_size
    kept = width + (5 if config.gated_mlp else 3) * inner
    if setting.compiled:  # It sorts its own tokens again, but keeps those of other ranks.
        kept = (width if setting.expert_size > 1 else 0) + (1 + config.gated_mlp) * inner
    cost = Cost(
        parameters=held,
        expert_parameters=held,
        linear_flops=topk * one.cost.linear_flops,
        activation_bytes=topk * (size * kept + 4 * 8),  # and four indices for each choice
        linear_output_bytes=topk * one.cost.linear_output_bytes,
        tensor_bytes=setting.sent(4 * width, setting.tensor_size),
        expert_bytes=setting.sent(4 * topk * width, setting.expert_size),  # out and back, twice
    )
    return BlockSpec({f"{n}.{name}": spec for n in listed for name, spec in marked.items()}, cost)
