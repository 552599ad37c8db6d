"""Content of a row that would not reach the model, and the flags that leave it out on purpose."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterable

from megatron_lite.runtime.errors import UserError, listed

# The notes that count such examples. These go by their names in --template-may-drop.
TEMPLATE_DROPS = {
    "reasoning": "without the reasoning, which the chat template leaves out",
    "system": "without a system message, which the chat template leaves out",
    "tool-call-text": "without the text beside a tool call, which the chat template leaves out",
}
UNUSED_FIELD = "without the field "
UNCLEAR_MARK = "regardless of the mark "


def refuse_omissions(notes: Iterable[str], template_may_drop: Collection[str], where: str) -> None:
    """`notes` are those of one example."""
    notes, faults = list(notes), []
    if names := _named(notes, UNUSED_FIELD):
        faults.append(
            f"The content of {listed(names)} would not reach the model. To use it, describe the "
            "data set in a YAML file with a prompt_template or response_template (for chats, a "
            f"system_template). To leave it out, pass {_drop_flag(names)}."
        )
        if "text" in names:
            faults.append("To train on plain text, pass --json-keys text.")
    if names := _named(notes, UNCLEAR_MARK):
        faults.append(
            f"The value of {listed(names)} may say not to learn some of this, but an answer is "
            'either trained in full or not at all. Mark answers to pass over with "weight": 0, '
            f"or pass {_drop_flag(names)} to train on them regardless."
        )
    for kind, note in TEMPLATE_DROPS.items():
        if note in notes and kind not in template_may_drop:
            faults.append(
                f"It would be trained {note}. To keep it, pass --chat-template builtin or a "
                f"template of your own. To leave it out, pass --template-may-drop {kind}."
            )
    if faults:
        raise UserError(f"{where}: {' '.join(faults)}")


def describe_notes(notes: Counter[str]) -> str:
    found = [f"; {count:,} {note}" for note, count in notes.items() if count]
    return "".join(found[:10]) + "; ..." * (len(found) > 10)


def _named(notes: list[str], prefix: str) -> list[str]:
    return [note.removeprefix(prefix) for note in notes if note.startswith(prefix)]


def _drop_flag(names: list[str]) -> str:
    return f"--drop-fields {shlex.join(names[:10])}{' ...' * (len(names) > 10)}"
