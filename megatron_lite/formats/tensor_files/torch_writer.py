"""A file that `torch.load` reads, written one tensor at a time."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatron_lite.formats.tensor_files.stored import dtype_name, raw_bytes
from megatron_lite.formats.tensor_files.torch_reader import STORAGE_CLASSES

_ALIGNMENT = 64  # PyTorch's, so that tensors can be memory-mapped


class _Storage(tuple[Any, ...]):
    """A storage's identity, which is pickled as a persistent id."""


@dataclass(frozen=True)
class _Written:
    """Is pickled as the tensor that it stands for."""

    storage: _Storage
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        arguments: Any = (self.storage, 0, self.shape, self.strides, False, OrderedDict())
        return torch._utils._rebuild_tensor_v2, arguments


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        return tuple(value) if isinstance(value, _Storage) else None


class TorchFileWriter(AbstractContextManager["TorchFileWriter"]):
    """Saves the dictionary `content` on leaving the block, with the tensors that were added."""

    def __init__(self, path: Path, content: dict[str, Any]) -> None:
        self._file = path.open("wb")
        self._archive = zipfile.ZipFile(self._file, "w")
        self._content = content

    def __exit__(self, *_: object) -> None:
        with self._file, self._archive:
            pickled = io.BytesIO()
            _Pickler(pickled, protocol=2).dump(self._content)
            self._record("data.pkl", pickled.getvalue())
            self._record("byteorder", b"little")
            self._record("version", b"3\n")

    def add(self, keys: tuple[str, ...], tensor: torch.Tensor) -> None:
        """Put the tensor at content[keys[0]][keys[1]]..."""
        key = str(len(self._archive.filelist))
        self._record(f"data/{key}", raw_bytes(tensor))
        storage_class = getattr(torch, STORAGE_CLASSES[dtype_name(tensor)])
        storage = _Storage(("storage", storage_class, key, "cpu", tensor.numel()))
        place = self._content
        for step in keys[:-1]:
            place = place.setdefault(step, {})
        strides = torch.empty(tensor.shape, device="meta").stride()
        place[keys[-1]] = _Written(storage, tuple(tensor.shape), strides)

    def _record(self, name: str, data: bytes | memoryview) -> None:
        info = zipfile.ZipInfo(f"archive/{name}")
        # Before the data lie the fixed header, the name, our padding field and the zip64 field.
        padding = -(self._file.tell() + 30 + len(info.filename) + 4 + 20) % _ALIGNMENT
        info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
        with self._archive.open(info, "w", force_zip64=True) as record:
            record.write(data)
