"""Care for an output prefix: one writer at a time, and nothing replaced unasked."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from megatron_lite.data.indexed import MAGIC, SUFFIXES, beside
from megatron_lite.runtime.atomic import PARTIAL_SUFFIX
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.locks import held
from megatron_lite.runtime.output_guard import check_output


def output_prefix(name: str) -> Path:
    if not name or Path(name).name in ("", "..") or name.endswith("/"):
        raise UserError(f"--output-prefix {name!r} needs a name, as in {Path(name) / 'corpus'}.")
    return Path(name).expanduser()


def check_prefix(prefix: Path, inputs: Sequence[Path | str], parts_folder: Path) -> None:
    """Refuse to put indexed files in the place of an input, or of any other kind of file."""
    index, tokens, sidecar = (beside(prefix, suffix) for suffix in SUFFIXES)
    has_index = _start_of(index).startswith(MAGIC)
    has_sidecar = b'"tokenizer_fingerprint"' in _start_of(sidecar)
    # A .bin has no mark of its own. A killed job can leave one without its .idx.
    ours = {
        index: has_index,
        sidecar: has_sidecar,
        tokens: has_index or has_sidecar or parts_folder.is_dir(),
    }
    for path in ours:
        check_output(
            path,
            flag="--output-prefix",
            inputs=inputs,
            kind="part of an indexed file",
            is_ours=ours.__getitem__,
            overwrite=True,  # Whether this is the same job is decided under the lock.
        )


def _start_of(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(256)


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
