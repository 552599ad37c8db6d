"""The error for mistakes that a user can fix, and helpers to word it."""

import difflib
import errno
import glob
import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_OS_FIXES = {
    errno.ENOSPC: "The disk is full: free some space, or write to another disk.",
    errno.EDQUOT: "Free some space or some files, or write to another disk.",
    errno.EROFS: "Write to a disk that is not mounted read-only.",
}


class UserError(Exception):
    """Bad input. The message names the cause and the fix; commands show it without a traceback."""


class Problems:
    """Collects mistakes, so that a user sees them all at once and not one per queue wait."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, message: str) -> None:
        if message not in self.messages:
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
        bullets = ("  - " + message.replace("\n", "\n    ") for message in self.messages)
        return "\n".join([f"{len(self.messages)} problems:", *bullets])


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


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence (with its leading space) that offers the nearest known name, or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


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
