"""Megatron's flags that are not options of ours. Each is a row of flags.tsv."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from megatron_lite.config.options import flag
from megatron_lite.runtime.errors import Problems

_COUNTS = {"0": (0,), "1": (1,), "?": (0, 1)}


@dataclass(frozen=True)
class MegatronFlag:
    """A row. Its class is one of these:

    spelling: another way to say what our options say (see spellings.py).
    accepted: it changes no result, and a notice gives the reason.
    flavor: it changes what other flags mean (see flavor.py).
    refused: it would change the result, and the error gives the reason.
    """

    flag: str  # A trailing * stands for every flag that starts so.
    values: str  # how many it takes, as argparse's nargs
    kind: str  # the class
    only_in: str  # nvidia or deepspeed, if only that Megatron has ever had it
    default: str  # A refused flag is accepted with one of these values, which change nothing here.
    means: str  # a spelling's options: `name=text`, `name=VALUE` for its own value, or a switch
    reason: str


def _read_table() -> dict[str, MegatronFlag]:
    with Path(__file__).with_suffix(".tsv").open(encoding="utf-8") as file:
        _, *rows = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
    return {row[0].removeprefix("--").replace("-", "_"): MegatronFlag(*row) for row in rows}


FLAGS = _read_table()
_PATTERNS = [name for name in FLAGS if "*" in name]
ACCEPTED = [
    name
    for name, row in FLAGS.items()
    if name not in _PATTERNS and (row.kind in ("accepted", "flavor") or row.default)
]


def _row_of(name: str) -> MegatronFlag | None:
    matches = (FLAGS[pattern] for pattern in _PATTERNS if fnmatchcase(name, pattern))
    return FLAGS.get(name) or next(matches, None)


def is_unimplemented(name: str) -> bool:
    return (row := _row_of(name)) is not None and row.kind != "spelling"


def judge(given: Mapping[str, Sequence[str]], problems: Problems) -> dict[str, str]:
    """Why each of these flags, given with its words, changes no result; the rest are problems."""
    accepted = {}
    for name, words in given.items():
        row, typed = _row_of(name), " ".join([flag(name), *words])
        assert row is not None
        if row.kind != "refused":
            if (counts := _COUNTS.get(row.values)) and len(words) not in counts:
                problems.add(f"{typed}: that flag takes {'one' if 1 in counts else 'no'} value.")
            if row.kind == "accepted":
                accepted[name] = row.reason
        elif (value := " ".join(words)) in (harmless := row.default.split()):
            accepted[name] = "always so" if value == harmless[0] else f"the same as {harmless[0]}"
        else:
            problems.add(f"{typed} is not supported: {row.reason}.")
    return accepted


def describe_accepted(accepted: Mapping[str, str], json_keys: Sequence[str]) -> str:
    groups: dict[str, list[str]] = {}
    for name, reason in accepted.items():
        groups.setdefault(reason, []).append(flag(name))
    if json_keys:
        groups["in the DeepSpeed JSON"] = list(json_keys)
    parts = [f"{' '.join(names)} ({reason})" for reason, names in groups.items()]
    return "Accepted, and changing no result: " + "; ".join(parts) + "."
