"""A run's config.yaml: what it holds, and what of that may pass into another run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_lite.config.options import flag, flatten
from megatron_lite.config.parsing.paths import expand_home
from megatron_lite.config.parsing.sources import OptionSource, yaml_source
from megatron_lite.config.parsing.yaml_file import FORMAT_VERSION
from megatron_lite.config.train import TrainConfig
from megatron_lite.runtime.errors import Problems, UserError

CONFIG_FILE = "config.yaml"
# Each of these belongs to one run, and so do the options that need it.
_DESTINATIONS = {
    "push_to_hub": ("public",),
    "tensorboard_dir": (),
    "trace_dir": ("profile_steps",),
    "wandb_project": (),
    "wandb_entity": (),
    "wandb_exp_name": (),
    "wandb_save_dir": (),
    "kill_switch_file": (),
}
# The values are plain already, and consent is given for one launch.
_NOT_STORED = ("megatron_flavor", "accept_changed_data")


def stored_values(config: TrainConfig) -> dict[str, Any]:
    values = {name: value for name, value in flatten(config).items() if name not in _NOT_STORED}
    if config.tokenizer.tokenizer_type == "NullTokenizer":  # There the flag leaves out the EOD.
        values["vocab_size"] -= 1
    return {"format_version": FORMAT_VERSION, **values}


def with_defaults(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's options. One that its release did not have counts as left at its default."""
    if "optimizer" not in saved:  # A converted checkpoint has only the model's.
        return dict(saved)
    defaults = flatten(TrainConfig())
    del defaults["plain_text"]  # --json-keys implies it, and did so before it was recorded.
    return expand_home(defaults | dict(saved))


def drop_destinations(file: OptionSource, flags: Mapping[str, Any]) -> list[str]:
    """Take another run's destinations out of a stored config. Returns their flags.

    The file is this run's if it names this --save, and the config.yaml there says the same: a copy
    in which only `save` was changed is another run's too.
    """
    save = flags.get("save", file.values.get("save"))
    own = recorded_options(Path(save)) if is_same_path(save, file.values.get("save")) else {}
    dropped = []
    for name, dependents in _DESTINATIONS.items():
        value = file.values.get(name)
        is_replaced = flags.get(name, value) != value
        if value is not None and not is_replaced and value == own.get(name):
            continue
        if value and name not in flags:
            dropped.append(flag(name))
        for key in (name, *dependents):
            file.values.pop(key, None)
    return dropped


def parents_options(file: OptionSource, path: Path, chosen: Mapping[str, Any]) -> set[str]:
    """If the run branches off the one that stored `file`, the options that nobody has edited."""
    load, save = chosen.get("load"), chosen.get("save")
    if not load or (save and is_same_path(path, Path(save, CONFIG_FILE))):
        return set()
    folder = Path(load) if Path(load, CONFIG_FILE).is_file() else Path(load).parent
    parent = recorded_options(folder)
    if is_same_path(folder, save) or file.values.get("save") not in (parent.get("save"), save):
        return set()
    return {name for name, value in parent.items() if file.values.get(name) == value}


def is_same_path(first: str | Path | None, second: str | Path | None) -> bool:
    return bool(first and second and os.path.realpath(first) == os.path.realpath(second))


def recorded_options(folder: Path) -> dict[str, Any]:
    try:
        source = yaml_source(folder / CONFIG_FILE, Problems())
    except UserError:  # No run has been there.
        return {}
    return source.values if source.is_stored else {}
