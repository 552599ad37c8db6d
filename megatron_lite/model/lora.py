"""LoRA on our decoder, added from outside once it has been split among the ranks.

Every tensor rank holds a whole adapter, which is small, and uses the rows or columns that match its
piece of the layer. Only values of the adapter's rank travel between ranks.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.model.decoder import Decoder
from megatron_lite.model.decoder_spec import OUTPUT_MATRIX, WORD_EMBEDDING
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
    rows: Mapping[str, Sequence[int]]  # by matrix of ours, the row of B for each of its rows


@dataclass(frozen=True)
class LoraPlan:
    rank: int
    scale: float
    dropout: float
    targets: Sequence[Target]
    tokens: Sequence[int]  # whose rows are trained, in place of the frozen ones
    token_rows: Mapping[str, str]  # by vocabulary tensor, the checkpoint's name for those rows


class Adapters(nn.Module):
    """All that adapt one `Linear`. They share one product down and one up."""

    rows: Tensor  # [adapters, own outputs]: a row of B, or -1 for an output that it leaves alone

    def __init__(self, plan: LoraPlan, split: Split, dimension: int | None) -> None:
        super().__init__()
        self.scale, self.dropout, self.split = plan.scale, plan.dropout, split
        self.dimension = dimension if split.tensor.size > 1 else None  # that tensor ranks cut
        self.down, self.up = nn.ParameterList(), nn.ParameterList()

    def forward(self, inputs: Tensor) -> Tensor:
        split, inputs = self.split, self._dropped(inputs)
        down = self._shared(torch.cat(list(self.down)), is_cut=self.dimension == 1)
        ups = [self._shared(F.pad(up, (0, 0, 0, 1)), self.dimension == 0) for up in self.up]
        up = self.scale * torch.cat([up[self.rows[index]] for index, up in enumerate(ups)], dim=1)
        if self.dimension == 0:
            return column_parallel(project(inputs, down), up, None, split)
        if self.dimension == 1:
            return project(row_parallel(inputs, self._own_columns(down), None, split), up)
        return project(project(inputs, down), up)

    def _shared(self, factor: Tensor, is_cut: bool) -> Tensor:
        """A rank that uses a part of it, or on a part of the tokens, has a part of its gradient."""
        return self.split.sum_gradient(factor) if is_cut or self.split.sequence.size > 1 else factor

    def _own_columns(self, values: Tensor) -> Tensor:
        return values.chunk(self.split.tensor.size, dim=-1)[self.split.tensor.rank]

    def _dropped(self, inputs: Tensor) -> Tensor:
        if not (self.training and self.dropout):
            return inputs
        if self.dimension != 1 or self.split.seed_offset is None:
            return F.dropout(inputs, self.dropout)
        # Tensor ranks share a random stream, and their columns must not share a mask.
        ones = inputs.new_ones(*inputs.shape[:-1], inputs.shape[-1] * self.split.tensor.size)
        return inputs * self._own_columns(F.dropout(ones, self.dropout))


class AdaptedDecoder(Decoder):
    """Its trained tensors have the names that the plan gives them."""

    checkpoint_names: dict[str, str]  # by the parameter's path

    def trained_tensors(self) -> dict[str, nn.Parameter]:
        trained = ((path, p) for path, p in self.named_parameters() if p.requires_grad)
        return {self.checkpoint_names[path]: parameter for path, parameter in trained}

    def frozen_tensors(self) -> dict[str, nn.Parameter]:
        tensors = super().frozen_tensors()
        if self.config.tied and OUTPUT_MATRIX in tensors:  # A last stage has a copy of its own.
            tensors[WORD_EMBEDDING] = tensors.pop(OUTPUT_MATRIX)
        return tensors

    def buffers_to_save(self) -> dict[str, Tensor]:
        return {}

    def is_embedding(self, name: str) -> bool:
        return self.vocabulary_role(name) is not None

    def vocabulary_role(self, name: str) -> str | None:
        paths = {saved: path for path, saved in reversed(self.checkpoint_names.items())}
        return super().vocabulary_role(paths.get(name, name).replace("token_rows", "weight"))


def linear_layers(model: Decoder) -> dict[str, Linear]:
    """By the name of each matrix that one holds, in the order of its rows."""
    modules = (module for module in model.layers.modules() if isinstance(module, Linear))
    holders = {module._parameters["weight"]: module for module in modules}
    pieces = sorted(model.pieces().items(), key=lambda item: item[1].start)
    return {name: holders[p.parameter] for name, p in pieces if p.parameter in holders}


def add_adapters(model: Decoder, plan: LoraPlan, device: torch.device) -> AdaptedDecoder:
    """Freeze the model, in place. Like its weights, the new ones are on `meta`."""
    layers = linear_layers(model)
    model.requires_grad_(False)
    names: dict[nn.Parameter, str] = {}

    def new_parameter(name: str, spec: TensorSpec) -> nn.Parameter:
        model.specs[name] = spec
        names[parameter := nn.Parameter(torch.empty(spec.shape, device="meta"))] = name
        return parameter

    by_layer: dict[Linear, list[Target]] = {}
    for target in (target for target in plan.targets if min(target.rows) in layers):
        by_layer.setdefault(layers[min(target.rows)], []).append(target)
    for layer, targets in by_layer.items():
        matrices = {name: model.specs[name] for name, held in layers.items() if held is layer}
        dimension, width = next(iter(matrices.values())).split.get(TENSOR), layer.in_features
        layer.adapters = adapters = Adapters(plan, model.split, dimension)
        for target in targets:
            # A has the variance of peft's uniform start, and B is zero.
            down = TensorSpec((plan.rank, width), initial_std=1 / math.sqrt(3 * width))
            adapters.down.append(new_parameter(target.down, down))
            up = TensorSpec((sum(map(len, target.rows.values())), plan.rank))
            adapters.up.append(new_parameter(target.up, up))
        rows = torch.stack([_own_rows(target, matrices, model.split) for target in targets])
        adapters.register_buffer("rows", rows.to(device))
        layer.register_forward_hook(_add_adapted)

    spec = TensorSpec((len(plan.tokens), model.config.hidden_size))
    token_rows = {name: new_parameter(name, spec) for name in {*plan.token_rows.values()}}
    tables = {
        WORD_EMBEDDING: model.embedding and model.embedding.words,
        OUTPUT_MATRIX: model.output_layer,
    }
    for vocabulary, name in plan.token_rows.items():
        if table := tables[vocabulary]:
            _train_rows(table, token_rows[name], plan.tokens, model.split, device)
    tied = (plan.token_rows.get(vocabulary) for vocabulary in model.tied_across_stages)
    model.tied_across_stages = tuple(filter(None, tied))
    if model.embedding is not None:
        model.embedding.register_forward_hook(_with_gradient)

    model.__class__ = AdaptedDecoder
    assert isinstance(model, AdaptedDecoder)
    model.checkpoint_names = {path: names[p] for path, p in model.named_parameters() if p in names}
    return model


def _own_rows(target: Target, matrices: Mapping[str, TensorSpec], split: Split) -> Tensor:
    own = []
    for name, spec in matrices.items():
        rows = torch.tensor(target.rows.get(name, [-1] * spec.shape[0]))
        is_cut = spec.split.get(TENSOR) == 0
        own.append(rows.chunk(split.tensor.size)[split.tensor.rank] if is_cut else rows)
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
    table.__class__ = _with_token_rows(table.__class__)


@functools.cache
def _with_token_rows(base: type) -> type:
    def weight(table: Any) -> Tensor:
        rows = table.split.sum_gradient(table.token_rows.clone())[table.own_rows]
        return table._parameters["weight"].index_copy(0, table.own_places, rows)

    return type(base.__name__, (base,), {"weight": property(weight)})
