"""The text of `train --help`: too many flags for argparse's layout to stay readable."""

import shutil
import textwrap

from megatron_lite.config.megatron.flags import FLAGS
from megatron_lite.config.options import Option, flag, options_of
from megatron_lite.config.parsing.sources import TrainCommand
from megatron_lite.config.parsing.yaml_file import PRESETS, preset_names

_INTRODUCTION = """\
usage: megatron-lite train [--preset NAME] [--config FILE.yaml] [flags]

Pretrain, continue or fine-tune a model. Flags win over the YAML file, and that over the preset.

  megatron-lite train --preset shakespeare-char --train-data plays.txt --save run
  megatron-lite train --preset llama2-7b --dry-run --world-size 64 --gpu-type h100
  megatron-lite train --hf-model HuggingFaceTB/SmolLM2-135M --train-data 'shards/*.jsonl' \\
      --seq-length 1024 --micro-batch-size 4 --lr 1e-4 --epochs 1 --save run
  deepspeed --num_gpus 8 pretrain.py --config run.yaml
"""
_CLOSING = """
A switch is undone by its opposite (--no-swiglu). Megatron's other flags are accepted with a notice
where they change no result, and refused by name where they would.
`--help WORD` shows only the flags that mention WORD, such as `--help checkpoint`."""
_COLUMN = 36


def train_help(word: str = "") -> str:
    """All flags, or those whose name, text or heading has `word` in it."""
    width = min(max(shutil.get_terminal_size((100, 24)).columns, 80), 120)
    sections = {"Presets": [(name, _first_comment(name)) for name in preset_names()]}
    for found in options_of(TrainCommand).values():
        sections.setdefault(found.heading, []).append((_label(found), _text(found)))
    for row in FLAGS.values() if word else ():
        if row.kind != "spelling" and not row.default:
            title = "Refused" if row.kind == "refused" else "Accepted from Megatron"
            sections.setdefault(title, []).append((row.flag, row.reason))

    blocks = []
    wanted = word.lower().replace("_", "-")
    for title, rows in sections.items():
        lines = [_row(*row, width) for row in rows if wanted in " ".join([title, *row]).lower()]
        if lines:
            blocks.append("\n".join([f"{title}:", *lines]))
    if word:
        return "\n\n".join(blocks) or f"No flag mentions {word}."
    return "\n".join([_INTRODUCTION, "\n\n".join(blocks), _CLOSING])


def _first_comment(preset: str) -> str:
    first_line = (PRESETS / f"{preset}.yaml").read_text(encoding="utf-8").partition("\n")[0]
    return first_line.removeprefix("#").strip() if first_line.startswith("#") else ""


def _label(found: Option) -> str:
    value = {bool: "", int: " N", float: " X", str: " TEXT"}[found.kind]
    return flag(found.name) + value + ("..." if found.is_list else "")


def _text(found: Option) -> str:
    parts = [found.help]
    if found.choices:
        parts.append(f"One of: {', '.join(found.choices)}.")
    if found.aliases:
        parts.append(f"Also {', '.join(map(flag, found.aliases))}.")
    if found.default and found.kind is not bool:
        items = found.default if found.is_list else [found.default]
        shown = (f"{item:.10g}" if isinstance(item, float) else str(item) for item in items)
        parts.append(f"Default: {' '.join(shown)}.")
    return " ".join(parts)


def _row(label: str, text: str, width: int) -> str:
    lines = textwrap.wrap(text, width - _COLUMN, break_on_hyphens=False) or [""]
    first = f"  {label}  ".ljust(_COLUMN)
    if len(first) <= _COLUMN:
        first += lines.pop(0)
    return "\n".join([first.rstrip(), *(" " * _COLUMN + line for line in lines)])
