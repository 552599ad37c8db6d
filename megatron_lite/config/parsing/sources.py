"""The options that a command line or a YAML file gives, and how one source overrides another."""

import dataclasses
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_lite.config import architecture, experts, pipeline_split
from megatron_lite.config.checks import EXCLUSIVE
from megatron_lite.config.megatron import flags as megatron_flags
from megatron_lite.config.megatron.spellings import Spellings, translate
from megatron_lite.config.options import Option, flag, opposite, option, options_by_spelling
from megatron_lite.config.parsing.flags import parse_flags, with_dashes
from megatron_lite.config.parsing.paths import expand_home
from megatron_lite.config.parsing.yaml_file import YamlSetting, read_settings
from megatron_lite.config.sections.batch import LENGTHS
from megatron_lite.config.sections.data import TRAINING_SOURCES
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.runtime.errors import Problems, UserError, suggest

# Setting one option of a group drops what the sources beneath set of it, so that `--epochs 1`
# replaces a preset's train_iters.
_ALTERNATIVES = (
    *EXCLUSIVE,
    *pipeline_split.ALTERNATIVES,
    LENGTHS,
    TRAINING_SOURCES,
    ("global_batch_size", "step_batch_size_schedule"),
)
# Turning a block off drops its options from the sources beneath, so that `--num-experts 1` makes a
# preset's model dense.
_BLOCK_OPTIONS = architecture.NEEDS | experts.NEEDS
_BLOCK_OPTIONS["num_experts"] += ("expert_model_parallel_size",)
# How a run got going. A --load of that run's own checkpoints does not do it over again.
_HOW_IT_STARTED = ("finetune", "no_load_optim", "load_tag", "override_opt_param_scheduler")
_NESTEROV = "--muon-nesterov"
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class CommandOptions:
    """Sources of options, and the dry run."""

    preset: str | None = option(None, "Start from these settings.")
    config: str | None = option(None, "YAML file of options, which wins over the preset.")
    deepspeed_config: str | None = option(
        None, "DeepSpeed JSON file; it must agree with the flags."
    )
    dry_run: bool = option(False, "Check everything, print the plan, and train nothing.")
    json: bool = option(False, "Print the plan as one line of JSON.")
    world_size: int | None = option(None, "Ranks to plan for.", minimum=1, maximum=10**7)
    gpu_type: str | None = option(None, "GPU to plan for, such as h100; lists layouts that fit.")


@dataclass(frozen=True)
class TrainCommand:
    """Pretrain, continue or fine-tune a model."""

    command: CommandOptions = field(default_factory=CommandOptions)
    run: TrainConfig = field(default_factory=TrainConfig)
    spellings: Spellings = field(default_factory=Spellings)  # type: ignore[valid-type]


@dataclass
class OptionSource:
    values: dict[str, Any] = field(default_factory=dict)  # typed options of TrainCommand
    unimplemented: dict[str, list[str]] = field(default_factory=dict)  # Megatron's, with its words
    typed: set[str] = field(default_factory=set)  # the names in it, as they were spelled
    is_stored: bool = False  # whether a run wrote it, as its config.yaml
    literal_save: str | None = None  # --save before ~ is expanded
    stages: list["OptionSource"] = field(default_factory=list)  # of a recipe
    name: Any = None  # of a stage, as it was written

    def over(self, beneath: "OptionSource") -> "OptionSource":
        values = translate(self.values, beneath.values)
        chosen = {name for name, value in values.items() if value or type(value) in (int, float)}
        replaced = {name for group in _ALTERNATIVES if chosen.intersection(group) for name in group}
        for block, names in _BLOCK_OPTIONS.items():
            off = (getattr(ModelConfig, block), None, 0)
            if block in values and values[block] in off and beneath.values.get(block) not in off:
                replaced.update(names)
        if _loads_run_of(values, beneath):
            replaced.update(_HOW_IT_STARTED)
        kept = {name: value for name, value in beneath.values.items() if name not in replaced}
        return OptionSource(kept | values, is_stored=self.is_stored)


def _loads_run_of(values: dict[str, Any], beneath: OptionSource) -> bool:
    load, save = values.get("load"), beneath.values.get("save")
    has_started = beneath.is_stored or any(
        map(beneath.values.get, ("load", "hf_model", "hf_config"))
    )
    if not (load and save and has_started):
        return False
    return Path(os.path.realpath(load)).is_relative_to(os.path.realpath(save))


