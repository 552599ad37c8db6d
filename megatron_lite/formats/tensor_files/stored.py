"""Tensors that lie in a file until they are read.

Files are read, not memory-mapped: mapped pages count as resident memory for as long as the file
is open, so a conversion's memory would follow the model and not the largest tensor.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from megatron_lite.runtime.errors import Problems, UserError

if TYPE_CHECKING:
    from torch import Tensor

ITEM_SIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}


class Readable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self) -> "Tensor": ...


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int  # of the first element, in bytes
    dtype: str  # torch's name for it
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # None: contiguous

    def __post_init__(self) -> None:
        if not all(isinstance(n, int) and n >= 0 for n in (*self.shape, *(self.strides or ()))):
            raise ValueError(f"impossible shape {self.shape}")

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape)
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def part(self, start: int, stop: int) -> "StoredTensor":
        """A stretch of a flat tensor."""
        offset = self.offset + start * ITEM_SIZES[self.dtype]
        return replace(self, offset=offset, shape=(stop - start,), strides=None)

    def read(self) -> "Tensor":
        import torch

        if self.dtype not in ITEM_SIZES:
            raise UserError(
                f"{self.path} holds weights of type {self.dtype}. Quantized weights cannot be "
                "converted: use the model's floating-point release."
            )
        raw = torch.empty(self.span * ITEM_SIZES[self.dtype], dtype=torch.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(raw.numpy().data) != len(raw):
                raise damaged(self.path, "a tensor lies beyond its end")
        flat = raw.view(getattr(torch, self.dtype))
        if self.strides is None:
            return flat.view(self.shape)
        return flat.as_strided(self.shape, self.strides).contiguous()


def damaged(path: Path, sign: object) -> UserError:
    return UserError(f"{path} is truncated or damaged ({sign}). Copy or download it again.")


def dtype_name(tensor: "Tensor") -> str:
    return str(tensor.dtype).removeprefix("torch.")


def raw_bytes(tensor: "Tensor") -> memoryview:
    import torch

    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def some(names: list[str]) -> str:
    """The first few of a list, for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def check_inventory(where: str, found: Mapping[str, object], wanted: Mapping[str, object]) -> None:
    """Each stored tensor must be used, and each that the settings call for stored in its shape."""
    problems = Problems()
    if missing := [name for name in wanted if name not in found]:
        problems.add(f"{where} lacks tensors that its settings call for: {some(missing)}.")
    if unused := [name for name in found if name not in wanted]:
        problems.add(f"{where} has tensors that its architecture has no place for: {some(unused)}.")
    if misshapen := [
        f"{name} is {found[name]}, not {shape}"
        for name, shape in wanted.items()
        if found.get(name, shape) != shape
    ]:
        problems.add(f"{where} has tensors that contradict its settings: {some(misshapen)}.")
    problems.raise_if_any()
