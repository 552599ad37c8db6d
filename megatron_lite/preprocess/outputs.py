"""Care for an output prefix: one writer at a time, and nothing replaced unasked."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from megatron_lite.data.indexed.file import SUFFIXES
from megatron_lite.runtime.atomic import PARTIAL_SUFFIX
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.locks import held


def output_prefix(name: str) -> Path:
    if not name or Path(name).name in ("", "..") or name.endswith("/"):
        raise UserError(f"--output-prefix {name!r} needs a name, as in {Path(name) / 'corpus'}.")
    return Path(name).expanduser()


@contextmanager
def writing(prefixes: Sequence[Path]) -> Iterator[None]:
    """Keeps other jobs away, and clears the scratch files of a killed one."""
    lock = prefixes[0].with_name(f".{prefixes[0].name}.lock")
    with held(lock, f"another job that is writing {prefixes[0]}"):
        for prefix in prefixes:
            for suffix in SUFFIXES:
                pattern = f".{glob.escape(prefix.name + suffix)}.????????{PARTIAL_SUFFIX}"
                for scratch in prefix.parent.glob(pattern):
                    scratch.unlink()
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)
