"""The output layer and cross-entropy, a chunk of tokens at a time, so full logits never exist.

A chunk's gradients are computed while its logits are at hand, and the backward pass only scales
them. Where that scale is known beforehand, the weight's gradient goes straight into its fp32 sum.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.config.buffers import SHORTEST_CHUNK, logits_chunk_bytes
from megatron_lite.model.kernels.linear import arithmetic_dtype
from megatron_lite.model.kernels.main_grad import add_product
from megatron_lite.parallel.mesh import Group


class Losses(NamedTuple):
    total: Tensor  # Its gradient includes that of the z-loss, at the weight that was given.
    each: Tensor  # [tokens], detached
    z_total: Tensor  # the sum of the squared log-normalizers, detached


def _soft_cap(logits: Tensor, cap: float) -> Tensor:
    """In the place of `logits`."""
    return logits.copy_(logits.float().div_(cap).tanh_().mul_(cap))


def _cap_slope(capped: Tensor, cap: float) -> Tensor:
    """The cap's derivative, from its result. It is 0 at the padding's -inf."""
    return (capped.float() / cap).square_().neg_().add_(1).clamp_(min=0)


def _log_normalizer(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(dim=1)


def _probabilities(
    logits: Tensor, log_normalizer: Tensor, factor: Tensor | None, cap: float | None
) -> Tensor:
    """In the place of `logits`, and times each token's `factor` and the cap's derivative."""
    slope = None if cap is None else _cap_slope(logits, cap)
    result = logits.float().sub_(log_normalizer[:, None]).exp_()
    result = result if factor is None else result.mul_(factor[:, None])
    return logits.copy_(result if slope is None else result.mul_(slope))


@dataclass
class ChunkedCrossEntropy:
    """Each of `ranks` holds an equal run of the weight's rows; those past `vocab_size` pad it."""

    vocab_size: int
    ranks: Group = field(default_factory=Group)
    cap: float | None = None  # the logits' soft cap
    soft_cap: Callable[[Tensor, float], Tensor] = _soft_cap
    log_normalizer: Callable[[Tensor], Tensor] = _log_normalizer
    probabilities: Callable[..., Tensor] = _probabilities

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        draws: Tensor | None = None,
        z_weight: float = 0.0,
        factor: float | None = None,  # if given, the backward pass must follow, with this gradient
    ) -> Losses:
        """Of `hidden` [tokens, width], whose gradient the caller sums over `ranks`."""
        if not torch.is_grad_enabled():
            hidden, weight = hidden.detach(), weight.detach()
        if not hasattr(weight, "main_grad"):
            factor = None
        return Losses(*_Loss.apply(hidden, weight, labels, draws, z_weight, factor, self))

    def compile(self, backend: str) -> None:
        self.soft_cap = torch.compile(_soft_cap, backend=backend)
        self.log_normalizer = torch.compile(_log_normalizer, backend=backend)
        self.probabilities = torch.compile(_probabilities, backend=backend)

    def of_chunk(
        self,
        logits: Tensor,
        labels: Tensor,
        draws: Tensor | None,
        z_weight: float,
        with_gradient: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The losses, the log-normalizers, and the gradient by own `logits` [tokens, rows]."""
        if self.cap is not None:
            logits = self.soft_cap(logits, self.cap)
        rows = logits.shape[1]
        first = self.ranks.rank * rows
        logits[:, max(0, self.vocab_size - first) :] = float("-inf")
        by_rank = torch.stack(self.ranks.gather(self.log_normalizer(logits)), dim=1)
        normalizer = by_rank.logsumexp(dim=1)
        if draws is not None:
            labels = self._draw_labels(logits, by_rank, normalizer, draws)

        is_here = (labels >= first) & (labels < first + rows)
        column = (labels - first).clamp(0, rows - 1)[:, None]
        label_logit = logits.gather(1, column)[:, 0].float()
        log_probability = label_logit - normalizer
        losses = -self.ranks.sum_(torch.where(is_here, log_probability, 0.0))
        if not with_gradient:
            return losses, normalizer, None
        factor = 1 + 2 * z_weight * normalizer if z_weight else None
        gradient = self.probabilities(logits, normalizer, factor, self.cap)
        # The 1 is taken off in fp32: near certainty, 16 bits would round the difference away.
        at_label = log_probability.exp() * (1 if factor is None else factor) - is_here.float()
        if self.cap is not None:
            at_label *= _cap_slope(label_logit, self.cap)
        return (
            losses,
            normalizer,
            gradient.scatter_(1, column, at_label[:, None].to(gradient.dtype)),
        )

    def _draw_labels(
        self, logits: Tensor, by_rank: Tensor, normalizer: Tensor, draws: Tensor
    ) -> Tensor:
        """The first token at which the cumulative probability passes each draw."""
        before = (by_rank[:, : self.ranks.rank] - normalizer[:, None]).exp().sum(dim=1)
        cumulative = (logits.float() - normalizer[:, None]).exp_().cumsum_(dim=1)
        passed = torch.searchsorted(cumulative, (draws - before)[:, None], right=True)[:, 0]
        return self.ranks.sum_(passed).clamp(max=self.vocab_size - 1)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        draws: Tensor | None,
        z_weight: float,
        factor: float | None,
        cross_entropy: ChunkedCrossEntropy,
    ) -> tuple[Tensor, Tensor, Tensor]:
        for_hidden, for_weight = context.needs_input_grad[:2]
        context.dtype, context.factor = weight.dtype, factor
        main_grad = None if factor is None else vars(weight)["main_grad"]
        dtype = arithmetic_dtype(weight.dtype, weight.device.type)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        normalizers = torch.empty_like(losses)
        hidden_gradient, weight_gradient = None, main_grad
        if for_hidden:  # One that is yet to be scaled waits in fp32, so that it is rounded once.
            hidden_gradient = torch.empty_like(
                hidden, dtype=torch.float32 if factor is None else dtype
            )
        if for_weight and main_grad is None:
            weight_gradient = torch.zeros_like(weight, dtype=torch.float32)
        alpha = 1.0 if factor is None else factor

        budget = logits_chunk_bytes(on_cpu=weight.is_cpu)
        length = max(1, budget // dtype.itemsize // len(weight) // SHORTEST_CHUNK) * SHORTEST_CHUNK
        buffer = hidden.new_empty(min(length, len(hidden)), len(weight))
        for start in range(0, len(hidden), length):
            chunk, logits = slice(start, start + length), buffer[: len(hidden) - start]
            torch.mm(hidden[chunk], weight.T, out=logits)
            losses[chunk], normalizers[chunk], gradient = cross_entropy.of_chunk(
                logits,
                labels[chunk],
                None if draws is None else draws[chunk],
                z_weight,
                for_hidden or for_weight,
            )
            if gradient is not None and hidden_gradient is not None:
                add_product(hidden_gradient[chunk], gradient, weight, alpha, beta=0)
            if gradient is not None and weight_gradient is not None:
                add_product(weight_gradient, gradient.T, hidden[chunk], alpha)

        context.gradients = hidden_gradient, weight_gradient if main_grad is None else None
        z_total = normalizers.square().sum()
        context.mark_non_differentiable(losses, z_total)
        return losses.sum(), losses, z_total

    @staticmethod
    def backward(context: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = context.gradients
        del context.gradients
        if context.factor is None:
            gradients = [g if g is None else g.mul_(scale) for g in gradients]
        else:
            agrees = (scale - context.factor).abs() <= 1e-6 * abs(context.factor)
            torch._assert_async(agrees, "the loss was not weighted by the factor that it was given")
        return *(g if g is None else g.to(context.dtype) for g in gradients), *[None] * 5
