"""LoRA on our decoder, added from outside once it has been split among the ranks.

Every rank of a stage holds each adapter unsharded, in peft's shapes, and uses the rows, columns or
experts that match its piece of the layer. The rest of its gradient is zero until the ranks' sum.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.model.blocks.experts import Experts
from megatron_lite.model.blocks.router import Router
from megatron_lite.model.blocks.vocabulary import OutputLayer
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.decoder_spec import WORD_EMBEDDING
from megatron_lite.model.kernels.grouped import grouped_project
from megatron_lite.model.kernels.linear import Linear, project
from megatron_lite.model.kernels.parallel_linear import column_parallel, row_parallel
from megatron_lite.model.spec import TensorSpec
from megatron_lite.parallel.axes import TENSOR
from megatron_lite.parallel.split import Split


@dataclass(frozen=True)
class Target:
    """One adapter. It may span several of our matrices, as on GPT-2's `c_attn`."""

    down: str  # the checkpoint's name for A, [rank, in]
    up: str  # and for B, [out, rank]
    rank: int  # On routed experts, it is that of all experts together.
    scale: float
    parameter: str  # the path, in the decoder, of the parameter that it adapts
    rows: Mapping[str, Sequence[int]]  # by matrix of a `Linear`, the row of B for each of its rows


@dataclass(frozen=True)
class LoraPlan:
    dropout: float
    targets: Sequence[Target]
    tokens: Sequence[int]  # whose rows are trained, in place of the frozen ones
    token_rows: Mapping[str, str]  # by vocabulary tensor, the checkpoint's name for those rows


class Adapters(nn.Module):
    """All that adapt one `Linear`. They share one product down and one up."""

    rows: Tensor  # [adapters, own outputs]: a row of B, or -1 for an output that it leaves alone

    def __init__(self, scale: float, dropout: float, split: Split, dimension: int | None) -> None:
        super().__init__()
        self.scale, self.dropout, self.split = scale, dropout, split
        self.dimension = dimension if split.tensor.size > 1 else None  # that tensor ranks cut
        self.down, self.up = nn.ParameterList(), nn.ParameterList()

    def forward(self, inputs: Tensor) -> Tensor:
        split, inputs = self.split, self._dropped(inputs)
        down = _shared(torch.cat(list(self.down)), split, is_cut=self.dimension == 1)
        ups = [_shared(F.pad(up, (0, 0, 0, 1)), split, self.dimension == 0) for up in self.up]
        up = self.scale * torch.cat([up[self.rows[index]] for index, up in enumerate(ups)], dim=1)
        if self.dimension == 0:
            return column_parallel(project(inputs, down), up, None, split)
        if self.dimension == 1:
            return project(row_parallel(inputs, _own(down, split), None, split), up)
        return project(project(inputs, down), up)

    def _dropped(self, inputs: Tensor) -> Tensor:
        if not (self.training and self.dropout):
            return inputs
        if self.dimension != 1 or self.split.seed_offset is None:
            return F.dropout(inputs, self.dropout)
        # Tensor ranks share a random stream, and their columns must not share a mask.
        ones = inputs.new_ones(*inputs.shape[:-1], inputs.shape[-1] * self.split.tensor.size)
        return inputs * _own(F.dropout(ones, self.dropout), self.split)


def _shared(factor: Tensor, split: Split, is_cut: bool) -> Tensor:
    """A rank that uses a part of it, or on a part of the tokens, has a part of its gradient.

    Pass a copy, because a view of a parameter would keep ZeRO-3 from freeing it.
    """
    return split.sum_gradient(factor) if is_cut or split.sequence.size > 1 else factor


def _own(values: Tensor, split: Split, dimension: int = -1) -> Tensor:
    return values.chunk(split.tensor.size, dimension)[split.tensor.rank]


class _Adapted(nn.Module):
    """A mixin for a module that holds the factors itself, so that ZeRO-3 gathers them with it."""

    split: Split
    scales: dict[str, float]  # by the name of each parameter that has an adapter
    lora_dropout: float

    def factors(self, name: str) -> tuple[Tensor, Tensor]:
        """A, and B with the scale."""
        down, up = getattr(self, f"{name}_lora_A"), getattr(self, f"{name}_lora_B")
        return down.clone(), self.scales[name] * up


