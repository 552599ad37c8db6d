"""The gated delta rule, a chunk of tokens at a time (arXiv:2412.06464).

Each head has a state S [key size, value size]. A token decays it, corrects what it holds for the
token's key, and reads it:  S <- exp(g) S;  S <- S + beta k (v - k S);  o = q S.
Within a chunk all tokens' corrections solve one triangular system, so only the states are a loop.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.model.kernels import nvidia
from megatron_lite.model.micro_batch import Documents

CHUNK = 64
# Stronger decays change no fp32 sum, and would give subnormal numbers, which CPUs are slow at.
LEAST_LOG_DECAY = -30.0


def delta_rule(
    query: Tensor,  # [batch, seq, key heads, key size], like `key`
    key: Tensor,
    value: Tensor,  # [batch, seq, heads, value size], like the result
    log_decay: Tensor,  # [batch, seq, heads], fp32
    beta_logit: Tensor,  # the same shape; beta is its sigmoid
    documents: Documents | None,
) -> Tensor:
    """From an empty state in each document."""
    if nvidia.has_delta_rule_kernel(key):
        return nvidia.fla_delta_rule(query, key, value, log_decay, beta_logit.sigmoid(), documents)
    numbers = None if documents is None else documents.numbers(*key.shape[:2])
    return _delta_rule(query, key, value, log_decay, beta_logit, numbers)


def continue_delta_rule(state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """For generation: the result of `delta_rule`'s five tensors, and the state after them."""
    chunks = _Chunks(*inputs, numbers=None, state=state)  # type: ignore[misc]
    return chunks.result(), chunks.states[-1].clone()


