"""Raw --train-data, tokenized once and found again by its content and settings."""

import dataclasses
import errno
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.corpus.file_names import format_suffix
from megatron_lite.corpus.hf_datasets import Dataset, commit_of
from megatron_lite.corpus.records import with_separator
from megatron_lite.corpus.snapshot import Snapshot, strict_stamp
from megatron_lite.corpus.sources import find_shards, has_split, hub_dataset, local_files
from megatron_lite.data.indexed.file import Sidecar
from megatron_lite.preprocess.job import RULES_VERSION, Job, describe_skips, usable_cores
from megatron_lite.preprocess.progress import describe_size
from megatron_lite.runtime.atomic import PARTIAL_SUFFIX, hidden_name, sync, write_json
from megatron_lite.runtime.errors import UserError, counted, listed
from megatron_lite.runtime.locks import held
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.base import digest

logger = logging.getLogger(__name__)

CacheDir = str | Path | None  # --data-cache-path; None for the default folder
REMEMBER_HASHES_FROM_BYTES = 64 << 20
_CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)


def cache_folder(cache_dir: CacheDir) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(cache_dir).expanduser() if cache_dir else home / "megatron_lite" / "data"


def keep_private(cache_dir: CacheDir) -> None:
    """Tokens decode to the corpus, so the default folder is closed to other users."""
    folder = cache_folder(cache_dir)
    if not cache_dir and folder.is_dir() and os.access(folder, os.W_OK):
        status = folder.stat()
        if status.st_mode & 0o077 and status.st_uid == os.geteuid():
            folder.chmod(0o700)


def cache_entry(
    cache_dir: CacheDir,
    key_parts: Any,
    build: Callable[[Path], None],
    resumes_from: Path | None = None,
) -> Path:
    """The folder that `build` filled for these JSON-like parts, now or earlier.

    Of the processes that see one disk, one builds and the others wait, however long it takes.
    `resumes_from` is where `build` keeps its work across launches; it goes once the entry is there.
    """
    entry = cache_folder(cache_dir) / digest(key_parts)
    keep_private(cache_dir)
    if entry.is_dir():  # Before any lock, so that a read-only cache works.
        return entry
    try:
        entry.parent.mkdir(0o777 if cache_dir else 0o700, parents=True, exist_ok=True)
        with held(
            (resumes_from or entry).with_suffix(".lock"), f"another process to prepare {entry}"
        ):
            if not entry.is_dir():
                _build_atomically(entry, build)
                if resumes_from:
                    shutil.rmtree(resumes_from, ignore_errors=True)
    except OSError as error:
        path = Path(error.filename or entry)
        is_ours = path.is_relative_to(entry.parent) or entry.is_relative_to(path)
        if error.errno not in _CANNOT_WRITE or not is_ours:
            raise
        raise UserError(
            f"Cannot write to the cache {entry.parent}: {error.strerror}. "
            "Choose another folder with --data-cache-path."
        ) from None
    return entry


def _build_atomically(entry: Path, build: Callable[[Path], None]) -> None:
    """Where locks do not hold, each process builds apart, and the first to finish wins."""
    scratch = hidden_name(entry)
    scratch.mkdir()
    try:
        build(scratch)
        for path in [*scratch.rglob("*"), scratch]:
            sync(path)
        scratch.rename(entry)
    except (OSError, UserError):
        if not entry.is_dir():  # Otherwise the winner has cleared away what this one was using.
            raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    # Only now is it safe to clear what killed processes left: nobody can publish it any more.
    for other in entry.parent.glob(f".{entry.name}.*{PARTIAL_SUFFIX}"):
        shutil.rmtree(other, ignore_errors=True)


def source_entry(
    sources: Sequence[str],
    cache_dir: CacheDir,
    split: str,
    key_parts: Any,
    build: Callable[[Path], None],
) -> Path:
    """An entry that is made from these sources, and found again by their content."""
    snapshot = Snapshot(sources, split)
    content = content_key(snapshot.sources, cache_dir, split)

    def build_unchanged(folder: Path) -> None:
        build(folder)
        snapshot.check()

    return cache_entry(cache_dir, [content, key_parts], build_unchanged)


def ask_once(name: str, cache_dir: CacheDir, question: Any, ask: Callable[[], Any]) -> Any:
    """The JSON-like answer. For a hub data set it is kept, so that later launches work offline."""
    if hub_dataset(name) is None:
        return ask()
    return _remembered(cache_dir, [RULES_VERSION, name, question], ask)