def flag_source(argv: Sequence[str], command: str, problems: Problems) -> OptionSource:
    source, options = OptionSource(), options_by_spelling(TrainCommand)
    ours: list[str] = []
    words = ours
    for word in _without_nesterov_value(list(_without_profile_value(argv)), problems):
        if not re.match(r"--[A-Za-z]", word):
            words.append(word)
            continue
        typed, equals, value = word.partition("=")
        name = typed[2:].replace("-", "_")
        source.typed.add(name)
        undone = options.get(opposite(name))
        if name in options or (undone and undone.kind is bool):
            # argparse would take `--x=a b` for one value and a stray word.
            is_list = equals and name in options and options[name].is_list
            ours += [typed, value] if is_list else [word]
            words = ours
            continue
        words = [value] if equals else []
        if megatron_flags.is_unimplemented(name):
            source.unimplemented[name] = words
        elif name != "local_rank":  # Launchers pass it, and set the variable too.
            # A flag that acts comes before one that is only accepted.
            hints = (suggest(flag(name), map(flag, k)) for k in (options, megatron_flags.ACCEPTED))
            problems.add(f"Unknown flag {typed}.{next(filter(None, hints), '')}")
    with problems.collect():
        source.values = parse_flags(TrainCommand, ours, command)
    return _with_home_expanded(source)


def _without_profile_value(argv: Sequence[str]) -> Iterator[str]:
    """--profile is a switch for NVIDIA. For the fork it takes the name of the torch profiler."""
    for before, word in itertools.pairwise(["", *argv]):
        if word in ("--profile=pt", "--profile=pt-full"):
            yield from ("--profile", "--use-pytorch-profiler")
        elif before == "--profile" and word in ("pt", "pt-full"):
            yield "--use-pytorch-profiler"
        else:
            yield word


def _without_nesterov_value(argv: Sequence[str], problems: Problems) -> Iterator[str]:
    """--muon-nesterov is a switch for NVIDIA. For the fork it takes a word, and any means true."""
    for before, word in itertools.pairwise(["", *argv]):
        typed, equals, value = with_dashes(word).partition("=")
        if equals and typed == _NESTEROV:
            yield typed
        elif with_dashes(before) == _NESTEROV and not word.startswith("-"):
            value = word
        else:
            yield word
            continue
        if value.lower() not in ("true", "1"):
            problems.add(
                f"{_NESTEROV} {value} is unclear: Megatron-DeepSpeed takes any word for true. "
                f"Pass {_NESTEROV} alone, or --no-muon-nesterov."
            )


def _with_home_expanded(source: OptionSource) -> OptionSource:
    source.literal_save = source.values.get("save")
    source.values = expand_home(source.values)
    return source


def yaml_source(path: Path, problems: Problems) -> OptionSource:
    sections = [part.name for part in dataclasses.fields(TrainConfig)]
    return _source_of(read_settings(path, sections), problems)


def _source_of(
    settings: Sequence[YamlSetting], problems: Problems, *, is_stage: bool = False
) -> OptionSource:
    source, options = OptionSource(), options_by_spelling(TrainCommand)
    places: dict[str, str] = {}
    source.name = next((each.value for each in settings if is_stage and each.name == "name"), None)
    label = f"Stage {source.name}: " if source.name else ""
    for setting in settings:
        found = options.get(setting.name)
        name = found.name if found else setting.name
        try:
            if name in places:
                raise UserError(f"{name} is set again, after {places[name]}. Keep one.")
            if name == "config":
                raise UserError("one config file cannot name another; it can name a preset.")
            if name == "format_version" and not is_stage:
                source.is_stored = True
            elif name == "stages" and not is_stage:
                source.stages = [_source_of(at, problems, is_stage=True) for at in setting.stages]
            elif name == "name" and is_stage:
                pass
            elif found:
                source.values[name] = _convert(found, setting)
            elif megatron_flags.is_unimplemented(name):
                truth = _TRUTHS.get(str(setting.value).lower())
                words = setting.value if isinstance(setting.value, list) else [setting.value]
                if truth is not False and words not in ([], [None]):
                    source.unimplemented[name] = [] if truth else [*map(str, words)]
            else:
                known = [*options, *megatron_flags.ACCEPTED, "name" if is_stage else "stages"]
                raise UserError(f"unknown key {name}.{suggest(name, known)}")
        except UserError as error:
            problems.add(f"{label}{setting.place}: {error}")
        places[name] = setting.place
        value = source.values.get(name, source.unimplemented.get(name))
        if value is not None and value is not False:
            source.typed.add(setting.name)
    if source.is_stored:
        source.typed.clear()
    return _with_home_expanded(source)


def _convert(found: Option, setting: YamlSetting) -> Any:
    value: Any = setting.value
    if found.kind is bool:
        value = _TRUTHS.get(str(value).lower(), value)
    elif found.name in ("split", "window_size") and isinstance(value, list):
        value = ",".join(value)
    elif found.name.endswith("_freq") and isinstance(value, list):  # a pattern of layers
        value = f"[{','.join(map(str, value))}]"
    elif found.is_list and isinstance(value, str):
        # Words on one line, as on the command line. Other lists hold paths, which may have spaces.
        if found.kind is not str:
            value = value.split()
        elif found.name.endswith("data_path") and re.match(r"[\d.eE+-]+\s", value):
            try:
                value = shlex.split(value)
            except ValueError:
                raise UserError(
                    f"{found.name} has an unclosed quote. Write it as a list."
                ) from None
    return found.convert(value)
