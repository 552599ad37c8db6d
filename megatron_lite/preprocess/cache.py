"""Raw --train-data, tokenized once and found again by its content and settings."""

import dataclasses
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megatron_lite.config.options import build as build_config
from megatron_lite.config.preprocess import MAX_RECORD_MB, ReadingConfig
from megatron_lite.data.indexed import Sidecar
from megatron_lite.preprocess.job import RULES_VERSION, Job, describe_skips, usable_cores
from megatron_lite.preprocess.parts import stamp
from megatron_lite.preprocess.sources import (
    Dataset,
    find_shards,
    find_sources,
    format_suffix,
    visible_files,
)
from megatron_lite.runtime.atomic import PARTIAL_SUFFIX, sync, write_json
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.locks import held
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.base import digest

logger = logging.getLogger(__name__)

REMEMBER_HASHES_FROM_BYTES = 64 << 20


def cache_folder(cache_dir: Path | None) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(cache_dir).expanduser() if cache_dir else home / "megatron_lite" / "data"


def cache_entry(cache_dir: Path | None, key_parts: Any, build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for these JSON-like parts, now or earlier.

    Of the processes that see one disk, one builds and the others wait, however long it takes.
    """
    entry = cache_folder(cache_dir) / digest(key_parts)
    if entry.is_dir():  # Before any lock, so that a read-only cache works.
        return entry
    try:
        with held(entry.with_suffix(".lock"), f"another process to prepare {entry}"):
            if not entry.is_dir():
                _build_whole(entry, build)
    except PermissionError as error:
        if entry.parent.is_dir() and os.access(entry.parent, os.W_OK):
            raise
        raise UserError(f"Cannot write to {error.filename}. Pass --data-cache-path.") from None
    return entry


def _build_whole(entry: Path, build: Callable[[Path], None]) -> None:
    scratch = entry.with_name(f".{entry.name}{PARTIAL_SUFFIX}")  # One name, so no kill adds litter.
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        build(scratch)
        for path in [*scratch.rglob("*"), scratch]:
            sync(path)
        scratch.rename(entry)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def content_key(sources: Sequence[str], cache_dir: Path | None, split: str = "train") -> str:
    """Follows what the sources hold, and not where they lie. A hub data set counts by its name."""
    return _content_key(find_sources(sources, split), cache_dir, split)


def _content_key(found: list[Path | Dataset], cache_dir: Path | None, split: str) -> str:
    files: list[Path] = []
    labels: list[Any] = []
    for source in found:
        if isinstance(source, Path):
            files.append(source)
            labels.append(format_suffix(source))  # The same bytes read differently as .txt.
        elif (folder := Path(source.location)).is_dir():
            inside = visible_files(folder)
            files += inside
            labels.append([split, *(file.relative_to(folder).as_posix() for file in inside)])
        else:
            labels.append([split, dataclasses.asdict(source)])
    return digest([RULES_VERSION, labels, _hashes(files, cache_dir)])


def _hashes(files: list[Path], cache_dir: Path | None) -> list[str]:
    if sum(file.stat().st_size for file in files) < REMEMBER_HASHES_FROM_BYTES:
        return [_hash(file) for file in files]

    def build(folder: Path) -> None:
        logger.info(f"hashing {len(files):,} file(s) to look for them in the cache")
        write_json(folder / "hashes.json", [_hash(file) for file in files])

    # No program can set ctime, so it shows even an edit that put the modification time back.
    stamps = [[stamp(file), file.stat().st_ctime_ns] for file in files]
    entry = cache_entry(cache_dir, ["hashes", stamps], build)
    return json.loads((entry / "hashes.json").read_bytes())


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tokenize_cached(
    sources: Sequence[str],
    tokenizer: Tokenizer,
    cache_dir: Path | None,
    *,
    json_keys: Sequence[str] = ("text",),
    on_bad_line: str = "stop",
    max_record_mb: float = MAX_RECORD_MB,
    split: str = "train",
    token_limit: int | None = None,
) -> Path:
    """The prefix of one indexed file that has all the documents, each ending in EOD.

    `token_limit` ends each streamed data set early; files are always read whole.
    """
    found = find_sources(sources, split)
    if all(isinstance(source, Path) for source in found):
        token_limit = None
    given = {"json_keys": json_keys, "on_bad_line": on_bad_line, "max_record_mb": max_record_mb}
    reading = build_config(ReadingConfig, given)
    settings = [tokenizer.identity, tokenizer.adds_bos, reading.json_keys, token_limit]
    work = digest(["text", _content_key(found, cache_dir, split), settings])

    def build(folder: Path) -> None:
        shards = find_shards(found, split)
        if not shards:
            raise UserError(f"{', '.join(sources)} has no {split} split.")
        limit = f", up to {token_limit:,} tokens from a stream" if token_limit else ""
        logger.info(f"tokenizing {', '.join(sources[:3])} into {folder.parent}{limit}")
        frame = Sidecar.of(tokenizer, add_bos=tokenizer.adds_bos, append_eod=True)
        # It outlives a killed or failed build, and serves the next one with more lenient flags.
        parts_folder = folder.with_name(f".{work}.parts")
        job = Job(
            shards=shards,
            tokenizer=tokenizer,
            reading=reading,
            frame=frame,
            prefixes=[folder / "data"],
            parts_folder=parts_folder,
            threads=usable_cores(),
            token_limit=token_limit,
        )
        with held(folder.with_name(f"{work}.lock"), "another process that reads the same text"):
            counts = job.run()
        logger.info(
            f"{counts['documents']:,} documents, {counts['tokens']:,} tokens; "
            + describe_skips(counts)
        )

    return cache_entry(cache_dir, [work, on_bad_line, reading.max_record_mb], build) / "data"
