"""A shuffle that is computed one place at a time. Changing it changes every saved run's order."""

import functools
import hashlib
import struct
from collections.abc import Iterator

_MASK = (1 << 64) - 1


def shuffled(number: int, size: int, key: str) -> int:
    """Item `number` of an endless series of epochs, each a new permutation of range(size)."""
    epoch, place = divmod(number, size)
    round_keys, shift = _epoch_keys(key, epoch, size)
    return (_permute(place, size, round_keys) + shift) % size


def numbers_of(item: int, size: int, key: str, count: int) -> Iterator[int]:
    """The inverse of `shuffled`: the numbers below `count` that give `item`, one in each epoch."""
    for epoch in range(-(-count // size)):
        round_keys, shift = _epoch_keys(key, epoch, size)
        place = _permute((item - shift) % size, size, round_keys, inverse=True)
        if epoch * size + place < count:
            yield epoch * size + place


@functools.lru_cache(maxsize=4096)
def _epoch_keys(key: str, epoch: int, size: int) -> tuple[tuple[int, ...], int]:
    round_keys = _hash(f"{key}/{epoch}")
    # Each epoch starts with another item than the last, so not even a tiny file repeats its order.
    first = _hash(key)[0] + epoch
    return round_keys, first - _permute(0, size, round_keys)


def _hash(text: str) -> tuple[int, ...]:
    return struct.unpack("<6Q", hashlib.blake2b(text.encode(), digest_size=48).digest())


def _permute(place: int, size: int, round_keys: tuple[int, ...], *, inverse: bool = False) -> int:
    """A Feistel network over a power of four, applied until it lands inside `size`."""
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    turn = -1 if inverse else 1  # The inverse swaps the halves and takes the keys backwards.
    while True:
        left, right = divmod(place, 1 << bits)[::turn]
        for round_key in round_keys[::turn]:
            mixed = ((right + round_key) * 0x9E3779B97F4A7C15) & _MASK
            mixed = ((mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9) & _MASK
            left, right = right, left ^ (mixed >> (64 - bits))
        place = (right << bits) | left if inverse else (left << bits) | right
        if place < size:
            return place
