"""--deterministic-mode: kernels and collectives that add in the same order on every launch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

# The values that NVIDIA's Megatron-LM vouches for. The first is set where the user has set none.
_SETTINGS = {
    "NCCL_ALGO": ("Ring", "CollnetDirect", "CollnetChain", "^NVLS"),
    "CUBLAS_WORKSPACE_CONFIG": (":4096:8", ":16:8"),
}


def environment_faults() -> Iterator[str]:
    for name, allowed in _SETTINGS.items():
        value = os.environ.get(name, allowed[0])
        words = value.split(",") if name == "NCCL_ALGO" else [value]
        if any(word.strip() not in allowed for word in words):
            yield (
                f"--deterministic-mode cannot hold with {name}={value}. Unset the variable, or "
                f"set it to {' or '.join(allowed)}."
            )


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Enter it before the ranks join, since NCCL and cuBLAS read their variables only once."""
    import torch

    for name, allowed in _SETTINGS.items():
        os.environ.setdefault(name, allowed[0])
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
