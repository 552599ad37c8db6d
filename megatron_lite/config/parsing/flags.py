"""Command-line flags and --help, derived from a config dataclass."""

import argparse
import inspect
from collections.abc import Sequence
from typing import Any, NoReturn

from megatron_lite.config.options import REQUIRED, Config, Option, build, flag, opposite, options_of
from megatron_lite.runtime.errors import Problems, UserError, suggest


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def parse_config(config_class: type[Config], argv: Sequence[str], command: str) -> Config:
    return build(config_class, parse_flags(config_class, argv, command))


def parse_flags(config_class: type, argv: Sequence[str], command: str) -> dict[str, Any]:
    """The typed values of just those options that `argv` gives."""
    parser = _Parser(
        prog=f"megatron-lite {command}",
        usage=f"%(prog)s {_usage(config_class)}",
        description=inspect.getdoc(config_class),
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    options = options_of(config_class)
    groups: dict[type, Any] = {config_class: parser}
    for found in options.values():
        if found.section not in groups:
            groups[found.section] = parser.add_argument_group(found.heading)
        _add_argument(groups[found.section], found)

    given, unknown = parser.parse_known_args([with_dashes(word) for word in argv])
    problems = Problems()
    known_flags = [spelling for found in options.values() for spelling in _spellings(found)]
    for word in [word.split("=")[0] for word in unknown if word.startswith("--")]:
        problems.add(f"Unknown flag {word}.{suggest(word, known_flags)}")
    if unknown and not unknown[0].startswith("--"):
        problems.add(f"Unexpected word {unknown[0]!r}: no flag before it takes that value.")
    values = {}
    for name, value in vars(given).items():
        with problems.collect():
            if value != []:
                values[name] = options[name].convert(value)
    problems.raise_if_any()
    return values


def with_dashes(word: str) -> str:
    """Megatron mixes dashes and underscores (--deepspeed_config), so we take either anywhere."""
    if not word.startswith("--"):
        return word
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value


def _usage(config_class: type) -> str:
    words = [
        found.label if found.positional else f"{found.label} {found.name.upper()}"
        for found in options_of(config_class).values()
        if found.positional or found.default is REQUIRED
    ]
    return " ".join([*words, "[flags]"])


def _spellings(found: Option) -> list[str]:
    return [flag(name) for name in (found.name, *found.aliases)]


def _add_argument(group: Any, found: Option) -> None:
    text = found.help
    if found.default is REQUIRED:
        text += " Required."
    elif found.kind is not bool and found.default not in (None, ()):
        shown = " ".join(map(str, found.default)) if found.is_list else found.default
        text += f" Default: {shown}."
    text = text.replace("%", "%%")
    metavar = "{" + ",".join(found.choices) + "}" if found.choices else found.kind.__name__.upper()

    if found.positional:
        count = "*" if found.is_list else "?"
        group.add_argument(found.name, nargs=count, metavar=found.label, help=text, default=[])
    elif found.kind is bool:
        # The opposite switch lets a flag undo what a preset or YAML file turned on.
        group.add_argument(*_spellings(found), dest=found.name, action="store_true", help=text)
        group.add_argument(
            flag(opposite(found.name)),
            dest=found.name,
            action="store_false",
            help=argparse.SUPPRESS,
        )
    else:
        group.add_argument(
            *_spellings(found),
            dest=found.name,
            action="extend" if found.repeatable else "store",
            nargs="+" if found.is_list else None,
            metavar=metavar,
            help=text,
        )
