"""The spec of `MixtureOfExperts`."""

from dataclasses import replace

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.feed_forward_spec import feed_forward_spec, kept_by_activation
from megatron_lite.model.spec import BlockSpec, Cost, Setting, TensorSpec, replicated_linear_spec


def experts_spec(config: ModelConfig, setting: Setting) -> BlockSpec:
    width, experts, std = config.hidden_size, config.num_experts, config.matrix_init_std
    spec = replicated_linear_spec(setting, width, experts, bias=False, std=std).named("router")
    # fp32 logits and scores, and a few indices and weights for each choice.
    routing = 8 * experts * setting.own_share + 40 * config.moe_router_topk
    spec += Cost(activation_bytes=routing)
    if config.moe_router_enable_expert_bias:
        spec += BlockSpec({"router.expert_bias": TensorSpec((experts,), is_buffer=True)})
    spec += _routed_experts(config, setting).named("experts")
    own_token = setting.value_bytes * width * setting.own_share
    if inner := config.moe_shared_expert_intermediate_size:
        spec += feed_forward_spec(replace(config, ffn_hidden_size=inner), setting).named("shared")
    else:  # With shared experts, they count the input that the router keeps too.
        spec += Cost(activation_bytes=setting.unless_compiled(own_token))
    if config.moe_shared_expert_gate:
        spec += replicated_linear_spec(setting, width, 1, bias=False, std=std).named("shared_gate")
        spec += Cost(activation_bytes=own_token)
    return spec


def _routed_experts(config: ModelConfig, setting: Setting) -> BlockSpec:
    """A token costs what its top-k experts do. Loads are taken to be even."""
    width, topk, size = config.hidden_size, config.moe_router_topk, setting.value_bytes
    one = feed_forward_spec(replace(config, ffn_hidden_size=config.expert_ffn_size), setting)
    marked = {name: replace(spec, is_expert=True) for name, spec in one.tensors.items()}
    listed = range(0 if setting.costs_only else config.num_experts)
    held = one.cost.parameters * config.num_experts / setting.expert_size
    inner = config.expert_ffn_size / setting.tensor_size
    kept = width + (kept_by_activation(config) + 1) * inner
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
