"""Dataclass fields as options: declaring them, checking values, and building the dataclass.

A config is a frozen dataclass whose fields are options or further such dataclasses (sections).
Option names are unique across sections, so flags, YAML keys and saved configs are all flat.
"""

import dataclasses
import functools
import inspect
import math
import reprlib
import sys
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from megatron_lite.runtime.errors import Problems, UserError, suggest

Config = TypeVar("Config")
REQUIRED: Any = object()
LARGEST_WHOLE_NUMBER = 2**63 - 1
_SHOWN_WORDS = 6


def option(default: Any, help: str, **details: Any) -> Any:
    """Declare an option. `details` are those fields of Option that have a default."""
    details["help"] = help
    if default is REQUIRED:
        return dataclasses.field(kw_only=True, metadata=details)
    return dataclasses.field(default=default, metadata=details)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def opposite(name: str) -> str:
    """The name of the switch that undoes this one."""
    return name.removeprefix("no_") if name.startswith("no_") else f"no_{name}"


def as_typed(name: str, value: Any) -> str:
    """The words of a command line that give an option this value."""
    if isinstance(value, bool):
        return flag(name if value else opposite(name))
    return f"{flag(name)} {shown(value)}"


def shown(value: Any) -> str:
    """An option's value for a message, with a long list cut short."""
    if not isinstance(value, list | tuple):
        return "none" if value is None else str(value)
    rest = f" and {len(value) - _SHOWN_WORDS:,} more" if len(value) > _SHOWN_WORDS else ""
    return (" ".join(map(str, value[:_SHOWN_WORDS])) or "none") + rest


@dataclass(frozen=True)
class Option:
    name: str
    section: type
    default: Any
    kind: type  # of the value, or of a list's items
    choices: tuple[str, ...]
    is_list: bool
    is_optional: bool
    help: str
    aliases: tuple[str, ...] = ()  # further names
    minimum: float | None = None
    maximum: float | None = None
    positional: bool = False
    accepts_none: bool = False  # the word, with which a flag undoes a preset's value
    repeatable: bool = False  # whether its list grows with each flag
    only_once: bool = False  # whether a second flag is refused, where losing the first would harm

    @property
    def label(self) -> str:
        return self.name.upper() if self.positional else flag(self.name)

    @property
    def heading(self) -> str:
        """The title of its section in --help."""
        return (inspect.getdoc(self.section) or "").splitlines()[0].rstrip(".")

    def convert(self, value: Any) -> Any:
        """The typed value of a flag's text, or of what YAML or JSON made of it."""
        if (value is None and self.is_optional) or (self.accepts_none and value == "none"):
            return None
        if self.is_list:
            items = value if isinstance(value, list | tuple) else [value]
            return tuple(self._convert_one(item) for item in items)
        return self._convert_one(value)

    def _convert_one(self, value: Any) -> Any:
        if self.choices:
            for choice in self.choices:
                if str(value).lower() == choice.lower():
                    return choice
            if self.is_optional and str(value).lower() == "none":  # undoes a preset's choice
                return None
            raise self._refusal(value, "one of " + ", ".join(self.choices))
        if self.kind is bool:
            if not isinstance(value, bool):
                raise self._refusal(value, "true or false")
            return value
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise self._refusal(value, "text" if self.kind is str else "a number")
        return str(value) if self.kind is str else self._convert_number(value)

    def _convert_number(self, value: str | float) -> float:
        wanted = "a whole number" if self.kind is int else "a number"
        try:
            number = int(value) if str(value).isdecimal() else float(value)
        except ValueError:
            raise self._refusal(value, wanted) from None
        largest = LARGEST_WHOLE_NUMBER if self.kind is int else sys.float_info.max
        if self.maximum is not None:
            largest = self.maximum
        if number > largest and number != math.inf:
            raise self._refusal(value, f"at most {largest:,}")
        if not math.isfinite(number) or (self.kind is int and number != int(number)):
            raise self._refusal(value, wanted)
        if self.minimum is not None and number < self.minimum:
            raise self._refusal(value, f"at least {self.minimum:g}")
        return int(number) if self.kind is int else float(number)

    def _refusal(self, value: Any, wanted: str) -> UserError:
        return UserError(f"{self.label} must be {wanted}, not {reprlib.repr(value)}.")


def _describe(section: type, field: dataclasses.Field[Any], hint: Any) -> Option:
    is_optional = typing.get_origin(hint) in (types.UnionType, typing.Union)
    if is_optional:
        hint = typing.get_args(hint)[0]
    is_list = typing.get_origin(hint) is tuple
    if is_list:
        hint = typing.get_args(hint)[0]
    choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
    default = REQUIRED if field.default is dataclasses.MISSING else field.default
    kind = str if choices else hint
    return Option(
        field.name, section, default, kind, choices, is_list, is_optional, **field.metadata
    )


@functools.cache
def options_of(config_class: type) -> dict[str, Option]:
    found: dict[str, Option] = {}
    for field in dataclasses.fields(config_class):
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            found |= options_of(field.type)
        else:
            found[field.name] = _describe(config_class, field, field.type)
    return found


def options_by_spelling(config_class: type) -> dict[str, Option]:
    """The options under their names and their aliases."""
    options = options_of(config_class)
    return {alias: found for found in options.values() for alias in found.aliases} | options


def convert_values(config_class: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Typed values under the options' own names. Keys may be aliases, and may use dashes."""
    by_name = options_by_spelling(config_class)
    problems = Problems()
    converted = {}
    for key, value in values.items():
        name = str(key).lstrip("-").replace("-", "_")
        if name not in by_name:
            problems.add(f"Unknown key {key}.{suggest(name, by_name)}")
            continue
        with problems.collect():
            converted[by_name[name].name] = by_name[name].convert(value)
    problems.raise_if_any()
    return converted


def build(config_class: type[Config], values: Mapping[str, Any]) -> Config:
    """The config that has these flat values, and defaults for the rest."""
    converted = convert_values(config_class, values)
    problems = Problems()
    for found in options_of(typing.cast(type, config_class)).values():
        if found.default is REQUIRED and found.name not in converted:
            problems.add(f"{found.label} is required. {found.help}")
    problems.raise_if_any()
    return typing.cast(Config, _assemble(config_class, converted))


def _assemble(config_class: Any, values: Mapping[str, Any]) -> Any:
    arguments = {}
    for field in dataclasses.fields(config_class):
        if dataclasses.is_dataclass(field.type):
            arguments[field.name] = _assemble(field.type, values)
        elif field.name in values:
            arguments[field.name] = values[field.name]
    return config_class(**arguments)


def flatten(config: Any) -> dict[str, Any]:
    """Every option's value by name, fit for JSON or YAML: the inverse of `build`."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            values |= flatten(value)
        else:
            values[field.name] = list(value) if isinstance(value, tuple) else value
    return values


def override(config: Config, **values: Any) -> Config:
    """A copy with some options changed, in whichever sections they are."""
    return build(type(config), flatten(config) | values)
