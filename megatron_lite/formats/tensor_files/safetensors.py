"""Safetensors, one tensor at a time. The library writes only a file that is all in memory."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from megatron_lite.formats.tensor_files.stored import (
    StoredTensor,
    contiguous_strides,
    damaged,
    dtype_name,
    raw_bytes,
)

if TYPE_CHECKING:
    from torch import Tensor

SHARD_BYTES, SHARD_TENSORS = 5 * 10**9, 2048
_CODES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def index_safetensors(path: Path) -> dict[str, StoredTensor]:
    try:  # The library checks the header, but does not tell where a tensor lies.
        with safe_open(path, "numpy", backend="pread") as checked:  # "pt" would import torch.
            names = checked.offset_keys()
    except SafetensorError as error:
        raise damaged(path, error) from None
    with path.open("rb", buffering=0) as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    tensors = {}
    for name in names:
        code, shape = header[name]["dtype"], tuple(header[name]["shape"])
        offset = 8 + length + header[name]["data_offsets"][0]
        dtype = _DTYPES.get(code, code)
        tensors[name] = StoredTensor(path, offset, dtype, shape, contiguous_strides(shape))
    return tensors


def write_shards(folder: Path, tensors: Mapping[str, Callable[[], "Tensor"]]) -> None:
    """Write model.safetensors, or its shards and their index. Each tensor is made when needed."""
    pending = list(tensors)[::-1]
    shards: list[list[str]] = []
    total = 0
    while pending:
        # A shard's header comes first but is known last, so it gets room for all that might fit.
        room = 64 * (1 + sum(len(name) + 128 for name in pending[-SHARD_TENSORS:]) // 64) + 56
        header: dict[str, Any] = {}
        size = 0
        with (folder / f"shard-{len(shards)}").open("wb") as file:
            file.seek(8 + room)
            while pending and size < SHARD_BYTES and len(header) < SHARD_TENSORS:
                name = pending.pop()
                tensor = tensors[name]()
                header[name] = {
                    "dtype": _CODES[dtype_name(tensor)],
                    "shape": list(tensor.shape),
                    "data_offsets": [size, size + tensor.nbytes],
                }
                size += file.write(raw_bytes(tensor))
                del tensor
            file.seek(0)
            text = json.dumps({"__metadata__": {"format": "pt"}} | header)
            file.write(room.to_bytes(8, "little") + text.encode().ljust(room))
        shards.append(list(header))
        total += size

    if len(shards) == 1:
        (folder / "shard-0").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file_name = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"shard-{number}").rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
