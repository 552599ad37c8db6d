"""Megatron's flags that are not options of ours. Each is a row of flags.tsv."""

import csv
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.config.options import flag
from megatron_lite.runtime.errors import Problems

_COUNTS = {
    "0": (0, 0, "no value"),
    "1": (1, 1, "one value"),
    "?": (0, 1, "at most one value"),
    "+": (1, math.inf, "one or more values"),
}


@dataclass(frozen=True)
class MegatronFlag:
    """A row. Its class is one of these:

    spelling: another way to say what our options say (see spellings.py).
    accepted: it changes no result, and a notice gives the reason.
    flavor: it changes what other flags mean (see flavor.py).
    refused: it would change the result, and the error gives the reason.
    """

    flag: str
    values: str  # how many it takes, as argparse's nargs
    kind: str  # the class
    only_in: str  # nvidia or deepspeed, if only that Megatron has ever had it
    default: str  # A refused flag is accepted at these values: its default, and others as harmless.
    means: str  # a spelling's options: `name=text`, `name=VALUE` for its own value, or a switch
    reason: str


def _read_table() -> dict[str, MegatronFlag]:
    with Path(__file__).with_suffix(".tsv").open(encoding="utf-8") as file:
        _, *rows = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
    return {row[0].removeprefix("--").replace("-", "_"): MegatronFlag(*row) for row in rows}


FLAGS = _read_table()
ACCEPTED = [name for name, row in FLAGS.items() if row.kind in ("accepted", "flavor")]


def is_unimplemented(name: str) -> bool:
    return name in FLAGS and FLAGS[name].kind != "spelling"


def judge(given: Mapping[str, Sequence[str]], problems: Problems) -> dict[str, str]:
    """Why each of these flags, given with its words, changes no result; the rest are problems."""
    accepted = {}
    for name, words in given.items():
        row, typed = FLAGS[name], " ".join([flag(name), *words])
        if row.kind != "refused":
            fewest, most, wanted = _COUNTS[row.values]
            if not fewest <= len(words) <= most:
                problems.add(f"{typed}: that flag takes {wanted}.")
            if row.kind == "accepted":
                accepted[name] = row.reason
        elif _as_value(" ".join(words) or "[]") in map(_as_value, row.default.split()):
            accepted[name] = "at a value that changes nothing"
        else:
            problems.add(f"{typed} is not supported: {row.reason}.")
    return accepted


def _as_value(text: str) -> float | str:
    """So that 0 equals 0.0."""
    try:
        return float(text)
    except ValueError:
        return text


def describe_accepted(accepted: Mapping[str, str], json_keys: Sequence[str]) -> str:
    groups: dict[str, list[str]] = {}
    for name, reason in accepted.items():
        groups.setdefault(reason, []).append(flag(name))
    if json_keys:
        groups["among DeepSpeed's settings"] = list(json_keys)
    parts = [f"{' '.join(names)} ({reason})" for reason, names in groups.items()]
    return "Accepted, and changing no result: " + "; ".join(parts) + "."
