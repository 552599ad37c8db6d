"""From a YAML file with `stages` to one request for each stage."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from megatron_lite.config.megatron.spellings import translate
from megatron_lite.config.options import flag, options_of
from megatron_lite.config.parsing.load import read_sources, request_from
from megatron_lite.config.parsing.sources import CommandOptions, OptionSource
from megatron_lite.config.parsing.stored import is_same_path
from megatron_lite.config.request import Stage, TrainRequest
from megatron_lite.config.sections.data import TRAINING_SOURCES, DataConfig
from megatron_lite.config.sections.finetune import FinetuneConfig
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.runtime.errors import Problems, UserError, listed

Result = TypeVar("Result")
# A name is a folder, and must not be one that marks a run or a model.
STAGE_NAME = re.compile(r"(?!(iter_\d+|global_step\d+|finished|latest|hf)$)[^\W_][\w-]{0,59}", re.I)
MAX_STAGES = 100
ORIGIN = ("load", "load_tag", "exit_on_missing_checkpoint", "hf_model", "hf_config")
_OF_THE_FIRST = (*ORIGIN, "finetune", "no_load_optim")
_OF_THE_LAST = ("export_hf", "merge_lora", "push_to_hub", "public")
# What a stage that names no data takes from the one before it.
_WITH_THE_DATA = {
    *options_of(DataConfig),
    *(name for name in options_of(FinetuneConfig) if not name.startswith(("lora_", "quantize"))),
} - {"accept_changed_data", "exclude_documents"}
_SHARED_ONLY = {
    *("save", *ORIGIN, "pretrained_checkpoint", "ckpt_step"),
    *options_of(CommandOptions),
} - {"deepspeed_config"}


def read_requests(argv: Sequence[str], command: str = "train") -> list[TrainRequest]:
    """Those of a recipe's stages, or the one of a run that has none."""
    flags, file, problems = read_sources(argv, command)
    if not file.stages:
        return [request_from(flags, file, problems, command)]
    stages = _by_name(file.stages, problems)
    if not (folder := flags.values.get("save") or file.values.get("save")):
        problems.add("A recipe needs a folder for its stages. Add `save: FOLDER`, or pass --save.")
    problems.raise_if_any()
    # --load with the recipe's own folder lets the running stage change. It is no new start.
    may_change = is_same_path((file.values | flags.values).get("load"), folder)
    for source in (flags, file):
        if is_same_path(source.values.get("load"), folder):
            del source.values["load"]
    requests = for_each_stage(
        list(stages), lambda name: request_from(flags, file, Problems(), command, stages[name])
    )
    _refuse_idle_flags(flags, requests)
    own = [
        frozenset(translate(stage.values, request.given))
        for stage, request in zip(stages.values(), requests, strict=True)
    ]
    return _linked(list(stages), requests, own, may_change)


def for_each_stage(names: Sequence[str], action: Callable[[str], Result]) -> list[Result]:
    """The results, or one error with every stage's problems. One that several have stands once."""
    results, stages_with = [], dict[str, list[str]]()
    for name in names:
        found = Problems()
        with found.collect():
            results.append(action(name))
        for message in found.messages:
            stages_with.setdefault(message, []).append(name)
    problems = Problems()
    for message, affected in stages_with.items():
        problems.add(f"Stage{'s' * (len(affected) > 1)} {listed(affected)}: {message}")
    problems.raise_if_any()
    return results


def _by_name(stages: Sequence[OptionSource], problems: Problems) -> dict[str, OptionSource]:
    if len(stages) > MAX_STAGES:
        raise UserError(f"A recipe may have {MAX_STAGES} stages, and this has {len(stages):,}.")
    found: dict[str, OptionSource] = {}
    for number, stage in enumerate(stages, 1):
        name = stage.name
        if not isinstance(name, str) or not STAGE_NAME.fullmatch(name):
            problems.add(
                f"Stage {number} needs a `name` for its folder: up to 60 letters, digits, - and _, "
                "and not hf, finished, latest or a checkpoint's name."
            )
            continue
        if name.casefold() in map(str.casefold, found):
            problems.add(f"Two stages are named {name}. Give each a name of its own.")
        for key in sorted(stage.values.keys() & _SHARED_ONLY):
            problems.add(f"Stage {name}: {key} is for the whole recipe. Move it above `stages`.")
        found[name] = stage
    return found


