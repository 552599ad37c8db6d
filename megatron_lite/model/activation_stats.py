"""The size of each layer's output and its largest attention logit, over a step's real tokens.

Hooks take them from outside the layers, where neither recomputation nor the compiler sees them.
"""

import functools
import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.model.blocks.attention import SoftmaxAttention
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.kernels.capped_attention import visible_blocks
from megatron_lite.model.micro_batch import Documents, MicroBatch

KEY_BLOCK = 4096


class _Measured(Exception):
    """Ends a repeated pass at the queries and keys."""


def _end_pass(*_: Any) -> None:
    raise _Measured


class ActivationStats:
    """Watches the model's passes until `close`. Its tables are by layer, and of this rank alone."""

    def __init__(self, model: Decoder) -> None:
        self.squares: dict[str, Tensor] = {}  # [2]: the outputs' summed squares, and their number
        self.largest_logits: dict[str, Tensor] = {}
        self._split = model.split
        self._hooks = [model.register_forward_pre_hook(self._begin_pass)]
        for name, layer in model.layers.items():
            add_output = functools.partial(self._add_output, name)
            self._hooks.append(layer.register_forward_hook(add_output))
            for attention in (m for m in layer.modules() if isinstance(m, SoftmaxAttention)):
                add_logits = functools.partial(self._add_logits, name, attention)
                self._hooks.append(layer.register_forward_pre_hook(add_logits, with_kwargs=True))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _begin_pass(self, _: nn.Module, inputs: tuple[MicroBatch, ...]) -> None:
        batch = inputs[0]
        self._is_first = batch.is_first  # What went before it, such as a rehearsal, does not count.
        numbers = batch.example_numbers
        self._is_real = (torch.ones_like(batch.tokens) if numbers is None else numbers) > 0

    @torch.no_grad()
    def _add_output(self, name: str, _: nn.Module, __: Any, output: tuple[Tensor, Any]) -> None:
        hidden, is_real = output[0], self._split.own_tokens(self._is_real)
        squares = hidden.float().norm(dim=-1).where(is_real, 0).double().square().sum()
        sums = torch.stack([squares, is_real.sum().double() * hidden.shape[-1]])
        self.squares[name] = sums if self._is_first else self.squares[name] + sums

    @torch.no_grad()
    def _add_logits(
        self, name: str, attention: SoftmaxAttention, layer: Any, args: Any, kwargs: Any
    ) -> None:
        """Fused kernels do not show their logits, and a compiled layer hides even its queries. So
        the layer runs once more, uncompiled, but only as far as its attention.
        """
        if self._is_first:
            self.largest_logits[name] = torch.full((), -math.inf, device=self._is_real.device)

        def measure(query: Tensor, key: Tensor, value: Tensor, documents: Any, *rest: Any) -> Any:
            logit = largest_logit(attention, query, key, documents, self._is_real)
            self.largest_logits[name] = logit.maximum(self.largest_logits[name])
            if attention is layer.attention:  # Only a user's block may attend more than once.
                _end_pass()
            return SoftmaxAttention.attend(attention, query, key, value, documents, *rest)

        device = self._is_real.device
        forked = [device] * (device.type != "cpu")  # An adapter's dropout must draw the same again.
        vars(attention)["attend"] = measure
        with (
            layer.attention.register_forward_hook(_end_pass),
            torch.random.fork_rng(forked, device_type=device.type),
            suppress(_Measured),
        ):
            type(layer).forward(layer, *args, **kwargs)
        del attention.attend


def largest_logit(
    attention: SoftmaxAttention,
    query: Tensor,  # [batch, seq, heads, head_size]
    key: Tensor,  # [batch, seq, key heads, head_size]
    documents: Documents | None,
    is_real: Tensor,  # [batch, seq]. Padding ends a row, so no real query sees it.
) -> Tensor:
    """Of those that reach the softmax, in fp32 and a block of queries and keys at a time."""
    queries, keys = query.flatten(0, 1).unflatten(1, (key.shape[2], -1)), key.flatten(0, 1)
    bounds = None if documents is None else documents.host_bounds
    largest = torch.full((), -math.inf, device=query.device)
    for asking, seen, visible in visible_blocks(query, bounds, attention.window):
        own, counts = queries[asking].float(), visible & is_real.flatten()[asking, None]
        for some, mask in zip(keys[seen].split(KEY_BLOCK), counts.split(KEY_BLOCK, 1), strict=True):
            products = torch.einsum("qhgd,khd->hgqk", own, some.float()).amax(dim=(0, 1))
            largest = largest.maximum(products.where(mask, -math.inf).amax())
    largest, cap = largest * attention.scale, attention.cap
    return largest if cap is None else cap * (largest / cap).tanh()
