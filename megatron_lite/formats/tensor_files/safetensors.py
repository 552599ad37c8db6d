"""Safetensors, one tensor at a time. The library writes only a file that is all in memory."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from megatron_lite.formats.tensor_files.stored import damaged, dtype_name, quantized, raw_bytes

if TYPE_CHECKING:
    from torch import Tensor

SHARD_BYTES = 5 * 10**9
_CODES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}


@dataclass(frozen=True)
class SafetensorsEntry:
    path: Path
    name: str
    shape: tuple[int, ...]

    def read(self) -> "Tensor":
        with _opened(self.path, "pt") as file:
            if (dtype := file.get_slice(self.name).get_dtype()) not in _CODES.values():
                raise quantized(self.path, dtype)
            return file.get_tensor(self.name)


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    try:
        with safe_open(path, framework, backend="pread") as file:  # Mapped pages stay resident.
            yield file
    except SafetensorError as error:
        raise damaged(path, error) from None


def index_safetensors(path: Path) -> dict[str, SafetensorsEntry]:
    with _opened(path, "numpy") as file:  # "pt" would import torch.
        return {
            name: SafetensorsEntry(path, name, tuple(file.get_slice(name).get_shape()))
            for name in file.offset_keys()
        }


def write_shards(folder: Path, tensors: Mapping[str, Callable[[], "Tensor"]]) -> None:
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
            while pending and size < SHARD_BYTES:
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
