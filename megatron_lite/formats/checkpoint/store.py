"""Opening, finding, checking and holding our checkpoints."""

import copy
import dataclasses
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from megatron_lite.config.options import build, flatten, options_of
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.formats.checkpoint import format
from megatron_lite.formats.checkpoint.format import DamagedCheckpoint, Manifest
from megatron_lite.formats.checkpoint.index import Run
from megatron_lite.formats.checkpoint.reader import TensorReader
from megatron_lite.formats.checkpoint.writer import CheckpointDraft, Part
from megatron_lite.formats.recipe_file import read_stages
from megatron_lite.formats.source import HubDetails, ModelSource, Progress
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.runtime.atomic import scratch_directory
from megatron_lite.runtime.boxes import Box, full_box
from megatron_lite.runtime.errors import UserError, listed
from megatron_lite.runtime.progress import with_progress
from megatron_lite.tokenizer import Tokenizer, open_saved_tokenizer

if TYPE_CHECKING:
    from torch import Tensor

_ITERATION_FOLDER = re.compile(r"iter_\d+")
_REMAINS = {format.OPTIMIZER_FOLDER, format.TOKENIZER_FOLDER, format.ROLLING_MARK, format.INDEX}
Source = TypeVar("Source")


class Checkpoint(ModelSource):
    progress: Progress

    def __init__(self, path: Path, manifest: Manifest | None = None) -> None:
        self.path = Path(path)
        self.description = str(path)
        self.manifest = manifest or format.read_manifest(self.path)
        self.tensors = TensorReader(self.path, self.manifest)
        self.config = self.manifest.config
        self.names = list(self.manifest.shapes)
        self.progress = self.manifest.progress
        self.optimizer = self.manifest.optimizer
        model_options = options_of(ModelConfig)
        self.model_config = build(
            ModelConfig, {name: v for name, v in self.config.items() if name in model_options}
        )

    def fetch(self) -> None:
        """Its files are here, and are checked as they are read."""

    def weight(self, name: str) -> "Tensor":
        return self.tensors.unsharded(name, None)

    def weights(self) -> dict[str, "Tensor"]:
        return {name: self.weight(name) for name in self.names}

    def optimizer_tensor(self, name: str, key: str) -> "Tensor":
        return self.tensors.unsharded(name, key)

    def read(self, name: str, box: Box, key: str | None = None) -> "Tensor":
        return self.tensors.box(name, key, box)

    def read_from(self, path: Path) -> None:
        """Another folder with the same files."""
        self.path, self.tensors = path, TensorReader(path, self.manifest)

    def tokenizer(self) -> Tokenizer | None:
        prefix = format.TOKENIZER_FOLDER + "/"
        files = [file for file in self.manifest.files if file.startswith(prefix)]
        self.verify(files)
        return open_saved_tokenizer(self.path / format.TOKENIZER_FOLDER) if files else None

    def hub_details(self) -> HubDetails:
        return self.manifest.hub_details

    def files(self, *, with_optimizer: bool = True) -> list[str]:
        return [f for f in self.manifest.files if with_optimizer or not f.startswith("optimizer/")]

    def verify(self, files: Iterable[str] | None = None, *, sizes_only: bool = False) -> None:
        """Compare these files, by default all, with their checksums."""
        known = self.manifest.files
        chosen = list(known if files is None else files)
        for file in with_progress(chosen, "Verifying the checkpoint", lambda f: known[f]["bytes"]):
            path, expected = self.path / file, known[file]
            if not path.is_file():
                raise DamagedCheckpoint(self.path, f"{file} is missing")
            if (size := path.stat().st_size) != expected["bytes"]:
                reason = f"{file} has {size:,} of {expected['bytes']:,} bytes"
                raise DamagedCheckpoint(self.path, reason)
            if not sizes_only and format.describe_file(path) != expected:
                raise DamagedCheckpoint(self.path, f"{file} does not match its checksum")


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


def stage_folders(folder: Path) -> list[Path]:
    """Of a recipe's folder: those of its stages that hold a checkpoint, in order."""
    return [folder / name for name in read_stages(folder) if checkpoint_folders(folder / name)]


def stage_with(folder: Path, tag: str | None = None) -> Path:
    """Of a recipe's folder, the stage that has this checkpoint or the newest. Else the folder."""
    stages = stage_folders(folder)
    if stages and tag is not None:
        name = _name_of(tag)
        having = [stage for stage in stages if is_ours(stage / name)]
        if len(having) != 1:
            raise UserError(
                f"{folder} has {'several checkpoints' if having else 'no checkpoint'} {name}. Name "
                f"the folder of one of its stages: {listed(having or stages)}."
            )
        return having[0]
    return stages[-1] if stages else folder


def _name_of(tag: str) -> str:
    return format.folder_name(int(tag)) if str(tag).isdecimal() else tag


def find_checkpoint(path: Path, tag: str | None = None) -> Checkpoint | None:
    """The checkpoint at `path`; or in that run folder the one that `tag` names, or the newest."""
    path = stage_with(Path(path), tag)
    if tag is not None:
        name = _name_of(tag)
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
    """Store any source in our format, with no more in memory than its largest tensor takes.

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
    scalars = source.optimizer.scalars if source.optimizer else {}

    def values(names: list[str]) -> Iterator[tuple[str | None, dict[str, "Tensor"]]]:
        yield None, {name: source.weight(name).reshape(-1) for name in names}
        for key in dict.fromkeys(key for name in names for key in keys.get(name, ())):
            having = [name for name in names if key in keys.get(name, ())]
            yield key, {name: source.optimizer_tensor(name, key).reshape(-1) for name in having}

    groups = _in_groups(sizes := {name: math.prod(s) for name, s in manifest.shapes.items()})
    with CheckpointDraft.begin(run_folder, manifest.progress.iteration) as draft:
        for number, names in enumerate(groups):
            shapes = {name: manifest.shapes[name] for name in names}
            runs = {
                name: Run(full_box(shapes[name]), 0, sizes[name]) for name in names if sizes[name]
            }
            own_keys = {name: keys.get(name, []) for name in names}
            draft.write_part(Part(number, runs, shapes, own_keys, scalars), values(list(runs)))
        files = draft.write_tokenizer(tokenizer)
        return draft.commit(dataclasses.replace(manifest, files=files), len(groups))


def _in_groups(sizes: dict[str, int]) -> list[list[str]]:
    """Consecutive tensors that together are no larger than the largest one."""
    groups: list[list[str]] = []
    largest, room = max(sizes.values()), -1
    for name, size in sizes.items():
        if size > room:
            groups.append([])
            room = largest
        groups[-1].append(name)
        room -= size
    return groups


@contextmanager
def pinned(source: Source) -> Iterator[Source]:
    """A live run may prune its checkpoint at any moment, so that is read through hard links."""
    if not isinstance(source, Checkpoint):
        yield source
        return
    with ExitStack() as stack:
        view = copy.copy(source)
        try:
            view.read_from(stack.enter_context(scratch_directory(source.path)))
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
            if isinstance(error, DamagedCheckpoint) and error.path == view.path:
                raise DamagedCheckpoint(source.path, error.reason) from None
            raise
