"""Attention's dropout, drawn so that a repeated pass gets the same mask."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def seeded(seed: Tensor | None, offset: int, device: torch.device) -> Iterator[None]:
    """Draw from this seed in the block, and leave the device's own stream where it was."""
    if seed is None:
        yield
        return
    on_host = device.type == "cpu"
    with torch.random.fork_rng([] if on_host else [device], device_type=device.type):
        seeder: Any = torch.default_generator if on_host else torch.get_device_module(device)
        seeder.manual_seed(int(seed) + offset)
        yield
