"""Writing a checkpoint: any number of ranks fill a hidden folder, and one renames it."""

import json
import math
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from safetensors import SafetensorError

from megatron_lite.formats.checkpoint import format
from megatron_lite.formats.checkpoint.index import MODULUS, Run, Series, checksum, joined
from megatron_lite.runtime.atomic import hidden_name, sync
from megatron_lite.runtime.errors import RunFailure, naming

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_lite.tokenizer import Tokenizer

Files = dict[str, dict[str, Any]]
_NOTES = "notes"  # in which each part tells the committing rank what it holds


@dataclass(frozen=True)
class Part:
    """What one writer holds: at most one run of each tensor, and the same run of its state."""

    number: int
    runs: dict[str, Run]
    shapes: dict[str, list[int]]  # unsharded, of at least those tensors
    optimizer_keys: dict[str, list[str]]  # of the tensors in `shapes`
    optimizer_scalars: dict[str, float]


@dataclass(frozen=True)
class CheckpointDraft(AbstractContextManager["CheckpointDraft"]):
    folder: Path
    destination: Path

    @classmethod
    def begin(cls, run_folder: Path, iteration: int) -> Self:
        destination = run_folder / format.folder_name(iteration)
        return cls(hidden_name(destination), destination)

    def __exit__(self, *_: object) -> None:
        self.discard()

    def write_part(
        self, part: Part, values: Iterable[tuple[str | None, dict[str, "Tensor"]]]
    ) -> None:
        """`values` gives the flat runs of the weights under None, and then each key's state."""
        files: Files = {}
        sums: dict[str, dict[str, int]] = {name: {} for name in part.runs}
        for key, tensors in values:
            files |= self.write_tensors(format.file_of(part.number, key), tensors)
            for name in tensors:
                sums[name][format.folder_of(key)] = sum(
                    checksum(tensors[name][place], box, part.shapes[name])
                    for place, box in part.runs[name].boxes()
                )
            tensors.clear()  # Their memory is free before the next are made or written.
        runs = {name: Series.of(run, part.number) for name, run in part.runs.items()}
        note = self.folder / _NOTES / f"{part.number}.json"
        note.parent.mkdir(parents=True, exist_ok=True)
        with naming(note):
            note.write_text(json.dumps(vars(part) | {"runs": runs, "sums": sums, "files": files}))

    def write_tensors(self, file: str, tensors: Mapping[str, "Tensor"]) -> Files:
        from safetensors.torch import save_file

        path = self.folder / file
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with naming(path):
                save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
        except SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from None
        # safetensors makes a file that only its owner can read, whatever the umask.
        path.chmod(path.parent.stat().st_mode & 0o666)
        return self._seal([path])

    def write_tokenizer(self, tokenizer: "Tokenizer | None") -> Files:
        if tokenizer is None:
            return {}
        folder = self.folder / format.TOKENIZER_FOLDER
        folder.mkdir(parents=True, exist_ok=True)
        with naming(folder):  # A tokenizer's library may raise a full disk as any exception.
            tokenizer.save(folder)
        return self._seal(sorted(path for path in folder.rglob("*") if path.is_file()))

    def mark_rolling(self) -> Files:
        self.folder.mkdir(parents=True, exist_ok=True)
        note = "A later checkpoint replaces this one. To keep it, delete this file.\n"
        (self.folder / format.ROLLING_MARK).write_text(note)
        return {}

    def commit(self, manifest: format.Manifest, parts: int = 0) -> Path:
        """Parts 0 to `parts` - 1 have been written. They add their tensors to the manifest."""
        if parts:
            manifest = self._write_index(manifest, parts)
        for folder in {(self.folder / file).parent for file in manifest.files}:
            sync(folder)
        format.write_manifest(self.folder, manifest)
        self.folder.rename(self.destination)
        sync(self.destination.parent)
        return self.destination

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _write_index(self, manifest: format.Manifest, parts: int) -> format.Manifest:
        shapes: dict[str, list[int]] = {}
        keys: dict[str, list[str]] = {}
        scalars: dict[str, float] = {}
        files = dict(manifest.files)
        runs: dict[str, list[Series]] = defaultdict(list)
        sums: dict[str, Counter[str]] = defaultdict(Counter)
        for number in range(parts):
            note = json.loads((self.folder / _NOTES / f"{number}.json").read_bytes())
            shapes |= note["shapes"]
            keys |= note["optimizer_keys"]
            scalars |= note["optimizer_scalars"]
            files |= note["files"]
            for name, run in note["runs"].items():
                runs[name].append(Series(*run))
                sums[name].update(note["sums"][name])
        shutil.rmtree(self.folder / _NOTES)

        index = {}
        for name, shape in shapes.items():
            if sum(run.length for run in runs[name]) != math.prod(shape):
                raise RunFailure(f"The parts of {self.destination} do not hold {name} just once.")
            digits = {folder: f"{total % MODULUS:016x}" for folder, total in sums[name].items()}
            index[name] = {"series": joined(runs[name]), "checksums": digits}
        with naming(path := self.folder / format.INDEX):
            path.write_text(json.dumps(index, separators=(",", ":")))
        files = dict(sorted((files | self._seal([path])).items()))
        optimizer = manifest.optimizer
        optimizer = optimizer and replace(optimizer, tensor_keys=keys, scalars=scalars)
        return replace(manifest, shapes=shapes, optimizer=optimizer, files=files)

    def _seal(self, paths: list[Path]) -> Files:
        for path in paths:
            sync(path)
        return {p.relative_to(self.folder).as_posix(): format.describe_file(p) for p in paths}