class _Chunks:
    """The forward pass, in fp32. Tensors are [chunks, batch, heads, chunk's tokens, ...]."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta_logit: Tensor,
        numbers: Tensor | None,  # [batch, seq]: each token's document
        state: Tensor | None = None,
    ) -> None:
        self.length, self.heads, self.dtype = *value.shape[1:3], value.dtype
        self.size = min(CHUNK, self.length)
        self.query, self.key = self.cut(query), self.cut(key)
        self.beta = self.cut(beta_logit[..., None]).sigmoid()
        visible = torch.ones(self.size, self.size, device=key.device).tril_()
        goes_on: Tensor | float = 1.0  # whether a token is in the document of the incoming state
        if numbers is not None:
            spare = numbers[:, -1:].expand(-1, -self.length % self.size)
            own = torch.cat([numbers, spare], 1).unflatten(1, (-1, 1, self.size, 1)).transpose(0, 1)
            visible = visible * (own == own.mT)
            goes_on = own == own[..., -1:, :].roll(1, dims=0)

        # What is left of one token's correction at another, and of the incoming state at a token.
        total = self.cut(log_decay[..., None]).cumsum(dim=-2)
        self.decay = (total - total.mT).clamp_(LEAST_LOG_DECAY, 0).exp_().mul_(visible)
        self.from_start = total.clamp(min=LEAST_LOG_DECAY).exp_() * goes_on
        self.to_end = self.decay[..., -1:, :].mT

        # The decays factor out of the system's inverse.
        self.overlap = (self.key @ self.key.mT).mul_(self.beta).mul_(visible)
        identity = torch.eye(self.size, device=key.device)
        self.inverse = torch.linalg.solve_triangular(
            self.overlap, identity, upper=False, unitriangular=True
        ).mul_(self.decay)
        self.scores = (self.query @ self.key.mT).mul_(self.decay)
        self.readers = self.inverse @ (self.key * (self.beta * self.from_start))
        self.writers = self.key * self.to_end
        self.corrections = self.inverse @ (self.cut(value) * self.beta)

        count, batch, heads, _, key_size = self.key.shape
        self.states = self.key.new_empty(count + 1, batch, heads, key_size, value.shape[-1])
        self.states[0] = 0 if state is None else state
        self.kept = self.from_start[..., -1:, :]  # of a state, after the chunk
        steps = _steps(
            self.states, self.states[1:], self.corrections, self.readers, self.writers, self.kept
        )
        for before, after, correction, readers, writers, kept in steps:
            correction.baddbmm_(readers, before, alpha=-1)
            torch.mul(before, kept, out=after).baddbmm_(writers.mT, correction)

    def cut(self, tensor: Tensor) -> Tensor:
        """From [batch, seq, heads, size]. Key heads are repeated, and the end is padded with 0."""
        if missing := -self.length % self.size:
            tensor = F.pad(tensor, (0, 0, 0, 0, 0, missing))
        chunks = tensor.unflatten(1, (-1, self.size)).permute(1, 0, 3, 2, 4)
        repeated = chunks[:, :, :, None].expand(-1, -1, -1, self.heads // tensor.shape[2], -1, -1)
        return repeated.new_empty(repeated.shape, dtype=torch.float32).copy_(repeated).flatten(2, 3)

    def joined(self, chunks: Tensor, dtype: torch.dtype) -> Tensor:
        rows = chunks.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : self.length]
        return rows.to(dtype).contiguous()

    def result(self) -> Tensor:
        read = (self.query @ self.states[:-1]).mul_(self.from_start)
        return self.joined(_add_product(read, self.scores, self.corrections), self.dtype)

    def gradients(self, gradient: Tensor) -> list[Tensor]:
        """By the five inputs, still in chunks. A name such as `d_key` is the gradient by `key`."""
        query, key, states, gradient = self.query, self.key, self.states[:-1], self.cut(gradient)
        d_corrections = self.scores.mT @ gradient
        d_states = torch.zeros_like(self.states)
        torch.matmul((query * self.from_start).mT, gradient, out=d_states[:-1])
        steps = _steps(d_states, d_states[1:], d_corrections, self.readers, self.writers, self.kept)
        for before, after, correction, readers, writers, kept in reversed(steps):
            correction.baddbmm_(writers, after)
            before.addcmul_(after, kept).baddbmm_(readers.mT, correction, alpha=-1)
        del self.readers, self.writers

        # Through the incoming and the outgoing state.
        d_value = self.inverse.mT @ d_corrections  # still without its factor beta
        d_beta_logit = _dot(d_value, self.corrections) * (1 - self.beta)
        d_overlap = (d_value @ self.corrections.mT).mul_(self.decay).tril_(-1).neg_()
        d_query = (gradient @ states.mT).mul_(self.from_start)
        d_key = (d_value.mul_(self.beta) @ states.mT).mul_(-self.from_start)
        d_writers = (self.corrections @ d_states[1:].mT).mul_(self.to_end)
        since_start, until_end = _dot(d_query, query) + _dot(d_key, key), _dot(d_writers, key)
        d_kept = (d_states[1:] * states).sum(dim=(-1, -2), keepdim=True) * self.kept
        d_key += d_writers
        del d_corrections, d_states, d_writers, self.inverse

        # Through the pairs of a chunk's tokens. A token's decay acts on the pairs that span it.
        d_scores = gradient @ self.corrections.mT
        pairs = self.scores.mul_(d_scores).tril_(-1).addcmul_(d_overlap, self.overlap)
        spanning = since_start + pairs.sum(-1, keepdim=True) - pairs.sum(-2, keepdim=True).mT
        d_log_decay = spanning.flip(-2).cumsum(-2).flip(-2) + d_kept
        d_log_decay[..., 1:, :] += until_end[..., :-1, :].cumsum(-2)
        _add_product(d_query, d_scores.mul_(self.decay), key)
        _add_product(d_key, d_scores.mT, query)
        _add_product(d_key, d_overlap.mul_(self.beta) + d_overlap.mT, key)
        return [d_query, d_key, d_value, d_log_decay, d_beta_logit]


def _steps(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Each chunk's views [batch x heads, rows, columns]."""
    return list(zip(*(tensor.flatten(1, 2).unbind() for tensor in tensors), strict=False))


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    total.view(-1, *total.shape[-2:]).baddbmm_(left.flatten(0, 2), right.flatten(0, 2))
    return total


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=-1, keepdim=True)


# As operators these two are opaque to the compiler, which would unroll the loop over chunks.
@torch.library.custom_op("megatron_lite::delta_rule", mutates_args=())
def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta_logit: Tensor,
    numbers: Tensor | None,
) -> Tensor:
    return _Chunks(query, key, value, log_decay, beta_logit, numbers).result()


@torch.library.custom_op("megatron_lite::delta_rule_backward", mutates_args=())
def _gradients(gradient: Tensor, inputs: list[Tensor], numbers: Tensor | None) -> list[Tensor]:
    """It repeats the forward pass, whose intermediate results are ten times the inputs' size."""
    chunks = _Chunks(*inputs, numbers=numbers)  # type: ignore[misc]
    found = []
    for tensor, by_head in zip(inputs, chunks.gradients(gradient), strict=True):
        if tensor.shape[2] != chunks.heads:  # A key head served several.
            by_head = by_head.unflatten(2, (tensor.shape[2], -1)).sum(dim=3)
        found.append(chunks.joined(by_head, tensor.dtype).view(tensor.shape))
    return found


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, numbers = ctx.saved_tensors
    return *_gradients(gradient, inputs, numbers), None


_delta_rule.register_autograd(_backward, setup_context=_save_inputs)
_delta_rule.register_fake(lambda query, key, value, *_: value.new_empty(value.shape))
_gradients.register_fake(lambda _, inputs, numbers: [t.new_empty(t.shape) for t in inputs])
