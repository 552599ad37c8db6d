"""Checks of the options of a mixture of experts."""

from collections.abc import Iterator, Mapping, Sequence

from megatron_lite.config.layer_pattern import layer_pattern
from megatron_lite.config.megatron.flags import FLAGS
from megatron_lite.config.options import flag, options_of
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.train import TrainConfig

# Options that would do nothing without another one.
NEEDS = {
    "num_experts": tuple(name for name in options_of(ModelConfig) if name.startswith("moe_")),
    "moe_shared_expert_intermediate_size": ("moe_shared_expert_gate",),
    "moe_router_num_groups": ("moe_router_group_topk",),
    "moe_router_group_topk": ("moe_router_num_groups",),
    "moe_router_enable_expert_bias": ("moe_router_bias_update_rate",),
}
_KINDS = "--moe-router-load-balancing-type"


def expert_faults(model: ModelConfig) -> Iterator[str]:
    if model.num_experts == 1:
        return
    text, layers = model.moe_layer_freq, model.num_layers
    is_period, pattern = (
        text.isdecimal() and len(text) < 10 and int(text),
        layer_pattern(text) or (),
    )
    if not (is_period or (any(pattern) and layers in (0, len(pattern)))):
        yield (
            "--moe-layer-freq takes a number N, so that every Nth layer from the first has "
            f"experts, or a list of {layers} zeros and ones with a 1 for each layer that has them, "
            'such as "([0]*3+[1]*58)".'
        )
    if model.mlp_bias:
        yield "Experts have no biases. Pass --disable-bias-linear, and no --add-mlp-bias."
    yield from _routing(model)
    yield from _balancing(model)


def _routing(model: ModelConfig) -> Iterator[str]:
    experts, topk = model.num_experts, model.moe_router_topk
    if topk > experts:
        yield f"--moe-router-topk {topk} is more than --num-experts {experts}."
    if model.moe_router_score_function == "softmax":
        if topk == 1 and not model.moe_router_pre_softmax:
            yield (
                "--moe-router-topk 1 needs --moe-router-pre-softmax: the softmax of one logit is "
                "always 1, so the router would not learn."
            )
        if model.moe_router_enable_expert_bias:
            yield "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid."
    if model.moe_router_topk_scaling_factor <= 0:
        yield "--moe-router-topk-scaling-factor must be above 0."
    groups, kept = model.moe_router_num_groups, model.moe_router_group_topk
    if groups and experts % groups:
        yield f"--moe-router-num-groups {groups} must divide --num-experts {experts}."
    elif groups and kept and not (kept <= min(groups, topk) and topk <= kept * experts // groups):
        yield (
            f"--moe-router-group-topk {kept} must be at most --moe-router-num-groups {groups} and "
            f"--moe-router-topk {topk}, and that many groups must hold {topk} experts."
        )


def _balancing(model: ModelConfig) -> Iterator[str]:
    kinds, weights = model.moe_router_load_balancing_type, model.moe_aux_loss_coeff
    for kind in sorted({"sinkhorn", "quantile_balancing"}.intersection(kinds)):
        yield (
            f"{_KINDS} {kind} is not supported: it routes a token by the rest of its micro-batch. "
            "Use seq_aux_loss, or --moe-router-enable-expert-bias."
        )
    if len(set(kinds)) < len(kinds) or (any(weights) and len(weights) != len(kinds)):
        yield f"Name each {_KINDS} once, and give one --moe-aux-loss-coeff for each."


def balancing_warnings(model: ModelConfig) -> Iterator[str]:
    kinds = model.router_losses.keys() - {"z_loss"}
    for kind in sorted(kinds - {"seq_aux_loss"}):
        yield (
            f"{_KINDS} {kind} counts tokens by micro-batch, as in Megatron, so the result depends "
            "on --micro-batch-size and the number of data-parallel ranks. seq_aux_loss does not."
        )
    moves_bias = model.moe_router_enable_expert_bias and model.moe_router_bias_update_rate
    if model.num_experts > 1 and not (kinds or moves_bias):
        yield (
            "Nothing balances the experts' loads, so a few may come to take most tokens. To "
            f"balance them, pass {_KINDS} seq_aux_loss --moe-aux-loss-coeff 0.01."
        )


def foreign_flag_faults(given: Mapping[str, Sequence[str]], config: TrainConfig) -> Iterator[str]:
    """Of Megatron's flags that are accepted only because, beside our options, they say nothing."""
    if config.model.num_experts == 1:
        return
    forks = [name for name in given if name in FLAGS and "no experts" in FLAGS[name].reason]
    if forks:
        yield (
            f"{' '.join(map(flag, forks))}: Megatron-DeepSpeed's expert layer is not supported. "
            "Describe the experts with NVIDIA's flags, such as --moe-router-topk, "
            "--moe-layer-freq, --moe-aux-loss-coeff and --expert-model-parallel-size."
        )
