"""Care for an output prefix: one writer at a time, and nothing replaced unasked."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from megatron_lite.data.indexed.file import SUFFIXES, IndexedFile, as_prefix
from megatron_lite.preprocess.progress import describe_size
from megatron_lite.runtime.atomic import PARTIAL_SUFFIX
from megatron_lite.runtime.errors import UserError, printable
from megatron_lite.runtime.locks import held
from megatron_lite.runtime.output_guard import check_writable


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


@contextmanager
def writing_one(name: str) -> Iterator[Path]:
    """The same for an --output-prefix that names the indexed file itself."""
    prefix = as_prefix(output_prefix(name))
    check_writable(prefix.parent, flag="--output-prefix")
    with writing([prefix]):
        yield prefix


def describe(prefix: Path) -> str:
    with IndexedFile(prefix) as file:
        return printable(f"{prefix}: {describe_size(file.document_count, file.token_count)}")
