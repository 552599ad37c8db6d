"""Running a user's block or loss term on fixed inputs, and comparing what it gives."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


@contextmanager
def seeded_on_cpu(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def is_close(found: Tensor, expected: Tensor) -> bool:
    same_shape = found.shape == expected.shape
    return same_shape and bool((found - expected).norm() <= 1e-4 * expected.norm())


def sketch(values: Tensor) -> list[float]:
    """A few numbers that change if the values do."""
    places = torch.arange(values.numel(), dtype=torch.float64)
    waves = (places * torch.arange(4)[:, None]).cos()
    return (waves @ values.detach().double().flatten()).tolist()