class _AdaptedExperts(_Adapted):
    """peft's A is [experts x rank, in], and its B is [out, rank x experts]."""

    own: range
    num_experts: int

    def project(self, name: str, rows: Tensor, ends: Tensor) -> Tensor:
        outputs = grouped_project(rows, getattr(self, name), ends)
        if name not in self.scales:
            return outputs
        (down, up), split = self.factors(name), self.split
        own = slice(self.own.start, self.own.stop)
        down = split.sum_gradient(down.unflatten(0, (self.num_experts, -1))[own])
        up = split.sum_gradient(up.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)[own])
        if name == "down":
            down = _own(down, split)
        else:  # A tensor rank has its share of the gate's rows, and then of the up projection's.
            up = _own(up.unflatten(1, (2, -1)), split, 2).flatten(1, 2)
        inner = grouped_project(rows, down.contiguous(), ends)
        return outputs + grouped_project(inner, up.contiguous(), ends)


class _AdaptedRouter(_Adapted):
    """As in peft, the product of the factors is added to the weight."""

    @property
    def weight(self) -> Tensor:
        down, up = (_shared(factor, self.split, is_cut=False) for factor in self.factors("weight"))
        return _frozen_weight(self) + up @ down


class _AdaptedOutput(_Adapted):
    """[W, B] times [x, Ax] is one product, so the loss still needs no full logits."""

    def forward(self, hidden: Tensor, *arguments: Any, **options: Any) -> Any:
        down = _shared(self.factors("weight")[0], self.split, is_cut=False)
        inner = project(F.dropout(hidden, self.lora_dropout, self.training), down)
        return super().forward(torch.cat([hidden, inner], dim=-1), *arguments, **options)

    @property
    def weight(self) -> Tensor:
        table, up = _frozen_weight(self), self.split.sum_gradient(self.factors("weight")[1])
        padded = F.pad(up, (0, 0, 0, len(table) * self.split.tensor.size - len(up)))
        return torch.cat([table, _own(padded, self.split, 0)], dim=1)


class _WithTokenRows(nn.Module):
    @property
    def weight(self) -> Tensor:
        return _frozen_weight(self)


def _frozen_weight(module: Any) -> Tensor:
    """With any trained rows of tokens in their places."""
    weight = module._parameters["weight"]
    if "token_rows" not in module._parameters:
        return weight
    rows = module.split.sum_gradient(module.token_rows.clone())[module.own_rows]
    return weight.index_copy(0, module.own_places, rows)


_MIXINS = {Experts: _AdaptedExperts, Router: _AdaptedRouter, OutputLayer: _AdaptedOutput}


@functools.cache
def _mixed(mixin: type, base: type) -> type:
    return base if issubclass(base, mixin) else type(base.__name__, (mixin, base), {})


class AdaptedDecoder(Decoder):
    """Its trained tensors have the names that the plan gives them."""

    checkpoint_names: dict[str, str]  # by the parameter's path
    roles: dict[str, str]  # by checkpoint name, for those in the embedding or the output layer

    def named_tensors(self) -> dict[str, nn.Parameter]:
        tensors = super().named_tensors().items()
        return {self.checkpoint_names.get(path, path): tensor for path, tensor in tensors}

    def buffers_to_save(self) -> dict[str, Tensor]:
        return {}

    def is_embedding(self, name: str) -> bool:
        return name in self.roles

    def vocabulary_role(self, name: str) -> str | None:
        return self.roles.get(name)


