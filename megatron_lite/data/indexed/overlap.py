"""Text that two indexed files have in common."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_lite.data.indexed.file import IndexedFile

_CHUNK = 1 << 20  # tokens compared at a time


def shared_sequences(valid: IndexedFile, train: IndexedFile, stop: int | None = None) -> np.ndarray:
    """For each sequence of `valid`, whether `train` has one like it, starting before `stop`."""
    suspects = np.flatnonzero(np.isin(_outlines(train), _outlines(valid))).tolist()
    trained = {
        _digest(train.sequence(number))
        for number in suspects
        if stop is None or train.index.sequence_start(number) < stop
    }
    numbers = range(valid.sequence_count)
    return np.array([_digest(valid.sequence(number)) in trained for number in numbers], bool)


def _outlines(file: IndexedFile) -> np.ndarray:
    """A number for each sequence, from its length and three tokens: few then need hashing."""
    lengths = file.lengths.astype(np.int64)
    starts, tokens = np.cumsum(lengths) - lengths, file.tokens(0, file.token_count)
    outlines = lengths
    for quarter in (1, 2, 3) if len(tokens) else ():
        places = np.minimum(starts + lengths * quarter // 4, len(tokens) - 1)
        outlines = outlines * 1_000_003 + tokens[places]
    return outlines


def _digest(ids: np.ndarray) -> bytes:
    return hashlib.sha256(ids.astype("<i8").tobytes()).digest()


class Contained(NamedTuple):
    pieces: list[Path]
    is_whole: bool  # whether the pieces are all that the file holds


class _Shard(NamedTuple):
    rank: tuple[int, int]  # A file can hold only those of a lower rank.
    prefix: Path
    sequences: int


def find_contained(prefixes: Sequence[Path]) -> dict[Path, Contained]:
    """The files that start or end with whole other ones, as a merged file does with its shards.

    Of two equal files, the later one counts as holding the earlier.
    """
    shards = []
    by_ends: dict[bytes, dict[int, dict[bytes, list[_Shard]]]] = {}  # first, count, last
    counts_by_last: dict[bytes, set[int]] = {}
    for number, prefix in enumerate(prefixes):
        with IndexedFile(prefix) as file:
            if count := file.sequence_count:
                shards.append(_Shard((count, number), prefix, count))
                first, last = _digest(file.sequence(0)), _digest(file.sequence(count - 1))
                same_ends = by_ends.setdefault(first, {}).setdefault(count, {})
                same_ends.setdefault(last, []).append(shards[-1])
                counts_by_last.setdefault(last, set()).add(count)

    def shard_at(file: IndexedFile, own: _Shard, start: int) -> _Shard | None:
        """The longest other file that `file` holds from this sequence on."""
        by_count = by_ends.get(_digest(file.sequence(start)), {})
        for count in sorted((n for n in by_count if start + n <= own.sequences), reverse=True):
            for other in by_count[count].get(_digest(file.sequence(start + count - 1)), ()):
                if other.rank < own.rank and _holds(file, start, other.prefix):
                    return other
        return None

    found = {}
    for own in shards:
        with IndexedFile(own.prefix) as file:
            pieces, done = [], 0
            while done < own.sequences and (piece := shard_at(file, own, done)):
                pieces.append(piece.prefix)
                done += piece.sequences
            if not pieces:  # Its first shard may be gone.
                counts = counts_by_last[_digest(file.sequence(own.sequences - 1))]
                tails = (
                    shard_at(file, own, own.sequences - n) for n in counts if n < own.sequences
                )
                pieces = [tail.prefix for tail in tails if tail]
            if pieces:
                found[own.prefix] = Contained(pieces, done == own.sequences)
    return found


def _holds(file: IndexedFile, sequence: int, prefix: Path) -> bool:
    with IndexedFile(prefix) as other:
        if not np.array_equal(file.lengths[sequence:][: other.sequence_count], other.lengths):
            return False
        start = file.index.sequence_start(sequence)
        ours = file.tokens(start, start + other.token_count)
        theirs = other.tokens(0, other.token_count)
        chunks = (slice(at, at + _CHUNK) for at in range(0, len(theirs), _CHUNK))
        return all(np.array_equal(ours[chunk], theirs[chunk]) for chunk in chunks)
