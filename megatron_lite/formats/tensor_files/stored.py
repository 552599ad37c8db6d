"""Tensors that lie in a file until they are read.

Files are read, not memory-mapped: mapped pages count as resident memory for as long as the file
is open, so a conversion's memory would follow the model and not the largest tensor.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided

from megatron_lite.runtime.boxes import Box, flat_indices, full_box, shape_of, slices
from megatron_lite.runtime.errors import Problems, UserError, listed

if TYPE_CHECKING:
    from torch import Tensor

ITEM_SIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}


class Readable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self) -> "Tensor": ...


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file, or in one of `torch.save`."""

    path: Path
    offset: int  # of the first element, in bytes
    dtype: str  # torch's name for it
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        if not all(isinstance(n, int) and n >= 0 for n in (*self.shape, *self.strides)):
            raise ValueError(f"impossible shape {self.shape}")

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def part(self, start: int, stop: int) -> "StoredTensor":
        """A stretch of a flat tensor."""
        return replace(self.shifted(start), shape=(stop - start,), strides=(1,))

    def shifted(self, elements: int) -> "StoredTensor":
        return replace(self, offset=self.offset + elements * ITEM_SIZES.get(self.dtype, 1))

    def bits(self) -> np.ndarray:
        """Each element's bits as an integer. Unlike `read`, this imports no torch."""
        size = ITEM_SIZES.get(self.dtype, 1)
        flat = np.fromfile(self.path, f"<i{size}", self.span, offset=self.offset)
        if len(flat) != self.span:
            raise damaged(self.path, "a tensor lies beyond its end")
        return as_strided(flat, self.shape, [step * size for step in self.strides])

    def read(self, box: Box | None = None) -> "Tensor":
        """That box of the tensor, or all of it."""
        import torch

        if self.dtype not in ITEM_SIZES:
            raise quantized(self.path, self.dtype)
        box = full_box(self.shape) if box is None else box
        is_contiguous = self.strides == contiguous_strides(self.shape)
        bits = self.bits_of(box) if is_contiguous else self.bits()[slices(box)]
        return torch.from_numpy(bits).view(getattr(torch, self.dtype)).contiguous()

    def bits_of(self, box: Box) -> np.ndarray:
        """With one read for each stretch of the file that the box takes, and no byte more."""
        size = ITEM_SIZES.get(self.dtype, 1)
        bits = np.empty(shape_of(box), f"<i{size}")
        if not bits.size:
            return bits
        cut = max((d for d, side in enumerate(box) if len(side) < self.shape[d]), default=0)
        corners = (*box[:cut], *(side[:1] for side in box[cut:]))
        offsets = (self.offset + size * flat_indices(corners, self.shape)).tolist()
        stretches = bits.reshape(len(offsets), -1).view(np.uint8)
        with self.path.open("rb", buffering=0) as file:
            for offset, stretch in zip(offsets, stretches, strict=True):
                while stretch.size:  # One call reads 2 GB at most.
                    if not (count := os.preadv(file.fileno(), [stretch.data], offset)):
                        raise damaged(self.path, "a tensor lies beyond its end")
                    offset, stretch = offset + count, stretch[count:]
        return bits


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


def differ(a: Readable, b: Readable) -> bool:
    """A dry run compares the copies of a weight that several ranks saved, so without torch."""
    if isinstance(a, StoredTensor) and isinstance(b, StoredTensor) and a.dtype == b.dtype:
        return not np.array_equal(a.bits(), b.bits())
    return not a.read().equal(b.read())


def quantized(path: Path, dtype: str) -> UserError:
    return UserError(
        f"{path} holds weights of type {dtype}. Quantized weights cannot be converted: use the "
        "model's floating-point release."
    )


def damaged(path: Path, sign: object) -> UserError:
    return UserError(f"{path} is truncated or damaged ({sign}). Copy or download it again.")


def dtype_name(tensor: "Tensor") -> str:
    return str(tensor.dtype).removeprefix("torch.")


def raw_bytes(tensor: "Tensor") -> memoryview:
    import torch

    # Not `view(-1)`, which leaves a single element with any stride.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def check_inventory(where: str, found: Mapping[str, object], wanted: Mapping[str, object]) -> None:
    """Each stored tensor must be used, and each that the settings call for stored in its shape."""
    problems = Problems()
    if missing := [name for name in wanted if name not in found]:
        problems.add(f"{where} lacks tensors that its settings call for: {listed(missing)}.")
    if unused := [name for name in found if name not in wanted]:
        problems.add(
            f"{where} has tensors that its architecture has no place for: {listed(unused)}."
        )
    if misshapen := [
        f"{name} is {found[name]}, not {shape}"
        for name, shape in wanted.items()
        if found.get(name, shape) != shape
    ]:
        problems.add(f"{where} has tensors that contradict its settings: {listed(misshapen)}.")
    problems.raise_if_any()
