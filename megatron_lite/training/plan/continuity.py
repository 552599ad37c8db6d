"""What may change when a run goes on from a checkpoint, and what makes it another run."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_lite.config.options import convert_values, flag, flatten, options_of, shown
from megatron_lite.config.parsing.stored import is_same_path, recorded_options, with_defaults
from megatron_lite.config.sections.checkpoint import ExitConfig
from megatron_lite.config.sections.data import DataConfig
from megatron_lite.config.sections.finetune import FinetuneConfig
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.sections.optimizer import OptimizerConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.blend.dataset_config import without_suffix
from megatron_lite.data.blend.split import Split
from megatron_lite.formats.checkpoint.format import MANIFEST
from megatron_lite.formats.checkpoint.store import Checkpoint, is_ours, iteration_folders
from megatron_lite.formats.launches_file import UNFINISHED, rollbacks
from megatron_lite.formats.megatron.source import MegatronSource, find_megatron
from megatron_lite.formats.output_record import WEIGHT_FILES
from megatron_lite.formats.recipe_file import read_stages
from megatron_lite.runtime.errors import Problems, listed
from megatron_lite.training.plan.start import Start, load_for_changes, shares_state

logger = logging.getLogger(__name__)

_ORIGIN = ("load", "load_tag", "hf_model", "hf_config", "finetune")
_PLACES = ("load", "hf_model", "hf_config")
_BATCH = (
    "seed",
    "seq_length",
    "global_batch_size",
    "rampup_batch_size",
    "step_batch_size_schedule",
)
_HARMLESS = (
    "make_vocab_size_divisible_by",
    "data_cache_path",
    "max_skipped_steps",
    "skip_grad_spike",
    "accept_changed_data",
    "exclude_documents",
    "plain_text",
    "template_may_drop",
)
# With other values than these a command describes another experiment.
_DEFINING = frozenset(
    name
    for section in (ModelConfig, DataConfig, OptimizerConfig, FinetuneConfig)
    for name in (*options_of(section), *_BATCH)
    if name not in _HARMLESS
)
_ADAPTER_SHAPE = ("lora_rank", "lora_alpha", "lora_target_modules")


def changed_options(saved: dict[str, Any], config: TrainConfig) -> dict[str, str]:
    saved = with_defaults(saved)
    return {
        name: f"{flag(name)} {shown(saved[name])} -> {shown(value)}"
        for name, value in flatten(config).items()
        if saved.get(name, value) != value and name not in options_of(ExitConfig)
    }


def check_continuity(start: Start, config: TrainConfig) -> None:
    """Refuse what cannot work or would overwrite another run, and log the changes that remain."""
    problems = Problems()
    source = start.source
    changes: dict[str, str] = {}
    if isinstance(source, Checkpoint):  # Its backend knows the model options that 0.1.0 lacked.
        changes = changed_options(flatten(source.model_config) | source.config, config)
    if start.is_own:
        assert isinstance(source, Checkpoint)
        _check_same_run(source, start, config, changes, problems)
    elif config.checkpoint.save:
        check_new_folder(Path(config.checkpoint.save), problems)
        _check_foreign_checkpoints(Path(config.checkpoint.save), start, problems)
    if isinstance(source, Checkpoint):
        for name in sorted(changes.keys() & _ADAPTER_SHAPE):
            problems.add(
                f"{source.path} cannot go on with {changes[name]}. Keep that flag as it was, or "
                "convert the checkpoint with --to hf and pass the result as --hf-model."
            )
    if isinstance(source, MegatronSource) and start.continues:
        _check_megatrons_split(source, config.data, problems)
    if source and start.progress.iteration and start.progress.is_average_of_runs:
        problems.add(
            f"{source.description} is an average of several runs, so it has no step and no place "
            "in the data to go on from. Pass --finetune to start a new run from its weights."
        )
    elif start.with_optimizer:
        _check_optimizer(start, config.optimizer.optimizer, problems)
    problems.raise_if_any()

    if start.progress.iteration and start.progress.data is None:
        logger.warning(
            "The data order is not carried over: ours differs from Megatron's, so reading starts "
            "afresh and samples that the run has seen may come again."
        )
    unsaid = (*_ORIGIN, "save", "export_hf")  # The last is worked out where it is not given.
    changes = {name: change for name, change in changes.items() if name not in unsaid}
    if start.progress.stage and not start.stage and start.progress.origin[0]:
        logger.info(
            "The run goes on with stage %s, so its length counts from step %d.",
            start.progress.stage.name,
            start.progress.origin[0],
        )
    if start.continues and changes and (start.is_own or not start.stage):
        level = logging.WARNING if changes.keys() & _DEFINING else logging.INFO
        logger.log(level, "Changed since the checkpoint: %s", listed([*changes.values()], limit=20))


def _check_same_run(
    own: Checkpoint,
    start: Start,
    config: TrainConfig,
    changes: dict[str, str],
    problems: Problems,
) -> None:
    flags = config.checkpoint
    load = load_for_changes(start, flags)
    asked_for = load is None
    if start.stage and not start.stage.is_first:  # It loads the stage before, wherever that lies.
        changes = {name: change for name, change in changes.items() if name != "load"}
    folder, step = own.path.parent, own.progress.iteration
    if any(each["step"] == step or each["outcome"] == UNFINISHED for each in rollbacks(folder)):
        # What the run's latest launch was allowed to change, the same command may change again.
        latest, now = recorded_options(folder), convert_values(TrainConfig, flatten(config))
        changes = {name: text for name, text in changes.items() if latest.get(name) != now[name]}
    differences = [
        changes[name]
        for name in _ORIGIN
        if name in changes
        and getattr(flags, name)
        and not (name.startswith("load") and asked_for)
        and not (name in _PLACES and is_same_path(own.config[name], vars(flags)[name]))
    ]
    advice = "Choose another --save."
    if not asked_for and not differences:
        differences = [change for name, change in changes.items() if name in _DEFINING]
        advice += f" To go on with that run and these changes, pass --load {load}."
    if differences:
        problems.add(
            f"--save {flags.save} holds another run, at step {own.progress.iteration}: "
            f"{listed(differences)}. {advice}"
        )


def check_new_folder(save: Path, problems: Problems) -> None:
    """Checkpoints in a model's folder would be read in its place by every later command."""
    if save.is_file():
        problems.add(f"--save {save} is a file. Name a folder for the run.")
    elif read_stages(save):
        problems.add(f"--save {save} is a recipe's. Pass it as --config, or choose another --save.")
    elif (save / MANIFEST).exists():
        problems.add(
            f"--save {save} is a checkpoint, and a run needs a folder of its own. Pass the "
            "checkpoint as --load, and choose another --save."
        )
    elif any(WEIGHT_FILES.fullmatch(path.name) for path in save.glob("*")):
        problems.add(
            f"--save {save} holds a Hugging Face model, which the run's checkpoints would hide "
            "from every later command. Choose another --save."
        )


