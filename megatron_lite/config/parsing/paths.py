"""`~` in options that hold paths. No shell expands it in a YAML file, or in `--save=~/run`."""

import os
from collections.abc import Mapping
from typing import Any

from megatron_lite.runtime.errors import UserError

_PATHS = ("save", "load", "config", "deepspeed_config", "hf_config", "chat_template")
_PATH_ENDINGS = ("_path", "_dir", "_file", "_file_list", "_data", "_model", "_documents")


def expand_home(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _expand(value) if name in _PATHS or name.endswith(_PATH_ENDINGS) else value
        for name, value in values.items()
    }


def check_literal_home(save: str | None) -> None:
    """A run that lies in a folder named ~ must not start again from nothing in the home folder."""
    if save and (meant := _expand(save)) != save and os.path.isdir(save):
        raise UserError(
            f"--save {save} means {meant}, but the working folder has a folder named ~ "
            f"that holds ./{save}. Move that to {meant}, or pass --save ./{save}."
        )


def _expand(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_expand, value))
    return os.path.expanduser(value) if isinstance(value, str) else value