def has_validation_split(name: str, cache_dir: CacheDir) -> bool:
    question = ["has split", "validation"]
    return bool(ask_once(name, cache_dir, question, lambda: has_split([name], "validation")))


def _remembered(cache_dir: CacheDir, key_parts: Any, compute: Callable[[], Any]) -> Any:
    entry = cache_entry(cache_dir, key_parts, lambda to: write_json(to / "value.json", compute()))
    return json.loads((entry / "value.json").read_bytes())


def content_key(
    found: Sequence[Path | Dataset], cache_dir: CacheDir, split: str, rules: int = RULES_VERSION
) -> str:
    """Follows what the sources hold, and not where they lie. A hub data set counts by its name."""
    labels: list[Any] = []
    for source in found:
        if isinstance(source, Path):
            labels.append(format_suffix(source))  # The same bytes read differently as .txt.
        elif (folder := Path(source.location)).is_dir():
            inside = local_files([source])
            labels.append([split, *(file.relative_to(folder).as_posix() for file in inside)])
        else:
            labels.append([split, vars(source)])
    return digest([rules, labels, _hashes(local_files(found), cache_dir)])


def _hashes(files: list[Path], cache_dir: CacheDir) -> list[str]:
    if sum(file.stat().st_size for file in files) < REMEMBER_HASHES_FROM_BYTES:
        return [_hash(file) for file in files]

    def build(folder: Path) -> None:
        logger.info(f"hashing {counted(len(files), 'file')} to look for the tokens in the cache")
        write_json(folder / "hashes.json", [_hash(file) for file in files])

    entry = cache_entry(cache_dir, ["hashes", [strict_stamp(file) for file in files]], build)
    return json.loads((entry / "hashes.json").read_bytes())


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tokenize_cached(
    sources: Sequence[str],
    tokenizer: Tokenizer,
    cache_dir: CacheDir,
    reading: ReadingConfig,
    split: str = "train",
    token_limit: int | None = None,
) -> Path:
    """The prefix of one indexed file that has all the documents, each ending in EOD.

    `token_limit` ends each data set early; files are always read whole.
    """
    reading = with_separator(reading, tokenizer)
    snapshot = Snapshot(sources, split)
    if all(isinstance(source, Path) for source in snapshot.sources):
        token_limit = None
    settings = [tokenizer.identity, tokenizer.adds_bos, reading.json_keys, token_limit]
    content = content_key(snapshot.sources, cache_dir, split)
    work = digest(["text", content, settings, reading.document_separator])
    # It outlives a killed or failed build, and serves the next one with more lenient flags.
    parts_folder = cache_folder(cache_dir) / f".{work}.parts"

    def build(folder: Path) -> None:
        shards = find_shards([_pinned(source, cache_dir) for source in snapshot.sources], split)
        if not shards:
            raise UserError(f"There is no {split} split in {listed(sources, 3)}.")
        limit = f", up to {counted(token_limit, 'token')} from a data set" if token_limit else ""
        logger.info(f"tokenizing {listed(sources, 3)} into {folder.parent}{limit}")
        job = Job(
            snapshot=snapshot,
            shards=shards,
            tokenizer=tokenizer,
            reading=reading,
            frame=Sidecar.of(tokenizer, add_bos=tokenizer.adds_bos, append_eod=True),
            prefixes=[folder / "data"],
            parts_folder=parts_folder,
            threads=usable_cores(),
            token_limit=token_limit,
        )
        counts = job.run()
        size = describe_size(counts["documents"], counts["tokens"])
        logger.info(f"{size}; {describe_skips(counts)}")

    key = [work, reading.on_bad_line, reading.max_record_mb]
    return cache_entry(cache_dir, key, build, resumes_from=parts_folder) / "data"


def _pinned(source: Path | Dataset, cache_dir: CacheDir) -> Path | Dataset:
    """A hub data set stays at the commit of its first use: for each split, and for a longer run."""
    if isinstance(source, Path) or Path(source.location).is_dir():
        return source
    name, revision = source.location, source.revision
    commit = _remembered(cache_dir, ["commit", name, revision], lambda: commit_of(name, revision))
    return dataclasses.replace(source, revision=commit)
