"""Reading any box of a checkpoint's tensors, whatever layout wrote them."""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from megatron_lite.formats.checkpoint import format
from megatron_lite.formats.checkpoint.format import DamagedCheckpoint, Manifest
from megatron_lite.formats.checkpoint.index import MODULUS, Run, Series, checksum
from megatron_lite.formats.tensor_files.safetensors import index_safetensors
from megatron_lite.formats.tensor_files.stored import StoredTensor, contiguous_strides
from megatron_lite.runtime.boxes import Box, full_box, overlap, relative, shape_of, size_of, slices
from megatron_lite.runtime.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor


class TensorReader:
    """Opens only the files that hold what is asked for. A `key` names a kind of optimizer state."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        self._headers: dict[str, dict[str, StoredTensor]] = {}
        # Of the boxes that were read, by tensor name and folder.
        self._sums: Counter[tuple[str, str]] = Counter()
        self._elements: Counter[tuple[str, str]] = Counter()

    def unsharded(self, name: str, key: str | None) -> "Tensor":
        """Checked against its checksum."""
        shape = self.manifest.shapes[name]
        values = self._assemble(name, key, full_box(shape))
        if self.manifest.has_index and values.numel():
            folder = format.folder_of(key)
            if checksum(values, full_box(shape), shape) != self._checksums[name, folder]:
                raise DamagedCheckpoint(self.path, f"{name} in {folder}/ fails its checksum")
        return values

    def box(self, name: str, key: str | None, box: Box) -> "Tensor":
        """Unchecked until `tally`, summed over all ranks, has been given to `matches`."""
        values = self._assemble(name, key, box)
        if self.manifest.has_index:
            tensor = name, format.folder_of(key)
            self._sums[tensor] += checksum(values, box, self.manifest.shapes[name])
            self._elements[tensor] += size_of(box)
        return values

    def tally(self) -> NDArray[np.int64]:
        """[tensors, 2]: the checksum of this rank's boxes, and their number of elements."""
        rows = [
            (self._sums[tensor] % MODULUS, self._elements[tensor]) for tensor in self._checksums
        ]
        return np.array(rows, np.uint64).view(np.int64)

    def matches(self, tally: NDArray[np.int64]) -> bool:
        """Together, the ranks read a tensor a whole number of times: once for each replica."""
        rows = zip(self._checksums.items(), tally.view(np.uint64).tolist(), strict=True)
        for ((name, _), expected), (found, elements) in rows:
            copies, rest = divmod(elements, math.prod(self.manifest.shapes[name]))
            if rest or found != copies * expected % MODULUS:
                return False
        return True

    @cached_property
    def _index(self) -> dict[str, Any]:
        if not self.manifest.has_index:
            return {}
        try:
            text = (self.path / format.INDEX).read_bytes()
        except FileNotFoundError:
            raise DamagedCheckpoint(self.path, f"{format.INDEX} is missing") from None
        if hashlib.sha256(text).hexdigest() != self.manifest.files[format.INDEX]["sha256"]:
            raise DamagedCheckpoint(self.path, f"{format.INDEX} does not match its checksum")
        return json.loads(text)

    @cached_property
    def _checksums(self) -> dict[tuple[str, str], int]:
        return {
            (name, folder): int(digits, 16)
            for name, entry in self._index.items()
            for folder, digits in entry["checksums"].items()
        }

    def _assemble(self, name: str, key: str | None, box: Box) -> "Tensor":
        import torch

        result, missing = None, size_of(box)
        for file, run in self._runs(name, key, box):
            for place, stored in run.boxes():
                if not size_of(common := overlap(stored, box)):
                    continue
                values = self._read(file, name, place, stored, common)
                if common == box:
                    return values
                result = values.new_empty(shape_of(box)) if result is None else result
                result[slices(relative(common, box))] = values
                missing -= size_of(common)
        if missing:
            raise ValueError(f"{name} has the shape {self.manifest.shapes[name]}, so no box {box}")
        return torch.empty(shape_of(box)) if result is None else result

    def _runs(self, name: str, key: str | None, box: Box) -> Iterator[tuple[str, Run]]:
        if (
            not self.manifest.has_index
        ):  # Version 1 has unsharded tensors, in a file for each layer.
            layer, shape = re.match(r"(.*?\.\d+)\.", name), self.manifest.shapes[name]
            stem = layer[1] if layer else name.rsplit(".", 1)[0]
            file = f"{format.folder_of(key)}/{stem}.safetensors"
            yield file, Run(full_box(shape), 0, math.prod(shape))
        elif size_of(box):
            for series in self._index[name]["series"]:
                for part, run in Series(*series).touching(box):
                    yield format.file_of(part, key), run

    def _read(self, file: str, name: str, place: slice, stored: Box, wanted: Box) -> "Tensor":
        try:
            if file not in self._headers:
                self._headers[file] = index_safetensors(self.path / file)
            flat, shape = self._headers[file][name].part(place.start, place.stop), shape_of(stored)
            tensor = replace(flat, shape=shape, strides=contiguous_strides(shape))
            return tensor.read(relative(wanted, stored))
        except (UserError, FileNotFoundError, KeyError):
            raise DamagedCheckpoint(self.path, f"{file} cannot be read") from None
