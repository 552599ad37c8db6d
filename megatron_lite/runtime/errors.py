"""The error for mistakes that a user can fix, and helpers to word it."""

import difflib
import errno
import glob
import importlib.util
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_OS_FIXES = {
    errno.ENOSPC: "The disk is full: free some space, or write to another disk.",
    errno.EDQUOT: "Free some space or some files, or write to another disk.",
    errno.EROFS: "Write to a disk that is not mounted read-only.",
    errno.EFBIG: "Raise the limit on file size (ulimit -f), or write to another disk.",
}
_MOST_PROBLEMS = 20
# Control characters, marks that reorder or break a line, and what neither UTF-8 nor XML can hold.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


class UserError(Exception):
    """Bad input. The message names the cause and the fix; commands show it without a traceback."""


class Problems:
    """Collects mistakes, so that a user sees them all at once and not one per queue wait."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self._seen: set[str] = set()

    def add(self, message: str) -> None:
        if message not in self._seen:
            self._seen.add(message)
            self.messages.append(message)

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Record a UserError raised in the block, and carry on after it."""
        try:
            yield
        except UserError as error:
            for message in error.messages if isinstance(error, SeveralErrors) else [str(error)]:
                self.add(message)

    def raise_if_any(self) -> None:
        if len(self.messages) == 1:
            raise UserError(self.messages[0])
        if self.messages:
            raise SeveralErrors(self.messages)


class SeveralErrors(UserError):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(list(messages))
        self.messages = list(messages)

    def __str__(self) -> str:
        bullets = ["  - " + message.replace("\n", "\n    ") for message in self.messages]
        if len(bullets) > _MOST_PROBLEMS + 1:
            bullets[_MOST_PROBLEMS:] = [f"  and {len(bullets) - _MOST_PROBLEMS:,} more"]
        return "\n".join([f"{len(self.messages):,} problems:", *bullets])


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Such as "1 step" and "2,000 steps". `plural` is for a noun that takes no plain s."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(items: Iterable[object], limit: int = 5) -> str:
    """Such as "a, b, c", or "a, b, c, d, e and 1,995 more"."""
    names = [str(item) for item in items]
    if len(names) <= limit + 1:  # "and 1 more" would be no shorter than the name.
        return ", ".join(names)
    return f"{', '.join(names[:limit])} and {len(names) - limit:,} more"


def describe_os_error(error: OSError) -> str:
    """The path and the cause, and the fix where the cause tells it."""
    if not error.strerror:
        return str(error)
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    fix = _OS_FIXES.get(error.errno or 0)
    return f"{cause}. {fix}" if fix else cause


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Give a full or read-only disk the path of the output, which a failed write does not carry."""
    try:
        yield
    except Exception as error:
        # Libraries written in Rust, such as safetensors, pass on only the system's text.
        in_text = re.search(r"\(os error (\d+)\)", str(error))
        code = int(in_text[1]) if in_text else getattr(error, "errno", None)
        if code not in _OS_FIXES:
            raise
        raise OSError(code, os.strerror(code), str(path)) from None


def printable(text: object, *, keep: str = "") -> str:
    """With control characters, and bytes that are not UTF-8, spelled out: \\x1b, \\n, \\xe9."""

    def spelled(match: re.Match[str]) -> str:
        character = match[0]
        if "\udc80" <= character <= "\udcff":  # Python's stand-in for a byte of a file's name
            return f"\\x{ord(character) - 0xDC00:02x}"
        return character if character in keep else character.encode("unicode_escape").decode()

    return _UNPRINTABLE.sub(spelled, str(text))


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence (with its leading space) that offers the nearest related name, or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=10, cutoff=0.6)
    related = [other for other in nearest if _is_related(name, other)]
    return f" Did you mean {related[0]}?" if related else ""


def _is_related(typed: str, known: str) -> bool:
    """A slip of a key or two, or the same words with some left out or one added at the end."""
    typed_words, known_words = (re.findall(r"[^\W_]+", name.lower()) for name in (typed, known))
    if set(typed_words) <= set(known_words) or typed_words[:-1] == known_words:
        return True
    typed, known = "".join(typed_words), "".join(known_words)
    if len(typed) >= 4 and known.startswith(typed):
        return True
    blocks = difflib.SequenceMatcher(None, typed, known).get_matching_blocks()
    alike = sum(block.size for block in blocks)
    slips = max(len(typed), len(known)) - alike
    return slips < alike and slips <= (1 if len(known) < 10 else 2)


def suggest_path(path: Path) -> str:
    """The same for a path that does not exist, from the names in its folder."""
    names = sorted(glob.glob("*", root_dir=path.parent))
    nearest = difflib.get_close_matches(path.name, names, n=1, cutoff=0.8)
    return f" Did you mean {path.parent / nearest[0]}?" if nearest else ""


def require(module: str, *, extra: str, needed_for: str) -> None:
    """Refuse to go on without an optional package, naming the command that installs it."""
    if importlib.util.find_spec(module) is None:
        raise UserError(
            f"{needed_for} needs the package {module}, which is not installed. "
            f'In the megatron_lite checkout, run: pip install ".[{extra}]"'
        )


class RunFailure(Exception):
    """A run that cannot go on, for a known reason that is no mistake in its input."""
