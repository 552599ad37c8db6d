"""Where each named tensor lies in a rank's parameters.

One parameter may hold several tensors end to end, so that one product serves them all. Its module
says so in `holds`, which maps the parameter's attribute to those tensors' names, in order and as
seen from the module's parent: `{"weight": ["query.weight", "key.weight", "value.weight"]}`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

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
