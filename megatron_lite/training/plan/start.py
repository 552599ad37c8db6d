"""Where a run starts: its own newest checkpoint, --load, --hf-model, or new weights."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from megatron_lite.backends.choice import backend_for, open_hf_model
from megatron_lite.backends.interface import Backend
from megatron_lite.backends.native.backend import NativeBackend
from megatron_lite.config.parsing.stored import is_same_path
from megatron_lite.config.request import Stage
from megatron_lite.config.sections.checkpoint import CheckpointConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.formats.checkpoint.format import DamagedCheckpoint, folder_name
from megatron_lite.formats.checkpoint.housekeeping import DAMAGED_SUFFIX
from megatron_lite.formats.checkpoint.store import Checkpoint, checkpoint_folders, stage_with
from megatron_lite.formats.hf.architecture import HfArchitecture
from megatron_lite.formats.megatron.source import find_megatron
from megatron_lite.formats.source import ModelSource, Progress
from megatron_lite.formats.sources import open_source
from megatron_lite.runtime.errors import UserError, listed
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.training.run_files import LR_STATE_FILE

logger = logging.getLogger(__name__)

_SAME_STATE = {"adam", "adamw", "adamw8bit"}


@dataclass(frozen=True)
class Start:
    source: ModelSource | None = None  # None: random weights
    progress: Progress = field(default_factory=Progress)
    continues: bool = False  # whether the source's step and data position are kept
    with_optimizer: bool = False
    is_own: bool = False  # whether the source is the newest complete checkpoint in --save
    damaged: Mapping[Path, str] = field(default_factory=dict)  # newer ones, and what ails each
    architecture: HfArchitecture | None = None  # of random weights, if the flags do not give it
    stage: Stage | None = None
    prepared: Backend | None = None  # the backend of the run, once its options are known

    @cached_property
    def backend(self) -> Backend:
        if self.prepared is not None:
            return self.prepared
        if self.architecture is not None:
            return NativeBackend(None, details=self.architecture.hub_details())
        return backend_for(self.source)


def choose_start(
    config: TrainConfig,
    tokenizer: Tokenizer | None,
    known_damaged: Mapping[Path, str],
    planned: Checkpoint | None = None,
) -> Start:
    """`planned` stands in for --load, where that is a stage which has yet to run."""
    flags = config.checkpoint
    damaged = dict(known_damaged)
    if flags.save and (own := _newest_complete(Path(flags.save), damaged)):
        return dataclasses.replace(_resuming(own, config), is_own=True, damaged=damaged)
    if flags.save:
        _refuse_if_checkpoints_were_lost(Path(flags.save), damaged)

    if flags.load and (source := planned or _open_load(flags, tokenizer, damaged)):
        if flags.finetune or source.progress is None:
            return Start(source, damaged=damaged)
        return dataclasses.replace(_continuing(source, flags.no_load_optim), damaged=damaged)
    if flags.hf_model:
        return Start(open_hf_model(flags.hf_model, config))
    if flags.finetune:
        raise UserError("--finetune needs weights to start from. Pass --load or --hf-model.")
    if flags.hf_config:
        own_tokenizer = not config.tokenizer.names_a_tokenizer
        return Start(architecture=HfArchitecture(flags.hf_config, with_tokenizer=own_tokenizer))
    return Start()


def shares_state(saved: str, optimizer: str) -> bool:
    return saved == optimizer or {saved, optimizer} <= _SAME_STATE


def loads_own_folder(flags: CheckpointConfig, own: Checkpoint) -> bool:
    """Whether --load asks in so many words for the checkpoint that --save would resume."""
    tags = (None, own.path.name, str(own.progress.iteration))
    in_folder = is_same_path(flags.load, flags.save) and flags.load_tag in tags
    return in_folder or is_same_path(flags.load, own.path)


def load_for_changes(start: Start, flags: CheckpointConfig) -> str | None:
    """The --load that would let a resumed run change, or None if the command has it."""
    assert isinstance(start.source, Checkpoint)
    if start.stage:
        return None if start.stage.may_change else start.stage.folder
    return None if loads_own_folder(flags, start.source) else flags.save


def _resuming(own: Checkpoint, config: TrainConfig) -> Start:
    """--no-load-optim applies once, although a requeued job's command goes on carrying it."""
    flags, earlier = config.checkpoint, own.config
    if not (flags.no_load_optim and loads_own_folder(flags, own)):  # It spoke of another --load.
        return _continuing(own, afresh=False)
    optimizer = config.optimizer.optimizer
    is_asked_anew = (
        not earlier.get("no_load_optim")
        or flags.load_tag is not None
        or is_same_path(flags.load, own.path)
        or not shares_state(earlier["optimizer"], optimizer)
    )
    if is_asked_anew:
        return _continuing(own, afresh=True)
    logger.info(
        "--no-load-optim was applied by an earlier launch, so the run goes on where it stood. To "
        "apply it again, add --load-tag %s.",
        own.path.name,
    )
    return dataclasses.replace(_continuing(own, False), with_optimizer=own.optimizer is not None)


def _continuing(source: ModelSource, afresh: bool) -> Start:
    progress = source.progress or Progress()
    if afresh:
        progress = dataclasses.replace(
            progress, schedule_samples=0, schedule=None, loss_scaler=None, recent_grad_norms=()
        )
    return Start(source, progress, continues=True, with_optimizer=not afresh)


def _newest_complete(folder: Path, damaged: dict[Path, str]) -> Checkpoint | None:
    for path in reversed(checkpoint_folders(folder).values()):
        if path not in damaged:
            try:
                checkpoint = Checkpoint(path)
                checkpoint.tokenizer()
                if path.name != (proper := folder_name(checkpoint.progress.iteration)):
                    raise UserError(f"{path} holds another step than it says. Rename it {proper}.")
                return checkpoint
            except DamagedCheckpoint as error:
                damaged[path] = error.reason
    return None


def _refuse_if_checkpoints_were_lost(save: Path, damaged: Mapping[Path, str]) -> None:
    advice = "Restore a checkpoint, or choose another --save to start again."
    if here := {path: reason for path, reason in damaged.items() if path.parent == save}:
        reasons = listed([f"{path.name}: {reason}" for path, reason in here.items()])
        raise UserError(f"Every checkpoint in {save} is damaged ({reasons}). {advice}")
    saved_before = (save / LR_STATE_FILE).exists() and not find_megatron(save)
    if saved_before or any(save.glob(f"iter_*{DAMAGED_SUFFIX}*")):
        raise UserError(f"{save} holds a run whose checkpoints are gone. {advice}")


def _open_load(
    flags: CheckpointConfig, tokenizer: Tokenizer | None, damaged: dict[Path, str]
) -> ModelSource | None:
    load = stage_with(Path(flags.load or ""), flags.load_tag)
    if flags.load_tag is None and checkpoint_folders(load):
        if found := _newest_complete(load, damaged):
            return found
        raise DamagedCheckpoint(*next(iter(damaged.items())))
    first_launch = is_same_path(load, flags.save) and not find_megatron(load)
    if first_launch and not (flags.exit_on_missing_checkpoint or flags.load_tag):
        return None
    if not load.exists():
        raise UserError(
            f"--load {load} does not exist. Correct it, or leave it out to start from scratch."
        )
    source = open_source(
        str(load), tag=flags.load_tag, tokenizer=tokenizer, training_state=not flags.finetune
    )
    if isinstance(source, Checkpoint) and source.path in damaged:
        raise DamagedCheckpoint(source.path, damaged[source.path])
    return source
