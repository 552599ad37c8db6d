"""Writing a checkpoint: any number of ranks fill a hidden folder, and one renames it."""

import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from safetensors import SafetensorError

from megatron_lite.formats.checkpoint import format
from megatron_lite.runtime.atomic import hidden_name, sync
from megatron_lite.runtime.errors import naming

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_lite.tokenizer import Tokenizer

Files = dict[str, dict[str, Any]]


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

    def commit(self, manifest: format.Manifest) -> Path:
        for folder in {(self.folder / file).parent for file in manifest.files}:
            sync(folder)
        format.write_manifest(self.folder, manifest)
        self.folder.rename(self.destination)
        sync(self.destination.parent)
        return self.destination

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _seal(self, paths: list[Path]) -> Files:
        for path in paths:
            sync(path)
        return {p.relative_to(self.folder).as_posix(): format.describe_file(p) for p in paths}