def add_adapters(model: Decoder, plan: LoraPlan, device: torch.device) -> AdaptedDecoder:
    """Freeze the model, in place. Like its weights, the new ones are on `meta`."""
    pieces = sorted(model.pieces().items(), key=lambda item: item[1].start)
    matrices: dict[Tensor, dict[str, TensorSpec]] = {}  # by parameter, in the order of its rows
    for name, piece in pieces:
        matrices.setdefault(piece.parameter, {})[name] = model.specs[name]
    frozen = dict(model.requires_grad_(False).named_parameters(remove_duplicate=False))
    names: dict[nn.Parameter, str] = {}

    def new_parameter(name: str, *shape: int, std: float = 0.0) -> nn.Parameter:
        model.specs[name] = TensorSpec(shape, initial_std=std)
        names[parameter := nn.Parameter(torch.empty(shape, device="meta"))] = name
        return parameter

    shape = len(plan.tokens), model.config.hidden_size
    token_rows = {name: new_parameter(name, *shape) for name in sorted({*plan.token_rows.values()})}
    for vocabulary, name in plan.token_rows.items():
        if vocabulary in frozen:
            table = model.get_submodule(vocabulary.removesuffix(".weight"))
            _train_rows(table, token_rows[name], plan.tokens, model.split, device)
    tied = (plan.token_rows.get(vocabulary) for vocabulary in model.tied_across_stages)
    model.tied_across_stages = tuple(filter(None, tied))

    for target in (target for target in plan.targets if target.parameter in frozen):
        path, _, attribute = target.parameter.rpartition(".")
        module, held = model.get_submodule(path), matrices[frozen[target.parameter]]
        outputs = sum(spec.shape[0] for name, spec in held.items() if name in (target.rows or held))
        outputs //= len(module.own) if isinstance(module, Experts) else 1
        width = next(iter(held.values())).shape[1]
        # A has the variance of peft's uniform start, and B is zero.
        down = new_parameter(target.down, target.rank, width, std=1 / math.sqrt(3 * width))
        up = new_parameter(target.up, outputs, target.rank)
        if isinstance(module, Linear):
            adapters = _adapters_of(module, target.scale, plan.dropout, held, model.split)
            adapters.down.append(down)
            adapters.up.append(up)
            rows = _own_rows(target, held, model.split)[None].to(device)
            adapters.rows = torch.cat([adapters.rows.to(device), rows])
            continue
        module.register_parameter(f"{attribute}_lora_A", down)
        module.register_parameter(f"{attribute}_lora_B", up)
        vars(module).setdefault("scales", {})[attribute] = target.scale
        vars(module).update(
            split=model.split, lora_dropout=plan.dropout, num_experts=model.config.num_experts
        )
        [mixin] = (mixin for kind, mixin in _MIXINS.items() if isinstance(module, kind))
        plain: type = type(module)
        module.__class__ = _mixed(mixin, plain)
    if model.embedding is not None:
        model.embedding.register_forward_hook(_with_gradient)

    model.__class__ = AdaptedDecoder
    assert isinstance(model, AdaptedDecoder)
    model.checkpoint_names = {path: names[p] for path, p in model.named_parameters() if p in names}
    in_output = model.output_layer.parameters() if model.output_layer else ()
    model.roles = {names[parameter]: "output" for parameter in in_output if parameter in names}
    if plan.token_rows:
        model.roles[plan.token_rows[WORD_EMBEDDING]] = "input"
    return model


def _adapters_of(
    layer: Any, scale: float, dropout: float, matrices: Mapping[str, TensorSpec], split: Split
) -> Adapters:
    if not hasattr(layer, "adapters"):
        dimension = next(iter(matrices.values())).split.get(TENSOR)
        layer.adapters = Adapters(scale, dropout, split, dimension)
        layer.adapters.register_buffer("rows", torch.empty(0, dtype=torch.long))
        layer.register_forward_hook(_add_adapted)
    return layer.adapters


def _own_rows(target: Target, matrices: Mapping[str, TensorSpec], split: Split) -> Tensor:
    own = []
    for name, spec in matrices.items():
        rows = torch.tensor(target.rows.get(name, [-1] * spec.shape[0]))
        own.append(_own(rows, split) if spec.split.get(TENSOR) == 0 else rows)
    return torch.cat(own)


def _add_adapted(layer: Any, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
    return outputs + layer.adapters(inputs[0])


def _with_gradient(_: nn.Module, inputs: Any, hidden: Tensor) -> Tensor:
    """ZeRO-3 frees a layer, and a pipeline ends a backward pass, at the gradient of its input."""
    return hidden.requires_grad_() if torch.is_grad_enabled() else hidden


def _train_rows(
    table: Any, rows: nn.Parameter, tokens: Sequence[int], split: Split, device: torch.device
) -> None:
    """Make an embedding or output layer use `rows` for those tokens."""
    own = len(table.weight)
    places = torch.tensor(tokens) - split.tensor.rank * own
    is_here = (places >= 0) & (places < own)
    table.token_rows, table.split = rows, split
    table.register_buffer("own_rows", is_here.nonzero()[:, 0].to(device))
    table.register_buffer("own_places", places[is_here].to(device))
    table.__class__ = _mixed(_WithTokenRows, table.__class__)
