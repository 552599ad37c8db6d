"""Opening, finding, checking and holding our checkpoints."""

import copy
import dataclasses
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from safetensors import SafetensorError, safe_open

from megatron_lite.config.options import build, flatten, options_of
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.formats.checkpoint import format
from megatron_lite.formats.checkpoint.format import DamagedCheckpoint, Manifest
from megatron_lite.formats.checkpoint.writer import CheckpointDraft
from megatron_lite.formats.source import HubDetails, ModelSource, Progress
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.runtime.atomic import scratch_directory
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer, open_saved_tokenizer

if TYPE_CHECKING:
    from torch import Tensor

_ITERATION_FOLDER = re.compile(r"iter_\d+")
_REMAINS = {format.OPTIMIZER_FOLDER, format.TOKENIZER_FOLDER, format.ROLLING_MARK}
Source = TypeVar("Source")


class Checkpoint(ModelSource):
    progress: Progress

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self.description = str(path)
        self.manifest = format.read_manifest(self.path)
        self.config = self.manifest.config
        self.names = list(self.manifest.shapes)
        self.progress = self.manifest.progress
        self.optimizer = self.manifest.optimizer
        model_options = options_of(ModelConfig)
        self.model_config = build(
            ModelConfig, {name: v for name, v in self.config.items() if name in model_options}
        )

    def weight(self, name: str) -> "Tensor":
        return self._read(name, format.file_of(name))

    def weights(self) -> dict[str, "Tensor"]:
        return {name: self.weight(name) for name in self.names}

    def optimizer_tensor(self, name: str, key: str) -> "Tensor":
        return self._read(name, format.file_of(name, key))

    def tokenizer(self) -> Tokenizer | None:

        prefix = format.TOKENIZER_FOLDER + "/"
        files = [file for file in self.manifest.files if file.startswith(prefix)]
        self.verify(files)
        return open_saved_tokenizer(self.path / format.TOKENIZER_FOLDER) if files else None

    def hub_details(self) -> HubDetails:
        return self.manifest.hub_details

    def files(self, *, with_optimizer: bool = True) -> list[str]:
        return [f for f in self.manifest.files if with_optimizer or not f.startswith("optimizer/")]

    def verify(self, files: Iterable[str] | None = None) -> None:
        """Compare these files, by default all, with their checksums."""
        for file in self.manifest.files if files is None else files:
            expected = self.manifest.files[file]
            if not (self.path / file).is_file():
                raise DamagedCheckpoint(self.path, f"{file} is missing")
            found = format.describe_file(self.path / file)
            if found["bytes"] != expected["bytes"]:
                reason = f"{file} has {found['bytes']:,} of {expected['bytes']:,} bytes"
                raise DamagedCheckpoint(self.path, reason)
            if found != expected:
                raise DamagedCheckpoint(self.path, f"{file} does not match its checksum")

    def _read(self, name: str, file: str) -> "Tensor":
        try:
            with safe_open(self.path / file, framework="pt") as tensors:
                return tensors.get_tensor(name)
        except (SafetensorError, FileNotFoundError) as error:
            raise DamagedCheckpoint(self.path, f"{file} cannot be read ({error})") from None


def is_ours(folder: Path) -> bool:
    """Complete or damaged. Megatron's folders have the same names, and other contents."""
    if (folder / format.MANIFEST).exists() or (folder / format.WEIGHTS_FOLDER).is_dir():
        return True
    if not _ITERATION_FOLDER.fullmatch(folder.name):
        return False
    if not folder.is_dir():  # It may have been moved to a disk that is gone.
        return folder.is_symlink() and not folder.exists()
    left = {path.name for path in folder.glob("[!.]*")}  # by a deletion that was cut short
    return bool(left) and left <= _REMAINS


def iteration_folders(run_folder: Path) -> dict[int, Path]:
    """Every iter_ folder, ours or not, oldest first."""
    named = (p for p in run_folder.glob("iter_*") if _ITERATION_FOLDER.fullmatch(p.name))
    return dict(sorted((int(path.name[5:]), path) for path in named))


def checkpoint_folders(run_folder: Path) -> dict[int, Path]:
    return {step: path for step, path in iteration_folders(run_folder).items() if is_ours(path)}


def find_checkpoint(path: Path, tag: str | None = None) -> Checkpoint | None:
    """The checkpoint at `path`; or in that run folder the one that `tag` names, or the newest."""
    path = Path(path)
    if tag is not None:
        name = format.folder_name(int(tag)) if str(tag).isdecimal() else tag
        if is_ours(path):  # The tag then has to name this very checkpoint.
            found = Checkpoint(path)
            names = (path.resolve().name, format.folder_name(found.progress.iteration))
            return found if name in names else None
        path /= name
    elif folders := checkpoint_folders(path):
        path = folders[max(folders)]
    return Checkpoint(path) if is_ours(path) else None


def write_checkpoint(
    source: ModelSource,
    run_folder: Path,
    tokenizer: Tokenizer | None,
    hub_details: HubDetails | None = None,
) -> Path:
    """Store any source in our format, with one file's tensors in memory at a time.

    `hub_details` replaces the source's.
    """
    details = source.hub_details() if hub_details is None else hub_details
    if isinstance(source, Checkpoint):
        manifest = dataclasses.replace(source.manifest, hub_details=details)
    else:
        specs = tensor_specs(source.model_config)
        manifest = Manifest(
            config=flatten(source.model_config),
            progress=source.progress or Progress(),
            shapes={name: list(spec.shape) for name, spec in specs.items()},
            optimizer=source.optimizer,
            hub_details=details,
        )
    keys = source.optimizer.tensor_keys if source.optimizer else {}
    with CheckpointDraft.begin(run_folder, manifest.progress.iteration) as draft:
        files = draft.write_tokenizer(tokenizer)
        for (file, key), names in format.plan_files(manifest.shapes, keys).items():
            tensors = {
                name: source.weight(name) if key is None else source.optimizer_tensor(name, key)
                for name in names
            }
            files |= draft.write_tensors(file, tensors)
        return draft.commit(dataclasses.replace(manifest, files=files))


@contextmanager
def pinned(source: Source) -> Iterator[Source]:
    """A live run may prune its checkpoint at any moment, so that is read through hard links."""
    if not isinstance(source, Checkpoint):
        yield source
        return
    with ExitStack() as stack:
        view = copy.copy(source)
        try:
            view.path = stack.enter_context(scratch_directory(source.path))
            for name in source.manifest.files:
                (view.path / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(source.path / name, view.path / name)
        except OSError:  # Such as in another user's run, which is then read in place.
            view = source
        try:
            yield view
        except (DamagedCheckpoint, FileNotFoundError) as error:
            if view is source and not source.path.exists():
                raise UserError(
                    f"The run pruned {source.path} while it was read, and its folder cannot be "
                    "written to hold the checkpoint. Run the command again, on the newest one."
                ) from None
            if isinstance(error, DamagedCheckpoint):
                raise DamagedCheckpoint(source.path, error.reason) from None
            raise
