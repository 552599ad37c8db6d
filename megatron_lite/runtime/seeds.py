"""Independent random streams from one seed."""

import hashlib


def derive_seed(*keys: int | str) -> int:
    """A 63-bit seed that depends on nothing but the keys."""
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
