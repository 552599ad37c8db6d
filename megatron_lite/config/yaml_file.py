"""YAML files of options, read as flags are: the option decides what a value means, not YAML."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from megatron_lite.config.text_file import read_text
from megatron_lite.runtime.errors import UserError

FORMAT_VERSION = 1
PRESETS = Path(__file__).parent / "presets"


@dataclass(frozen=True)
class Setting:
    """A value is kept as typed: YAML would take `seed: 010` for 8 and `save: no` for false."""

    name: str
    value: str | list[str] | None
    place: str  # file and line, for messages


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def read_settings(path: Path, sections: Collection[str] = ()) -> list[Setting]:
    """The file's keys. They may stand at the top, or under a heading that is one of `sections`."""
    text = read_text(path, "--config")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or getattr(error, "reason", "nested too deeply")
        hint = " Replace its no-break spaces with plain ones." if "\xa0" in text else ""
        raise UserError(f"{place}: this is not valid YAML ({problem}).{hint}") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold `option: value` lines, such as `num_layers: 12`.")
    settings = list(_settings(root, path, sections))
    for setting in settings:
        if setting.name == "format_version" and setting.value != str(FORMAT_VERSION):
            raise UserError(
                f"{setting.place}: format_version is {setting.value}, and this megatron_lite reads "
                f"version {FORMAT_VERSION}. Upgrade it."
            )
    return [setting for setting in settings if setting.name != "format_version"]


def _settings(
    mapping: yaml.MappingNode, path: Path, sections: Collection[str]
) -> Iterator[Setting]:
    for key, node in mapping.value:
        name = str(key.value).lstrip("-").replace("-", "_")
        place = f"{path}, line {key.start_mark.line + 1}"
        if isinstance(node, yaml.MappingNode) and name in sections:
            yield from _settings(node, path, ())
            continue
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UserError(f"{place}: {name} must be a value or a list of values, not nested.")
        if not all(item.tag.removeprefix("tag:yaml.org,2002:").isalpha() for item in items):
            raise UserError(f"{place}: YAML tags are not read. Write {name}'s plain value.")
        if isinstance(node, yaml.SequenceNode):
            yield Setting(name, [item.value for item in items], place)
        elif not node.value and not node.style:  # `save:` from an unset variable must not pass.
            raise UserError(f"{place}: {name} has no value. Give one, or remove the line.")
        else:
            yield Setting(name, None if node.tag.endswith(":null") else node.value, place)
