"""Joining indexed files, and mending those that Megatron wrote wrongly or long ago."""

import dataclasses
import logging
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from megatron_lite.data.indexed import provenance
from megatron_lite.data.indexed.file import (
    SUFFIXES,
    IndexedFile,
    IndexedWriter,
    Sidecar,
)
from megatron_lite.data.indexed.index import DTYPES, MAGIC, OLD_MAGIC, Index, beside, map_file
from megatron_lite.data.indexed.overlap import find_contained
from megatron_lite.runtime.errors import Problems, UserError, counted, listed
from megatron_lite.runtime.output_guard import check_output

logger = logging.getLogger(__name__)

# magic, version, dtype code, bytes a token, sequences, sizes, documents + 1
_OLD_HEADER = struct.Struct("<8s6Q")


def check_output_prefix(output: Path, inputs: Sequence[Path | str], *, overwrite: bool) -> None:
    """The output guard for a prefix. `inputs` are files."""
    index, data, sidecar, record = (beside(output, suffix) for suffix in SUFFIXES)
    has_index = _start_of(index).startswith((MAGIC, OLD_MAGIC))
    has_sidecar = b'"tokenizer_fingerprint"' in _start_of(sidecar)
    # A .bin has no mark of its own, and a killed job can leave it without its .idx.
    ours = {index: has_index, data: has_index or has_sidecar, sidecar: has_sidecar}
    ours[record] = _start_of(record).startswith(provenance.MAGIC)
    for path in ours:
        check_output(
            path,
            flag="--output-prefix",
            inputs=inputs,
            kind="part of an indexed file",
            is_ours=ours.__getitem__,
            overwrite=overwrite or path == record,  # Without its data it describes nothing.
        )


def files_of(prefixes: Sequence[Path]) -> list[Path]:
    return [beside(prefix, suffix) for prefix in prefixes for suffix in SUFFIXES]


def _start_of(path: Path) -> bytes:
    return map_file(path)[:256] if path.is_file() else b""


def without_earlier_merges(prefixes: Sequence[Path]) -> list[Path]:
    """A merged file may lie among its shards, and would double them. The content tells."""
    contained = find_contained(prefixes)
    problems = Problems()
    for prefix, (pieces, is_whole) in contained.items():
        if not is_whole:
            problems.add(
                f"{prefix} holds all of {listed(pieces)} and more, so that text would be doubled. "
                "Leave out one or the other."
            )
    problems.raise_if_any()
    if contained:
        logger.warning(f"Leaving out {listed(contained)}: other inputs hold the same documents.")
    return [prefix for prefix in prefixes if prefix not in contained]


def merge(prefixes: Sequence[Path], output: Path, *, overwrite: bool) -> list[Path]:
    """Returns the files that went in. They are opened one at a time, so there may be thousands."""
    problems = Problems()
    dtypes: dict[Path, np.dtype] = {}
    sidecars: dict[Path, Sidecar] = {}
    recorded: set[Path] = set()
    for prefix in prefixes:
        with problems.collect(), IndexedFile(prefix) as file:
            file.index.check()
            dtypes[prefix] = file.dtype
            if file.sidecar:
                sidecars[prefix] = file.sidecar
            if file.provenance:
                recorded.add(prefix)
    problems.raise_if_any()
    sidecar = _common_sidecar(sidecars)
    # Of two equal files the later one is left out, and that must be an earlier run's output.
    target = output.resolve()
    kept = set(without_earlier_merges(sorted(prefixes, key=lambda at: at.resolve() == target)))
    prefixes = [prefix for prefix in prefixes if prefix in kept]
    check_output_prefix(output, files_of(prefixes), overwrite=overwrite)
    if sidecar and (unknown := [prefix for prefix in prefixes if prefix not in sidecars]):
        _check_ends(unknown, sidecar.eod_id)
        logger.warning(
            f"No tokenizer is recorded for {counted(len(unknown), 'file')} ({listed(unknown)}). "
            f"The merged file names {sidecar.tokenizer_name}, as the others do."
        )
    dtype = np.result_type(*{dtypes[prefix] for prefix in prefixes})
    with IndexedWriter(output, dtype, sidecar) as writer:
        origins = writer.record_provenance() if recorded & kept else None
        for prefix in prefixes:
            with IndexedFile(prefix) as file:
                writer.copy_tokens(beside(prefix, ".bin"), file.dtype)
                writer.add_index(file.lengths, file.index.boundaries())
                if origins and file.provenance:
                    file.provenance.copy_to(origins)
                elif origins:
                    origins.add_unknown(file.document_count)
    return prefixes