def _check_foreign_checkpoints(save: Path, start: Start, problems: Problems) -> None:
    """Megatron's checkpoints may share the folder only with the run that continues them."""
    foreign = [step for step, path in iteration_folders(save).items() if not is_ours(path)]
    if not foreign and not find_megatron(save):
        return
    source = start.source
    origin = Path(source.description).resolve() if source and start.continues else None
    if origin is None or not origin.is_relative_to(save.resolve()):
        problems.add(
            f"--save {save} holds another run's checkpoints. Choose another --save, or continue "
            f"that run with --load {save} and no --finetune."
        )
    elif max(foreign, default=0) > start.progress.iteration:
        problems.add(
            f"--save {save} holds checkpoints after step {start.progress.iteration}, whose names "
            "this run would need. Choose another --save."
        )


def _check_megatrons_split(source: MegatronSource, data: DataConfig, problems: Problems) -> None:
    """Its checkpoint knows its data by name only, and files keep their names when they move."""

    def names(values: Mapping[str, Any]) -> set[str]:
        words = [*(values.get("data_path") or ()), values.get("data_file_list") or ""]
        found = {Path(without_suffix(str(word))).name for word in words}
        return {name for name in found if not re.fullmatch(r"[\d.eE+-]*", name)}  # no weights

    theirs = source.args.get("split")
    if not (theirs and names(source.args) & names(flatten(data))) or data.valid_data_path:
        return
    if Split.parse(data.split).train < Split.parse(theirs).train:
        problems.add(
            f"--split {data.split} would validate on text that {source.description} was trained "
            f"on. Pass its --split {theirs.replace(' ', '')}, or other text as --valid-data-path."
        )


def _check_optimizer(start: Start, name: str, problems: Problems) -> None:
    assert start.source is not None
    saved = start.source.optimizer
    if saved is None and start.progress.iteration:
        readable = " that we can read, which is Adam's in ZeRO's files or in model_optim_rng.pt"
        problems.add(
            f"{start.source.description} has no optimizer state"
            f"{'' if isinstance(start.source, Checkpoint) else readable}. Pass --no-load-optim to "
            "go on from its step with a new optimizer and a new warm-up, or --finetune with "
            "another --save to count from step 0."
        )
    elif saved is not None and not shares_state(saved.name, name):
        problems.add(
            f"{start.source.description} has the state of --optimizer {saved.name}, which {name} "
            "cannot use. Keep that optimizer, or pass --no-load-optim."
        )
