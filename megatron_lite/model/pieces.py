"""Where each named tensor lies in a rank's parameters.

One parameter may hold several tensors end to end, so that one product serves them all. Its module
says so in `holds`, which maps the parameter's attribute to those tensors' names, in order and as
seen from the module's parent: `{"weight": ["query.weight", "key.weight", "value.weight"]}`.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_lite.model.spec import TensorSpec
from megatron_lite.parallel.axes import TENSOR


class Piece(NamedTuple):
    """A contiguous run of a parameter, which is this rank's tensor-parallel piece of a tensor."""

    parameter: nn.Parameter
    start: int  # in elements
    shape: torch.Size

    @property
    def stop(self) -> int:
        return self.start + self.shape.numel()

    def of(self, like_parameter: Tensor) -> Tensor:
        """This run of the parameter's values, or of its gradient, as a view."""
        return like_parameter.view(-1)[self.start : self.stop].view(self.shape)


def find_pieces(
    model: nn.Module, parameters: Mapping[str, nn.Parameter], specs: Mapping[str, TensorSpec]
) -> dict[str, Piece]:
    """By tensor name, in the order of `specs`."""
    held = {
        dict(module.named_parameters(recurse=False))[attribute]: [
            path[: path.rfind(".") + 1] + name for name in names
        ]
        for path, module in model.named_modules()
        for attribute, names in getattr(module, "holds", {}).items()
    }
    pieces: dict[str, Piece] = {}
    for name, parameter in parameters.items():
        shape = getattr(parameter, "ds_shape", parameter.shape)  # ZeRO-3 empties its parameters.
        if names := held.get(parameter):
            runs = _runs([specs[part] for part in names], shape.numel())
            pieces |= {part: Piece(parameter, *run) for part, run in zip(names, runs, strict=True)}
        else:
            pieces[name] = Piece(parameter, 0, shape)
    place = {name: index for index, name in enumerate(specs)}
    return {name: pieces[name] for name in sorted(pieces, key=place.__getitem__)}


def unfuse(model: nn.Module, pieces: Mapping[str, Piece], kinds: Mapping[str, Any]) -> None:
    """Cut each parameter whose tensors are of several kinds into parameters of one kind, without
    their values. Its module then reads a copy in which they are joined again.
    """
    for path, module in model.named_modules():
        parent = path[: path.rfind(".") + 1]
        for attribute, names in list(getattr(module, "holds", {}).items()):
            kind_of = {name: kinds.get(parent + name) for name in names}
            runs = [[*run] for _, run in itertools.groupby(names, kind_of.get)]
            if len(runs) == 1:
                continue
            fused, holder = module._parameters.pop(attribute), vars(module)
            assert fused is not None
            parts = {f"{attribute}_{number}": run for number, run in enumerate(runs)}
            for part, run in parts.items():
                size = sum(pieces[parent + name].shape.numel() for name in run)
                module.register_parameter(part, nn.Parameter(fused.new_empty(size)))
            del holder["holds"][attribute]
            holder["holds"] |= parts
            holder.setdefault("unfused", {})[attribute] = tuple(parts), tuple(fused.shape)
            if not hasattr(type(module), attribute):  # Any other reader calls `read_parameter`.
                plain: type = type(module)
                module.__class__ = _joining(plain, attribute)


def read_parameter(module: Any, attribute: str) -> Tensor:
    if attribute in module._parameters:
        return module._parameters[attribute]
    parts, shape = module.unfused[attribute]
    return torch.cat([module._parameters[part] for part in parts]).view(shape)


@functools.cache
def _joining(base: type, attribute: str) -> type:
    read = property(lambda module: read_parameter(module, attribute))
    return type(base.__name__, (base,), {attribute: read})


def _runs(specs: Sequence[TensorSpec], elements: int) -> Iterator[tuple[int, torch.Size]]:
    """Tensors that share a parameter are all split alike, so its size tells into how many parts."""
    parts, start = sum(math.prod(spec.shape) for spec in specs) // elements, 0
    for spec in specs:
        cut = spec.split.get(TENSOR)
        shape = torch.Size(n // parts if d == cut else n for d, n in enumerate(spec.shape))
        yield start, shape
        start += shape.numel()
    if start != elements:
        raise ValueError(f"{elements} elements cannot hold {[spec.shape for spec in specs]}")
