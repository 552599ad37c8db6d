"""The one YAML reader. Values are kept as typed, and their option decides what they mean.

YAML itself would take `seed: 010` for 8, `revision: 1.10` for 1.1 and `save: no` for false.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.text_file import read_text

FORMAT_VERSION = 2  # It has more options than version 1, and a missing one has its default.
PRESETS = Path(__file__).parents[1] / "presets"
# Counted with aliases written out, since a few hundred bytes of them can stand for terabytes.
MAX_DEPTH, MAX_VALUES, MAX_CHARACTERS = 100, 500_000, 16_000_000


@dataclass(frozen=True)
class YamlSetting:
    name: str
    value: str | list[str] | None
    place: str  # file and line, for messages
    stages: tuple[tuple["YamlSetting", ...], ...] = ()  # what the key `stages` holds


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def parse_yaml(text: str, name: str | Path) -> Any:
    """Dicts, lists, strings and None. Errors name the file and the line."""
    root = _compose(text, name)
    return root and _plain(root, name)


def read_settings(path: Path, sections: Collection[str] = ()) -> list[YamlSetting]:
    """The file's keys. They may stand at the top, or under a heading that is one of `sections`."""
    root = _compose(read_text(path, "--config"), path)
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold `option: value` lines, such as `num_layers: 12`.")
    settings = list(_settings(root, path, sections))
    readable = [str(version) for version in range(1, FORMAT_VERSION + 1)]
    for setting in settings:
        if setting.name == "format_version" and setting.value not in readable:
            raise UserError(
                f"{setting.place}: format_version is {setting.value}, and this megatron_lite reads "
                f"up to version {FORMAT_VERSION}. Upgrade it."
            )
    return settings


def _compose(text: str, name: str | Path) -> yaml.Node | None:
    # Parsing is slow, so a file that is too large as it stands is known by its separators.
    if len(text) > MAX_CHARACTERS or text.count(",") + text.count("\n") > MAX_VALUES:
        raise _too_large(name)
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except RecursionError:
        raise _too_deep(name) from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{name}, line {mark.line + 1}" if mark else name
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        hint = " Replace its no-break spaces with plain ones." if "\xa0" in text else ""
        raise UserError(f"{place}: this is not valid YAML ({problem}).{hint}") from None
    characters = 0
    for count, node in enumerate(_walk(root, name) if root else ()):
        characters += len(node.value)
        if count >= MAX_VALUES or characters > MAX_CHARACTERS:
            raise _too_large(name)
    return root


def _walk(root: yaml.Node, name: str | Path) -> Iterator[yaml.Node]:
    """Each node, once for each alias that leads to it."""
    waiting = [(root, 0)]
    while waiting:
        node, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise _too_deep(_place(name, node))
        if not node.tag.removeprefix("tag:yaml.org,2002:").isalpha():
            raise UserError(f"{_place(name, node)}: YAML tags are not read. Write the plain value.")
        yield node
        if isinstance(node, yaml.SequenceNode):
            waiting += [(item, depth + 1) for item in reversed(node.value)]
        elif isinstance(node, yaml.MappingNode):
            for key, value in reversed(node.value):
                if not isinstance(key, yaml.ScalarNode):
                    raise UserError(f"{_place(name, key)}: a key must be a name, not a list.")
                waiting += [(value, depth + 1), (key, depth + 1)]


def _plain(node: yaml.Node, name: str | Path) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, name) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        return None if node.tag.endswith(":null") else node.value
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, value in node.value:
        if key.value in own:
            raise UserError(f"{_place(name, key)}: {key.value} is set again. Keep one.")
        content = _plain(value, name)
        if not key.tag.endswith(":merge"):
            own[key.value] = content
            continue
        for block in content if isinstance(content, list) else [content]:
            if not isinstance(block, dict):
                raise UserError(f"{_place(name, key)}: << takes blocks of keys and values.")
            merged = block | merged
    return merged | own


def _settings(
    mapping: yaml.MappingNode, path: Path, sections: Collection[str]
) -> Iterator[YamlSetting]:
    for key, node in mapping.value:
        name, place = key.value.lstrip("-").replace("-", "_"), _place(path, key)
        if isinstance(node, yaml.MappingNode) and name in sections:
            yield from _settings(node, path, ())
            continue
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if name == "stages":
            if items is not node.value or {type(item) for item in items} != {yaml.MappingNode}:
                raise UserError(
                    f"{place}: stages must be a list of blocks, such as "
                    "`- {name: main, train_iters: 1000}`."
                )
            stages = (tuple(_settings(item, path, sections)) for item in items)
            yield YamlSetting(name, None, place, tuple(stages))
            continue
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UserError(f"{place}: {name} must be a value or a list of values, not nested.")
        if isinstance(node, yaml.SequenceNode):
            yield YamlSetting(name, [item.value for item in items], place)
        elif not node.value and not node.style:  # `save:` from an unset variable must not pass.
            raise UserError(f"{place}: {name} has no value. Give one, or remove the line.")
        else:
            yield YamlSetting(name, _plain(node, path), place)


def _place(name: str | Path, node: yaml.Node) -> str:
    return f"{name}, line {node.start_mark.line + 1}"


def _too_deep(place: str | Path) -> UserError:
    return UserError(
        f"{place}: this YAML is nested too deeply, by more than {MAX_DEPTH} levels. "
        "Write plain `key: value` lines."
    )


def _too_large(name: str | Path) -> UserError:
    return UserError(
        f"{name} is too large: with its aliases written out, a YAML file may hold {MAX_VALUES:,} "
        f"values and {MAX_CHARACTERS:,} characters. Remove what is not needed."
    )
