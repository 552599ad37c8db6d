"""Mixtures of experts: their router losses, and what they need in order to train under ZeRO."""

from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.model.micro_batch import MicroBatch


def prepare_experts(network: nn.Module, dtype: torch.dtype) -> None:
    for module in network.modules():
        if isinstance(getattr(module, "experts", None), nn.ModuleDict | nn.ModuleList):
            module.register_forward_pre_hook(_touch_experts)
        classifier = getattr(module, "classifier", None)
        if type(module).__name__.endswith("Router") and classifier and dtype != torch.float32:
            # Switch's router would convert its weights to fp32 in place, behind DeepSpeed's back.
            classifier.to = lambda *_, same=classifier: same
            classifier.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
            classifier.register_forward_hook(lambda _, inputs, logits: logits.float())


def fused_experts(network: nn.Module) -> dict[Tensor, int]:
    """Each tensor that holds the weights of several experts, and how many."""
    counts: dict[Tensor, Any] = {}
    for module in (module for module in network.modules() if "Expert" in type(module).__name__):
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim == 3 or (weight.ndim == 2 and name.endswith("bias")):
                counts[weight] = len(weight)
            elif hasattr(module, "moe_num_experts"):  # DBRX's are [experts * out, in].
                counts[weight] = module.moe_num_experts
    return counts


def _touch_experts(mixture: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """An expert that gets no token would have no gradient. ZeRO reduces gradients in a fixed
    order, so all that come after it would wait, in memory, for the end of the pass.
    """
    trained = [weight for weight in mixture.experts.parameters() if weight.requires_grad]
    if not trained or not torch.is_grad_enabled():
        return inputs
    zero = 0 * torch.stack([weight.flatten()[0] for weight in trained]).sum()
    return (inputs[0] + zero, *inputs[1:])


def balance_coefficient(network: Any) -> float:
    """The weight of the load-balancing loss in a decoder's own loss, or 0 if it has none."""
    config = network.config.get_text_config()
    if network.config.is_encoder_decoder or not hasattr(config, "output_router_logits"):
        return 0.0
    names = ("router_aux_loss_coef", "aux_loss_coef")
    stated = (getattr(holder, name, None) for holder in (network, config) for name in names)
    return float(next(filter(None, stated), 0.0))


def balance_losses(layers: tuple[Tensor, ...], top_k: int, batch: MicroBatch) -> Tensor:
    """The sum over counted tokens of the balance loss that transformers gives their example alone.

    Its own value counts padding and pools the micro-batch, so the layout would change it.
    """
    rows, width = batch.tokens.shape
    places = torch.arange(rows * width, device=batch.tokens.device)
    example_of, examples = places // width, rows
    if batch.documents is not None:
        example_of = torch.bucketize(places, batch.documents.bounds[1:].long(), right=True)
        examples = len(batch.documents.lengths)

    def by_example(values: Tensor) -> Tensor:  # [tokens, n] -> [examples, n]
        return values.new_zeros(examples, values.shape[1]).index_add(0, example_of, values)

    counted = places if batch.counted is None else batch.counted
    last = places.new_full((examples,), -1).scatter_reduce(0, example_of[counted], counted, "amax")
    real = (places <= last[example_of]).float()[:, None]  # Only padding follows the last label.
    sent = wanted = torch.zeros((), device=places.device)
    for logits in layers:
        chances = logits.reshape(len(places), -1).float().softmax(dim=-1)  # [tokens, experts]
        sent = sent + torch.zeros_like(chances).scatter(1, chances.topk(top_k).indices, 1.0)
        wanted = wanted + chances
    routed = len(layers) * by_example(real).clamp(min=1)
    balance = (by_example(sent * real) / routed * by_example(wanted * real) / routed).sum(dim=1)
    return sent.shape[1] * balance[example_of[counted]].sum()


def has_switch_losses(config: Any) -> bool:
    return bool(config.is_encoder_decoder and hasattr(config, "router_z_loss_coef"))


def switch_losses(layers: tuple[Tensor, ...] | None, real: Tensor) -> Tensor:
    """[2, rows]: the load-balancing loss and z-loss that transformers gives each row alone.

    Its own values count padding and average over the micro-batch, so the layout would change them.
    """
    if not layers:
        return torch.zeros(2, len(real), device=real.device)
    logits = torch.cat(layers, dim=1).float()  # [rows, layers * seq, experts]
    experts = logits.shape[-1]
    weights = real.repeat(1, len(layers)).float()
    weights = (weights / weights.sum(dim=1, keepdim=True).clamp(min=1))[:, :, None]
    z_loss = (logits.logsumexp(dim=-1, keepdim=True).square() * weights).sum(dim=(1, 2))
    sent = (nn.functional.one_hot(logits.argmax(dim=-1), experts) * weights).sum(dim=1)
    wanted = (logits.softmax(dim=-1) * weights).sum(dim=1)  # [rows, experts]
    balance = experts * (sent * wanted).sum(dim=1)
    return torch.stack([balance, z_loss])
