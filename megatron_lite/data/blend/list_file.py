"""The text forms of a blend: a list file's lines, and the words of --data-path."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from megatron_lite.runtime.errors import Problems, UserError
from megatron_lite.runtime.text_file import read_text

# Not shlex: a backslash, an apostrophe or a # inside a path is part of it.
_WORD = re.compile(r"""(?P<comment>#.*)|"(?P<double>[^"]*)"(?!\S)|'(?P<single>[^']*)'(?!\S)|\S+""")
_SPREADSHEET_ERROR = re.compile(r"\s*#(N/A|REF!|DIV/0!|VALUE!|NAME\?|NUM!)\s")
_MOST_LINES = 1_000_000
_MOST_BAD_LINES = 20


@dataclass(frozen=True)
class ListEntry:
    origin: str  # for messages, such as "mix.txt, line 3"
    weight: Fraction | None  # None: by size
    pattern: str
    corpus: str | None = None


def read_list(path: Path) -> list[ListEntry]:
    problems = Problems()
    entries = []
    for number, line in enumerate(_read_lines(path), start=1):
        if len(problems.messages) == _MOST_BAD_LINES:
            problems.add(f"The rest of {path} was not read. Raw text goes to --train-data.")
            break
        # A weight that a spreadsheet failed to compute must not pass for a comment.
        if words := line.split() if _SPREADSHEET_ERROR.match(line) else split_words(line):
            with problems.collect():
                entries.append(_entry(words, f"{path}, line {number}"))
    unweighted = [entry for entry in entries if entry.weight is None]
    for entry in unweighted[:_MOST_BAD_LINES] if len(unweighted) < len(entries) else ():
        problems.add(
            f"{entry.origin}: other lines have weights, so this one must be "
            f"'<weight> <prefix> [<corpus>]' too, not just {entry.pattern!r}."
        )
    problems.raise_if_any()
    if not entries:
        raise UserError(f"{path} lists no file. Each line is '<weight> <prefix> [<corpus>]'.")
    return entries


def read_words(path: Path) -> list[str]:
    return [word for line in _read_lines(path) for word in split_words(line)]


def parse_words(words: Sequence[str], flag: str) -> list[ListEntry]:
    if len(words) == 1 and len(parts := split_words(words[0])) > 1 and _is_number(parts[0]):
        words = parts  # YAML, or a script that quoted its variable, gives them as one.
    numeric = [_is_number(word) for word in words]
    if words and (len(words) == 1 or not any(numeric)):
        return [ListEntry(flag, None, word) for word in words]
    for width in (2, 3):
        if (
            words
            and len(words) % width == 0
            and all(numeric[::width])
            and not any(numeric[1::width])
        ):
            return [_entry(words[at : at + width], flag) for at in range(0, len(words), width)]
    raise UserError(
        f"{flag} takes prefixes, 'weight prefix' pairs or 'weight prefix corpus' triples, "
        f"not {' '.join(words)[:200]!r}."
    )


def split_words(line: str) -> list[str]:
    return [
        match[match.lastgroup or 0]
        for match in _WORD.finditer(line)
        if match.lastgroup != "comment"
    ]


def quote(word: str) -> str:
    """`word` as a list must spell it."""
    for spelling in (word, f'"{word}"', f"'{word}'"):
        if split_words(spelling) == [word] and not re.search(r"[\r\n\ud800-\udfff]", word):
            return spelling
    raise UserError(f"A data list cannot hold the name {word!r}. Rename it.")


def _read_lines(path: Path) -> list[str]:
    text = read_text(path, "The data list")
    if "\0" in text or text.lstrip().startswith('{"'):
        raise UserError(
            f"{path} is not a list of '<weight> <prefix> [<corpus>]' lines. "
            "Indexed files go to --data-path, and raw text to --train-data."
        )
    if text.count("\n") > _MOST_LINES:
        raise UserError(
            f"{path} has more than {_MOST_LINES:,} lines, the limit for a data list. Join small "
            "files with `megatron-lite merge`. Raw text goes to --train-data."
        )
    return text.split("\n")


def _entry(words: Sequence[str], origin: str) -> ListEntry:
    if re.match(r"[\d.]+[,;]\D", words[0] + " "):
        raise UserError(f"{origin}: separate the columns with spaces or tabs, not with , or ;.")
    if len(words) == 1:
        return ListEntry(origin, None, words[0])
    if not _is_number(words[0]) or float(words[0]) < 0:
        raise UserError(
            f"{origin}: the weight must be a number of 0 or more, such as 0.25, not {words[0]!r}. "
            "The form is '<weight> <prefix> [<corpus>]', and a comment starts with #."
        )
    if len(words) > 3:
        raise UserError(
            f"{origin}: {len(words)} columns, where '<weight> <prefix> [<corpus>]' was expected. "
            "Put quotes round a name that has spaces."
        )
    if words[2:] and words[2].endswith((".bin", ".idx")):  # as a shell makes of `1 data/*.bin`
        raise UserError(
            f"{origin}: {words[2]} stands where the corpus name goes, and would not be read. "
            "Give each file its own weight, or one weight to a glob in quotes."
        )
    # Exact decimals, so that 0.1 0.3 and 1 3 are the same mix.
    weight = Fraction(repr(float(words[0])))
    return ListEntry(origin, weight, words[1], words[2] if len(words) == 3 else None)


def _is_number(word: str) -> bool:
    try:
        return "_" not in word and math.isfinite(float(word))
    except ValueError:
        return False
