"""From the words of a `train` command line to the run that they ask for."""

import dataclasses
import importlib.util
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_lite.config.experts import foreign_flag_faults
from megatron_lite.config.megatron import flags as megatron_flags
from megatron_lite.config.megatron.flavor import read_signs, trap_warnings
from megatron_lite.config.megatron.spellings import fsdp_notices, translate
from megatron_lite.config.options import build, flag, options_of
from megatron_lite.config.parsing.ds_config import (
    ACCUMULATION,
    DeepSpeedFile,
    add_zero_tuning,
    read_ds_config,
)
from megatron_lite.config.parsing.help import format_sections, sections_of
from megatron_lite.config.parsing.paths import check_literal_home
from megatron_lite.config.parsing.sources import (
    CommandOptions,
    OptionSource,
    TrainCommand,
    flag_source,
    yaml_source,
)
from megatron_lite.config.parsing.stored import drop_destinations, parents_options
from megatron_lite.config.parsing.yaml_file import PRESETS, preset_names
from megatron_lite.config.request import TrainRequest
from megatron_lite.config.sections.parallel import zero_tuning_faults
from megatron_lite.config.train import TrainConfig
from megatron_lite.runtime.errors import Problems, UserError, counted, suggest
from megatron_lite.runtime.launch import detect_launch
from megatron_lite.runtime.output_guard import check_writable

_HELP = """\
usage: megatron-lite train [--preset NAME] [--config FILE.yaml] [flags]

Pretrain, continue or fine-tune a model. Flags win over the YAML file, and that over the preset.
A YAML file with `stages` is a recipe, which runs them in turn (docs/recipes.md).

  megatron-lite train --preset shakespeare-char --train-data plays.txt --save run
  megatron-lite train --preset llama2-7b --dry-run --world-size 64 --gpu-type h100
  megatron-lite train --hf-model HuggingFaceTB/SmolLM2-135M --train-data 'shards/*.jsonl' \\
      --seq-length 1024 --micro-batch-size 4 --lr 1e-4 --epochs 1 --save run
  deepspeed --num_gpus 8 pretrain.py --config run.yaml

{}

A switch is undone by its opposite (--no-swiglu). Megatron's other flags are accepted with a notice
where they change no result, and refused by name where they would.
`--help WORD` shows only the flags that mention WORD, such as `--help checkpoint`."""


def read_sources(argv: Sequence[str], command: str) -> tuple[OptionSource, OptionSource, Problems]:
    """The flags, the YAML file, and what is wrong with them. `--help` prints and exits."""
    _answer_help(argv)
    problems = Problems()
    flags = flag_source(argv, command, problems)
    file = OptionSource()
    if flags.values.get("config"):
        with problems.collect():
            file = yaml_source(Path(flags.values["config"]), problems)
    return flags, file, problems


