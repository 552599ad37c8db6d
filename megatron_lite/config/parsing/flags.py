"""Command-line flags, derived from a config dataclass."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from megatron_lite.config.options import Config, Option, build, flag, opposite, options_of
from megatron_lite.config.parsing.help import command_help
from megatron_lite.runtime.errors import Problems, UserError, suggest


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


class _StoreOnce(argparse.Action):
    def __call__(self, _: Any, given: argparse.Namespace, value: Any, typed: Any = None) -> None:
        if vars(given).setdefault(self.dest, value) != value:
            raise UserError(f"{typed} is given twice. Give it once; files can be joined into one.")


def parse_config(config_class: type[Config], argv: Sequence[str], command: str) -> Config:
    return build(config_class, parse_flags(config_class, argv, command))


def parse_flags(config_class: type, argv: Sequence[str], command: str) -> dict[str, Any]:
    """The typed values of just those options that `argv` gives."""
    if {"-h", "--help"} & set(argv):
        print(command_help(config_class, command))
        raise SystemExit(0)
    parser = _Parser(
        f"megatron-lite {command}",
        add_help=False,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    options = options_of(config_class)
    for found in options.values():
        _add_argument(parser, found)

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


def _spellings(found: Option) -> list[str]:
    return [flag(name) for name in (found.name, *found.aliases)]


def _add_argument(parser: _Parser, found: Option) -> None:
    if found.positional:
        parser.add_argument(found.name, nargs="*" if found.is_list else "?", default=[])
    elif found.kind is bool:
        parser.add_argument(*_spellings(found), dest=found.name, action="store_true")
        # The opposite switch lets a flag undo what a preset or YAML file turned on.
        parser.add_argument(flag(opposite(found.name)), dest=found.name, action="store_false")
    else:
        action: Any = "extend" if found.repeatable else _StoreOnce if found.only_once else "store"
        count = "+" if found.is_list else None
        parser.add_argument(*_spellings(found), dest=found.name, action=action, nargs=count)
