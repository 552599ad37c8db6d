"""Weights that stay in their files while transformers builds a model around them.

transformers renames, stacks and casts stored tensors as it loads them. A `Deferred` tensor goes
through all of that and only records it, so that a rank can afterwards read just its own slice.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.hf.files import ModelFiles
from megatron_lite.formats.tensor_files.stored import ITEM_SIZES, StoredTensor
from megatron_lite.runtime.boxes import Box, full_box, overlap, slices

aten = torch.ops.aten
Reader = Callable[[Box], Tensor]
_ELEMENT_WISE = (aten.alias, aten.detach, aten.clone, aten._to_copy)


class Deferred(Tensor):
    read: Reader
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, read: Reader) -> Self:
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor.read = read
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op._schema.is_mutable and isinstance(args[0], Deferred):
            raise RuntimeError(f"it changes its weights as they load ({op}). Pass --zero-stage 2.")
        # Copies, since a parameter's own object is later given other contents.
        args = tree_map_only(Deferred, lambda t: Deferred(t.shape, t.dtype, t.read), args)

        def computed() -> Any:
            return op(*tree_map_only(Deferred, real, args), **kwargs)

        if op._schema.is_mutable or "Tensor" not in str(op._schema.returns[0].type):
            return computed()
        on_meta = tree_map_only(
            Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), args
        )
        like = op(*on_meta, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if not isinstance(like, Tensor):
            return [
                Deferred(part.shape, part.dtype, lambda box, i=i: computed()[i][slices(box)])  # type: ignore[misc]
                for i, part in enumerate(like)
            ]
        kind, first = op.overloadpacket, args[0]

        def read(box: Box) -> Tensor:
            if kind in _ELEMENT_WISE:
                return read_box(first, box).to(like.dtype)
            if kind in (aten.cat, aten.stack):
                dimension = (args[1] if len(args) > 1 else 0) % like.ndim
                return _read_joined(first, dimension, kind is aten.stack, box)
            return computed()[slices(box)]  # Any other operation reads its inputs unsliced.

        return Deferred(like.shape, like.dtype, read)


def read_box(tensor: Tensor, box: Box) -> Tensor:
    return tensor.read(box) if isinstance(tensor, Deferred) else tensor[slices(box)]


def real(tensor: Tensor) -> Tensor:
    return read_box(tensor, full_box(tensor.shape))


def _read_joined(parts: Sequence[Tensor], dimension: int, stacked: bool, box: Box) -> Tensor:
    before, wanted, after = box[:dimension], box[dimension], box[dimension + 1 :]
    if stacked:
        return torch.stack([read_box(parts[i], before + after) for i in wanted], dimension)
    found, start = [], 0
    for part in parts:
        moved = range(wanted.start - start, wanted.stop - start)
        if (own := overlap((moved,), (range(part.shape[dimension]),)))[0]:
            found.append(read_box(part, before + own + after))
        start += part.shape[dimension]
    return torch.cat(found, dimension)


def deferred_files(files: ModelFiles) -> dict[str, Tensor]:
    return {
        name: Deferred(stored.shape, getattr(torch, stored.dtype), stored.read)
        if stored.dtype in ITEM_SIZES
        else _mask_or_ids(name, stored)
        for name, stored in files.tensors().items()
    }


def deferred_checkpoint(checkpoint: Checkpoint) -> dict[str, Tensor]:
    shapes = checkpoint.manifest.shapes.items()
    return {name: Deferred(s, torch.float32, partial(checkpoint.read, name)) for name, s in shapes}


def _mask_or_ids(name: str, stored: StoredTensor) -> Tensor:
    if stored.path.suffix != ".safetensors":
        return torch.load(stored.path, "cpu", weights_only=True, mmap=True)[name]
    with safe_open(stored.path, "pt") as file:
        return file.get_tensor(name)


def read_now(tensors: Iterable[Tensor]) -> None:
    """Give these parameters or buffers their values, in place, so that ties are kept."""
    for tensor in tensors:
        if isinstance(tensor, Deferred):
            _replace(tensor, real(tensor))


@contextmanager
def stand_ins(network: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Let the network run, with noise for its deferred weights, and then leave those on `meta`.

    They all share the memory of the largest.
    """
    deferred = [p for p in network.parameters() if isinstance(p, Deferred)]
    noise = 0.02 * torch.randn(65537, generator=torch.Generator().manual_seed(0))
    largest = max((parameter.numel() for parameter in deferred), default=0)
    shared = noise.to(dtype).repeat(-(-largest // len(noise)))
    for parameter in deferred:
        values = shared[: parameter.numel()].view(parameter.shape)
        _replace(parameter, values if parameter.ndim > 1 else values + 1)  # as a norm's gains are
    yield
    for parameter in deferred:
        _replace(parameter, torch.empty_like(parameter, device="meta"))


def _replace(tensor: Tensor, values: Tensor) -> None:
    is_parameter = isinstance(tensor, nn.Parameter)
    new = nn.Parameter(values, tensor.requires_grad) if is_parameter else values.clone()
    torch.utils.swap_tensors(tensor, new)