def _check_ends(prefixes: Sequence[Path], eod_id: int | None) -> None:
    """The merged file will say that this id ends each document, and masks rely on that."""
    for prefix in prefixes if eod_id is not None else ():
        with IndexedFile(prefix) as file:
            if file.token_count and file.tokens(0, file.token_count)[-1] != eod_id:
                raise UserError(
                    f"{prefix} does not end in the EOD token {eod_id}, as the other files' "
                    "documents do. Preprocess it again with their tokenizer and --append-eod."
                )


def _common_sidecar(sidecars: dict[Path, Sidecar]) -> Sidecar | None:
    if not sidecars:
        return None
    (first_prefix, first), *others = sidecars.items()
    for prefix, other in others:
        if other.tokenizer_fingerprint != first.tokenizer_fingerprint:
            raise UserError(
                f"{first_prefix} and {prefix} were made with different tokenizers "
                f"({first.tokenizer_name} and {other.tokenizer_name}). Preprocess one again."
            )
        if (other.bos_id, other.eod_id) != (first.bos_id, first.eod_id):
            raise UserError(
                f"{first_prefix} and {prefix} mark their documents differently (BOS and EOD are "
                f"{first.bos_id, first.eod_id} and {other.bos_id, other.eod_id}). Preprocess one "
                "again with the other's --add-bos and --append-eod."
            )
    by_auto_tokenizer = any(made.by_auto_tokenizer for made in sidecars.values())
    # With both recorded, a run can tell whether the merged file mixes two readings of a folder.
    rules = {made.rules_fingerprint: at for at, made in sidecars.items() if made.rules_fingerprint}
    if len(rules) > 1:
        raise UserError(
            f"{listed(rules.values())} were made with different rules for {first.tokenizer_name}. "
            "Preprocess them again with one --tokenizer-model."
        )
    return dataclasses.replace(
        first,
        recipe=None,
        by_auto_tokenizer=by_auto_tokenizer,
        rules_fingerprint=next(iter(rules), None),
    )


def repair(prefix: Path, output: Path) -> None:
    """Write a copy with the same .bin and a right index.

    We never write a file that needs this, so a sidecar or a provenance file beside it is stale.
    """
    data = map_file(beside(prefix, ".bin"))
    if map_file(beside(prefix, ".idx"))[: len(OLD_MAGIC)] == OLD_MAGIC:
        dtype, lengths, boundaries = _read_old_index(prefix, len(data))
    else:
        index = Index(prefix)
        if not index.leaves_out_eod(len(data)):
            IndexedFile(prefix).close()  # It explains any other fault.
            raise UserError(f"{prefix} needs no repair: its index fits its data. Use it as it is.")
        dtype, boundaries = index.dtype, index.boundaries()
        lengths = _count_eod(prefix, index, np.frombuffer(data, dtype))
    with IndexedWriter(output, dtype) as writer:
        writer.copy_tokens(beside(prefix, ".bin"), dtype)
        writer.add_index(lengths, boundaries)


def _count_eod(prefix: Path, index: Index, tokens: np.ndarray) -> np.ndarray:
    lengths, boundaries = index.lengths.copy(), index.boundaries()
    last_sequences = boundaries[1:][np.diff(boundaries) > 0] - 1
    lengths[last_sequences] += 1
    ends = tokens[np.cumsum(lengths, dtype=np.int64)[last_sequences] - 1]
    if (ends != ends[0]).any():
        raise UserError(
            f"{prefix} cannot be repaired: with one more token each, its documents do not all "
            "end in the same id. Preprocess it again."
        )
    logger.info(f"every document that is not empty now ends in id {ends[0]}")
    return lengths


def _read_old_index(prefix: Path, data_bytes: int) -> tuple[np.dtype, np.ndarray, np.ndarray]:
    raw = map_file(beside(prefix, ".idx"))
    try:
        _, _, code, _, count, size_count, boundary_count = _OLD_HEADER.unpack_from(raw)
        numbers = np.frombuffer(raw, "<i8", offset=_OLD_HEADER.size)
        _, starts, _, boundaries = np.split(numbers, np.cumsum([count + 1, count + 1, size_count]))
        fits = starts[-1] * DTYPES[code].itemsize == data_bytes and boundaries[-1] == count
        fits &= all(each[0] == 0 and (np.diff(each) >= 0).all() for each in (starts, boundaries))
    except (struct.error, ValueError, IndexError, KeyError):
        fits = False
    if not fits or len(boundaries) != boundary_count:
        raise UserError(f"{prefix}.idx or its .bin is truncated or damaged. Copy both again.")
    return DTYPES[code], np.diff(starts), boundaries
