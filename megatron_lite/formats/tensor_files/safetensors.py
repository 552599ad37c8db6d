"""Safetensors, one tensor at a time. The library maps a whole file, and writes only whole files."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.formats.tensor_files.stored import StoredTensor, damaged, dtype_name, raw_bytes

if TYPE_CHECKING:
    from torch import Tensor

SHARD_BYTES = 5 * 10**9
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_CODES = {name: code for code, name in _DTYPES.items()}


def index_safetensors(path: Path) -> dict[str, StoredTensor]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy"):  # Checks the header against the file's size.
            pass
    except SafetensorError as error:
        raise damaged(path, error) from None
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            path,
            8 + size + entry["data_offsets"][0],
            _DTYPES.get(entry["dtype"], entry["dtype"]),
            tuple(entry["shape"]),
        )
        for name, entry in header.items()
    }


def write_shards(
    folder: Path, tensors: Mapping[str, Callable[[], "Tensor"]], shard_bytes: int = SHARD_BYTES
) -> None:
    """Write model.safetensors, or its shards and their index. Each tensor is made when needed."""
    # A shard's header comes first but is known last, so it gets room for every tensor's entry.
    room = 64 * (1 + sum(len(name) + 128 for name in tensors) // 64) + 56
    pending = list(tensors)[::-1]
    shards: list[list[str]] = []
    total = 0
    while pending:
        header: dict[str, Any] = {}
        size = 0
        with (folder / f"shard-{len(shards)}").open("wb") as file:
            file.seek(8 + room)
            while pending and size < shard_bytes:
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