def request_from(
    flags: OptionSource,
    file: OptionSource,
    problems: Problems,
    command: str,
    stage: OptionSource | None = None,
) -> TrainRequest:
    """A stage wins over the flags, then come the file, DeepSpeed's JSON and the preset."""
    stage, notices = stage or OptionSource(), []
    if file.is_stored and (dropped := drop_destinations(file, flags.values)):
        notices.append(
            f"Not taken over from the run that stored {flags.values['config']}: "
            f"{', '.join(dropped)}. To give this run its own, use the command line."
        )
    with problems.collect():
        check_literal_home(flags.literal_save or file.literal_save)
    chosen = file.values | flags.values | stage.values
    asked = build(CommandOptions, _only(CommandOptions, chosen))
    preset = OptionSource()
    with problems.collect():
        preset = _preset_source(asked.preset, problems).over(OptionSource())
    foreign = file.unimplemented | flags.unimplemented | stage.unimplemented
    accepted = megatron_flags.judge(foreign, problems)
    deepspeed = None
    with problems.collect():
        explicit = stage.over(flags.over(file.over(OptionSource())))
        if asked.deepspeed_config:
            deepspeed = read_ds_config(Path(asked.deepspeed_config), explicit.values, problems)
    is_plan = asked.dry_run or command != "train"
    for name in ("json", "world_size", "gpu_type"):
        if chosen.get(name) and not is_plan:
            problems.add(f"{flag(name)} is for --dry-run. Add that, or drop the flag.")
    for name in ("save", "tensorboard_dir", "trace_dir", "wandb_save_dir"):
        if asked.dry_run and chosen.get(name):  # A real run finds out by writing.
            with problems.collect():
                check_writable(Path(chosen[name]), flag=flag(name))
    problems.raise_if_any()

    beneath = OptionSource(deepspeed.values).over(preset) if deepspeed else preset
    values = _only(TrainConfig, stage.over(flags.over(file.over(beneath))).values)
    for fault in foreign_flag_faults(foreign, build(TrainConfig, values)):
        problems.add(fault)
    problems.raise_if_any()
    if _asks_for_plain_text(stage, flags, file):
        values["plain_text"] = True
    if deepspeed and "zero_tuning" in deepspeed.values:
        added = values["zero_tuning"] or ""
        values["zero_tuning"] = add_zero_tuning(deepspeed.values["zero_tuning"], added)
    json_keys = [*(deepspeed.accepted if deepspeed else ()), *_unread_tuning(values)]
    if accepted or json_keys:
        notices.append(megatron_flags.describe_accepted(accepted, json_keys))
    if values.get("zero_stage") == 0:
        notices.append("ZeRO stage 0 runs as stage 1: the same result in less memory.")
    notices += fsdp_notices(chosen, values)
    notices += _take_wandb_project_from_environment(values)

    world_size = _world_size(asked, build(TrainConfig, values), deepspeed, is_plan)
    if deepspeed and deepspeed.accumulation_steps:
        values |= _complete_batch(build(TrainConfig, values), deepspeed, world_size)
    typed = frozenset(file.typed | flags.typed | stage.typed)
    stored: set[str] = set()
    inherited: set[str] = set()
    if file.is_stored:
        overruled = translate(flags.values, file.values) | (deepspeed.values if deepspeed else {})
        kept = {name for name, value in values.items() if file.values.get(name, ...) == value}
        stored = kept - overruled.keys() - stage.values.keys()
        inherited = stored & parents_options(file, Path(flags.values["config"]), values)
    request = TrainRequest(
        values,
        typed=typed,
        stored=frozenset(stored),
        inherited=frozenset(inherited),
        reading=read_signs(values, typed),
        notices=tuple(notices),
        dry_run=asked.dry_run,
        json=asked.json,
        world_size=world_size if is_plan else None,
        gpu_type=asked.gpu_type,
    )
    config = request.config()
    traps = trap_warnings(config, {*typed, *preset.values, *stored})
    return dataclasses.replace(request, warnings=(*traps, *_json_warnings(config, deepspeed)))


def _answer_help(argv: Sequence[str]) -> None:
    for word, following in zip(argv, [*argv[1:], ""], strict=False):
        if word in ("-h", "--help"):
            print(_help(following))
            raise SystemExit(0)


def _help(word: str) -> str:
    sections = {"Presets": [(name, _first_comment(name)) for name in preset_names()]}
    sections |= sections_of(TrainCommand)
    if not word:
        return _HELP.format(format_sections(sections))
    for row in megatron_flags.FLAGS.values():
        if row.kind != "spelling":
            title = "Refused" if row.kind == "refused" else "Accepted from Megatron"
            harmless = f" (accepted at {' or '.join(row.default.split())})" * bool(row.default)
            sections.setdefault(title, []).append((row.flag, row.reason + harmless))
    return format_sections(sections, word)


def _first_comment(preset: str) -> str:
    first_line = (PRESETS / f"{preset}.yaml").read_text(encoding="utf-8").partition("\n")[0]
    return first_line.removeprefix("#").strip() if first_line.startswith("#") else ""


def _only(config_class: type, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in options_of(config_class)}


def _preset_source(name: str | None, problems: Problems) -> OptionSource:
    if name is None:
        return OptionSource()
    names = preset_names()
    if name not in names:
        raise UserError(
            f"Unknown --preset {name}.{suggest(name, names)} Presets: {', '.join(names)}."
        )
    return yaml_source(PRESETS / f"{name}.yaml", problems)


