"""--help, for every command: `train` has too many flags for argparse's layout to stay readable."""

import inspect
import shutil
import textwrap

from megatron_lite.config.options import REQUIRED, Option, flag, options_of

Sections = dict[str, list[tuple[str, str]]]  # by title: each row's label and text
_COLUMN = 36


def command_help(config_class: type, command: str) -> str:
    needed = [
        _label(found)
        for found in options_of(config_class).values()
        if found.positional or found.default is REQUIRED
    ]
    usage = " ".join(["usage: megatron-lite", command, *needed, "[flags]"])
    flags = format_sections(sections_of(config_class))
    return f"{usage}\n\n{inspect.getdoc(config_class)}\n\n{flags}"


def sections_of(config_class: type) -> Sections:
    sections: Sections = {}
    for found in options_of(config_class).values():
        title = "Options" if found.section is config_class else found.heading
        sections.setdefault(title, []).append((_label(found), _text(found)))
    return sections


def format_sections(sections: Sections, word: str = "") -> str:
    """All rows, or those whose label, text or title has `word` in it."""
    blocks, wanted = [], word.lower().replace("_", "-")
    for title, rows in sections.items():
        if lines := [_row(*row) for row in rows if wanted in " ".join([title, *row]).lower()]:
            blocks.append("\n".join([f"{title}:", *lines]))
    return "\n\n".join(blocks) or f"No flag mentions {word}."


def _label(found: Option) -> str:
    value = {bool: "", int: " N", float: " X", str: " TEXT"}[found.kind]
    return found.label + ("" if found.positional else value) + ("..." if found.is_list else "")


def _text(found: Option) -> str:
    parts = [found.help]
    if found.choices:
        parts.append(f"One of: {', '.join(found.choices)}.")
    if found.aliases:
        parts.append(f"Also {', '.join(map(flag, found.aliases))}.")
    if found.default is REQUIRED:
        parts.append("Required.")
    elif found.default and found.kind is not bool:
        items = found.default if found.is_list else [found.default]
        shown = (f"{item:.10g}" if isinstance(item, float) else str(item) for item in items)
        parts.append(f"Default: {' '.join(shown)}.")
    return " ".join(parts)


def _row(label: str, text: str) -> str:
    width = min(max(shutil.get_terminal_size((100, 24)).columns, 80), 120)
    lines = textwrap.wrap(text, width - _COLUMN, break_on_hyphens=False) or [""]
    first = f"  {label}  ".ljust(_COLUMN)
    if len(first) <= _COLUMN:
        first += lines.pop(0)
    return "\n".join([first.rstrip(), *(" " * _COLUMN + line for line in lines)])
