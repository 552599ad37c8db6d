"""The ways in which folders store one model's tensors: experts apart or stacked, and in fp8."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from megatron_lite.families.multimodal import text_name
from megatron_lite.formats.tensor_files.stored import StoredTensor
from megatron_lite.runtime.boxes import Box, full_box
from megatron_lite.runtime.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

_MIXTRAL = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_FP8, _SCALES = "F8_E4M3", "_scale_inv"


@dataclass(frozen=True)
class Dequantized:
    """A matrix in fp8, with a scale for each block of it. It is read in fp32, which is exact."""

    codes: StoredTensor
    scales: StoredTensor
    block: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def read(self, box: Box | None = None) -> "Tensor":
        import torch

        box = box or full_box(self.shape)
        codes = torch.from_numpy(self.codes.bits_of(box)).view(torch.float8_e4m3fn)
        rows, columns = (
            torch.arange(side.start, side.stop) // size
            for side, size in zip(box, self.block, strict=True)
        )
        return codes.float().mul_(self.scales.read()[rows][:, columns])


HfStored = StoredTensor | Dequantized


def fp8_block(stated: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The size of a block, if config.json describes DeepSeek's form of fp8 weights."""
    match stated.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)], **rest}:
            is_plain = rest.get("activation_scheme", "dynamic") == "dynamic"
            return (rows, columns) if is_plain and min(rows, columns) > 0 else None
    return None


def plain_name(name: str) -> str:
    """As transformers' modules of the language model call it, but with the experts apart."""
    return ".".join(_MIXTRAL.get(word, word) for word in text_name(name).split("."))


def plain_tensors(
    stored: Mapping[str, StoredTensor], block: tuple[int, ...] | None
) -> dict[str, HfStored]:
    found: dict[str, HfStored] = {}
    for name, tensor in stored.items():
        if stacked := _STACKED.fullmatch(plain_name(name)):
            found |= _experts(stacked[1], stacked[2].split("_"), tensor)
        else:
            found[plain_name(name)] = tensor
    for name, codes in list(found.items()) if block else ():
        is_fp8 = isinstance(codes, StoredTensor) and codes.dtype == _FP8
        if is_fp8 and name + _SCALES in found:
            found[name] = _dequantized(name, codes, found.pop(name + _SCALES), block)
    return found


def _experts(
    prefix: str, parts: list[str], stack: StoredTensor
) -> Iterator[tuple[str, StoredTensor]]:
    """`stack` is [experts, out, in], and holds an expert's parts one under the other."""
    if len(stack.shape) != 3 or stack.shape[1] % len(parts):
        raise UserError(f"{prefix} in {stack.path} has the shape {stack.shape}, not a stack's.")
    rows = stack.shape[1] // len(parts)
    one = replace(stack, shape=(rows, stack.shape[2]), strides=stack.strides[1:])
    for expert in range(stack.shape[0]):
        for index, part in enumerate(parts):
            skipped = expert * stack.strides[0] + index * rows * stack.strides[1]
            yield f"{prefix}.{expert}.{part}_proj.weight", one.shifted(skipped)


def _dequantized(name: str, codes: Any, scales: Any, block: Any) -> Dequantized:
    if scales.shape != tuple(-(-n // size) for n, size in zip(codes.shape, block, strict=False)):
        raise UserError(f"The scales of {name} in {codes.path} are not for blocks of {block}.")
    return Dequantized(codes, scales, block)
