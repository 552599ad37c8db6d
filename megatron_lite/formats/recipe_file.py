"""stages.json, which lists the stages that a recipe has begun in its folder, with their options."""

import json
from pathlib import Path
from typing import Any

from megatron_lite.config.parsing.recipe import STAGE_NAME
from megatron_lite.runtime.atomic import write_json
from megatron_lite.runtime.errors import UserError

STAGES_FILE = "stages.json"
FORMAT_VERSION = 1
Stages = dict[str, dict[str, Any]]  # by name, in order: the options that each was asked to run with


def read_stages(folder: Path) -> Stages:
    """Nothing for a folder that is no recipe's."""
    path = folder / STAGES_FILE
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
        stages = {stage["name"]: dict(stage["options"]) for stage in content["stages"]}
        if content["format_version"] == FORMAT_VERSION and all(map(STAGE_NAME.fullmatch, stages)):
            return stages
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise UserError(
        f"{path} is not a list of stages that this version of `train` wrote. Restore it, or move "
        "it out of that folder."
    )


def write_stages(folder: Path, stages: Stages) -> None:
    """Only the holder of the folder's lock may write."""
    listed = [{"name": name, "options": options} for name, options in stages.items()]
    write_json(folder / STAGES_FILE, {"format_version": FORMAT_VERSION, "stages": listed})


def recipe_of(run_folder: Path) -> Path | None:
    """The recipe's folder, if this one is a stage's."""
    for folder in (run_folder, run_folder.resolve()):
        if folder.name and folder.name in read_stages(folder.parent):
            return folder.parent
    return None