def _refuse_idle_flags(flags: OptionSource, requests: Sequence[TrainRequest]) -> None:
    problems = Problems()
    for name, value in translate(flags.values, requests[0].given).items():
        readers = requests[:1] if name in options_of(ModelConfig) else requests
        is_idle = all(request.given.get(name) != value for request in readers)
        if is_idle and name not in (*options_of(CommandOptions), "zero_tuning"):
            problems.add(
                f"{flag(name)} would do nothing: flags replace a recipe's shared options, and its "
                "stages have their own. Edit the stages, or drop the flag."
            )
    problems.raise_if_any()


def _linked(
    names: Sequence[str],
    requests: Sequence[TrainRequest],
    own: Sequence[frozenset[str]],
    may_change: bool,
) -> list[TrainRequest]:
    """Each stage gets its folder, and starts from that of the one before it."""
    folder = requests[0].given["save"]
    # They all run on the same ranks.
    world_size = math.lcm(*(request.world_size or 0 for request in requests)) or None
    placed: list[TrainRequest] = []
    for index, request in enumerate(requests):
        given = _own_share(request.given, names, index, own[index])
        if index and not _names_data(given):
            earlier = placed[-1].given
            given |= {key: earlier[key] for key in earlier.keys() & _WITH_THE_DATA - own[index]}
        placed.append(
            dataclasses.replace(request, given=given, inherited=frozenset(), world_size=world_size)
        )

    if _names_data(placed[-1].given) and not _names_data(placed[0].given):
        raise UserError(f"Stage {names[0]} has no data. Give it data_file_list or train_data.")
    configs = tuple(request.config() for request in placed)
    restarts = [at for at, config in enumerate(configs) if at and config.checkpoint.finetune]
    if restarts and any(
        config.batch.train_range_to_skip and "train_range_to_skip" not in keys
        for config, keys in zip(configs, own, strict=True)
    ):
        raise UserError(
            f"Stage {names[restarts[0]]} counts its steps from 0 again, so --train-range-to-skip "
            "is unclear. Write `train_range_to_skip: [FIRST, LAST]` in the stage that it is for."
        )
    linked = []
    for index, request in enumerate(placed):
        first = max((at for at in restarts if at <= index), default=0)
        stop = min((at for at in restarts if at > index), default=len(configs))
        stage = Stage(
            names[index],
            folder,
            is_first=not index,
            own=own[index],
            may_change=may_change,
            longest=max(config.batch.seq_length for config in configs),
            before=configs[first:index],
            after=configs[index + 1 : stop],
        )
        linked.append(dataclasses.replace(request, stage=stage))
    return linked


def _names_data(given: Mapping[str, Any]) -> bool:
    return any(map(given.get, TRAINING_SOURCES))


def _own_share(
    values: Mapping[str, Any], names: Sequence[str], index: int, own: frozenset[str]
) -> dict[str, Any]:
    """How the run starts is for its first stage, and what leaves it is for its last."""
    is_last, name = index == len(names) - 1, names[index]
    others = {*(_OF_THE_FIRST if index else ()), *(() if is_last else _OF_THE_LAST)} - own
    given = {key: value for key, value in values.items() if key not in others}
    given["save"] = os.path.join(values["save"], name)
    if index:
        given["load"] = os.path.join(values["save"], names[index - 1])
    if values.get("hf_model") and given.get("export_hf") is None and not given.get("push_to_hub"):
        given["export_hf"] = is_last
    for key in ("tensorboard_dir", "trace_dir", "wandb_exp_name"):
        if given.get(key) and key not in own:
            given[key] = f"{given[key]}/{name}"
    return given
