"""Independent random streams from one seed."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def derive_seed(*keys: int | str) -> int:
    """A 63-bit seed that depends on nothing but the keys."""
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def random_bits(seed: int, counters: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Those outputs of the SplitMix64 generator, each computed without the ones before it."""
    bits = counters.astype(np.uint64)
    bits += 1
    bits *= 0x9E3779B97F4A7C15
    bits += seed
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> shift
        bits *= factor
    bits ^= bits >> 31
    return bits
