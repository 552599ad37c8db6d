"""Mixtures of experts: their router losses, and what they need in order to train under ZeRO."""

from typing import Any

import torch
from torch import Tensor, nn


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


def _touch_experts(mixture: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """An expert that gets no token has no gradient, and ranks that disagree on that would abort.

    The zero goes on the input. On the output it is silently wrong under ZeRO-2, because the
    gradients then become ready in another order on each rank.
    """
    trained = [weight for weight in mixture.experts.parameters() if weight.requires_grad]
    if not trained or not torch.is_grad_enabled():
        return inputs
    zero = 0 * torch.stack([weight.flatten()[0] for weight in trained]).sum()
    return (inputs[0] + zero, *inputs[1:])


def has_switch_losses(config: Any) -> bool:
    return bool(config.is_encoder_decoder and hasattr(config, "router_z_loss_coef"))


def switch_losses(config: Any, layers: tuple[Tensor, ...] | None, real: Tensor) -> Tensor:
    """Each row's z-loss and load-balancing loss, as transformers gives them for that row alone.

    Its own values count padding and average over the micro-batch, so the layout would change them.
    """
    if not layers:
        return torch.zeros(len(real), device=real.device)
    logits = torch.cat(layers, dim=1).float()  # [rows, layers * seq, experts]
    experts = logits.shape[-1]
    weights = real.repeat(1, len(layers)).float()
    weights = (weights / weights.sum(dim=1, keepdim=True).clamp(min=1))[:, :, None]
    z_loss = (logits.logsumexp(dim=-1, keepdim=True).square() * weights).sum(dim=(1, 2))
    sent = (nn.functional.one_hot(logits.argmax(dim=-1), experts) * weights).sum(dim=1)
    wanted = (logits.softmax(dim=-1) * weights).sum(dim=1)  # [rows, experts]
    balance = experts * (sent * wanted).sum(dim=1)
    return config.router_z_loss_coef * z_loss + config.router_aux_loss_coef * balance