def _asks_for_plain_text(*sources: OptionSource) -> bool:
    """--json-keys does, but not the default of it that every stored config holds."""
    for source in sources:
        if "plain_text" in source.values:
            return False
        if "json_keys" in source.values and not source.is_stored:
            return True
    return False


def _unread_tuning(values: Mapping[str, Any]) -> list[str]:
    """The keys of --zero-tuning, and so of DeepSpeed's JSON, that this ZeRO stage does not read."""
    layout = build(TrainConfig, values).parallel
    if any(zero_tuning_faults(layout.zero_tuning)):
        return []  # The checks name the fault.
    stage_3_only = ("stage3_", "sub_group_size") if layout.zero_stage < 3 else ()
    return [key for key in layout.tuning if key.startswith(("allgather_", *stage_3_only))]


def _take_wandb_project_from_environment(values: dict[str, Any]) -> list[str]:
    """The ALCF scripts name the project this way, with no flag. Returns the notice of it."""
    project = os.environ.get("WB_PROJECT") or os.environ.get("WANDB_PROJECT")
    if not project or values.get("wandb_project") or os.environ.get("WANDB_MODE") == "disabled":
        return []
    if not importlib.util.find_spec("wandb"):
        return [f'Not logging to the W&B project {project}: pip install ".[wandb]".']
    values["wandb_project"] = project
    return [f"Logging to the W&B project {project}, which the environment names."]


def _world_size(
    asked: CommandOptions, config: TrainConfig, deepspeed: DeepSpeedFile | None, is_plan: bool
) -> int:
    """The launcher's ranks; for a plan, those asked for, or the fewest that the settings allow."""
    launched = detect_launch().world_size
    if asked.world_size or launched > 1 or not is_plan:
        return asked.world_size or launched
    layout, batch = config.parallel, config.batch
    replicas = 1
    if deepspeed and deepspeed.accumulation_steps and batch.micro_batch_size:
        per_replica = batch.micro_batch_size * deepspeed.accumulation_steps
        replicas = max(batch.global_batch_size // per_replica, 1)
    sharing = math.lcm(replicas * layout.context_parallel_size, layout.expert_model_parallel_size)
    return sharing * layout.model_size


def _complete_batch(config: TrainConfig, file: DeepSpeedFile, world_size: int) -> dict[str, int]:
    """DeepSpeed's rule: batch = micro-batch x accumulation steps x data-parallel ranks."""
    replicas = config.parallel.data_parallel_size(world_size)
    steps = file.accumulation_steps or 1
    micro, full = config.batch.micro_batch_size, config.batch.global_batch_size
    if not replicas or not (micro or full):
        return {}  # The checks of the layout and of required flags say so.
    micro = micro or max(full // (steps * replicas), 1)
    if full and full != micro * steps * replicas:
        raise UserError(
            f'{file.path} has "{ACCUMULATION}": {steps}, but with --micro-batch-size {micro} and '
            f"{counted(replicas, 'data-parallel rank')} (world size {world_size}) that is a batch "
            f"of {micro * steps * replicas}, not --global-batch-size {full}. Remove that key, and "
            "it is worked out for any number of ranks."
        )
    return {"micro_batch_size": micro, "global_batch_size": micro * steps * replicas}


def _json_warnings(config: TrainConfig, file: DeepSpeedFile | None) -> list[str]:
    if file is None:
        return []
    warnings = [
        f'The "{block}" block of {file.path} is not used: the flags decide, as in Megatron.'
        for block in file.unused_blocks
    ]
    if not file.states_clipping:
        clip_grad = config.optimizer.clip_grad
        warnings.append(
            f'{file.path} has no "gradient_clipping", so --clip-grad {clip_grad:g} '
            "applies. Megatron-DeepSpeed ignores the flag then, and clips at 1.0 (DeepSpeed since "
            "June 2026) or not at all (before): --clip-grad 1 or --clip-grad 0 gives those."
        )
    return warnings
