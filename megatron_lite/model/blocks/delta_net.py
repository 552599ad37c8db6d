"""Gated DeltaNet, the linear attention of Qwen3.5: a fixed-size state replaces past keys."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.norm import Norm
from megatron_lite.model.kernels.delta_rule import continue_delta_rule, delta_rule
from megatron_lite.model.kernels.linear import Linear
from megatron_lite.model.kernels.rope import Rotation
from megatron_lite.model.kv_cache import KeyValueCache
from megatron_lite.model.micro_batch import Documents
from megatron_lite.parallel.split import SplitModule


class GatedDeltaNet(SplitModule):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
        self.head_sizes = key_size, key_size, value_size
        self.taps, heads = config.linear_conv_kernel_dim, config.linear_num_value_heads
        keys, values = config.linear_num_key_heads * key_size, heads * value_size
        convolved = {"query": keys, "key": keys, "value": values}
        self.qkv = Linear(
            config.hidden_size, convolved | {"gate": values, "beta": heads, "decay": heads}, False
        )
        self.convolution = nn.ModuleDict(
            {
                name: nn.Conv1d(n, n, self.taps, groups=n, bias=False)
                for name, n in convolved.items()
            }
        )
        self.decay_log_rate = nn.Parameter(torch.empty(heads))
        self.decay_bias = nn.Parameter(torch.empty(heads))
        self.norm = Norm(
            replace(config, normalization="rmsnorm", apply_layernorm_1p=False), value_size
        )
        self.output = Linear(values, config.hidden_size, False)

    def forward(
        self,
        hidden: Tensor,
        rotation: Rotation | None,
        documents: Documents | None,
        cache: KeyValueCache | None,
        seed: Tensor | None,
    ) -> Tensor:
        if cache is not None:  # From zeros before a prompt, the state stays empty.
            hidden = hidden * cache.is_real(hidden.shape[1])[..., None]
        *projected, gate, beta, decay = self.qkv.each(hidden)
        log_decay = -self.decay_log_rate.float().exp() * F.softplus(decay.float() + self.decay_bias)
        log_decay, beta = self.split.scatter_heads(log_decay), self.split.scatter_heads(beta)
        inputs = [
            self.split.scatter_heads(part.unflatten(-1, (-1, size)))
            for part, size in zip(projected, self.head_sizes, strict=True)
        ]
        if cache is None:
            mixed = delta_rule(*self._convolved(inputs, documents), log_decay, beta, documents)
        else:
            mixed = self._continue(inputs, log_decay, beta, cache)
        mixed = self.norm(self.split.gather_heads(mixed)).flatten(2)
        return self.output(mixed * F.silu(gate))

    def _convolved(
        self, inputs: list[Tensor], documents: Documents | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values [batch, seq, heads, head_size], the first two normalized."""
        numbers = None if documents is None else documents.numbers(*inputs[0].shape[:2])
        query, key, value = (
            F.silu(causal_convolution(part, self._kernel(name, part.shape[-1]), numbers))
            for name, part in zip(self.convolution, inputs, strict=True)
        )
        query = _with_length(query, query.shape[-1] ** -0.5)
        dtype = inputs[0].dtype
        return query.to(dtype), _with_length(key, 1).to(dtype), value.to(dtype)

    def _kernel(self, name: str, head_size: int) -> Tensor:
        # A copy, because a view would keep ZeRO-3 from freeing the parameter.
        taps: Any = self.convolution[name]
        weight = taps.weight.to(torch.float32, copy=True)
        return self.split.own_heads(weight.view(-1, head_size, self.taps))

    def _continue(
        self, inputs: list[Tensor], log_decay: Tensor, beta: Tensor, cache: KeyValueCache
    ) -> Tensor:
        """The cache holds the state, and the last inputs of the convolution."""
        at_start: Any = (None, *(part[:, :0] for part in inputs))
        state, *earlier = cache.layers.get(self, at_start)
        inputs = [torch.cat(pair, dim=1) for pair in zip(earlier, inputs, strict=True)]
        new = (part[:, -beta.shape[1] :] for part in self._convolved(inputs, None))
        mixed, state = continue_delta_rule(state, *new, log_decay, beta)
        cache.layers[self] = state, *(part[:, -self.taps :].clone() for part in inputs)
        return mixed


def causal_convolution(heads: Tensor, kernel: Tensor, numbers: Tensor | None) -> Tensor:
    """Of each channel of [batch, seq, heads, size] with its own taps, within documents, in fp32."""
    *earlier, latest = kernel.movedim(-1, 0).contiguous()
    length, reach = heads.shape[1], len(earlier)
    padded = F.pad(heads, (0, 0, 0, 0, reach, 0))
    total = heads * latest
    for start, tap in enumerate(earlier):
        term = padded[:, start : start + length] * tap
        if numbers is not None:
            term = term * (numbers == numbers.roll(reach - start, dims=1))[..., None, None]
        total = total + term
    return total


def _with_length(heads: Tensor, length: float) -> Tensor:
    return heads * (length * (heads.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt())
