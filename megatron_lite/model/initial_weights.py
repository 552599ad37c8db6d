"""Weights before training. A value depends on the seed, the tensor's name and its place in it.

So a rank draws only its own part. Integer arithmetic and a table give the same bits on any host,
which the logarithms and sines of the usual methods would not.
"""

import functools
from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_lite.model.spec import TensorSpec
from megatron_lite.runtime.boxes import Box, as_matrix, full_box, shape_of, slices
from megatron_lite.runtime.seeds import derive_seed, random_bits

_LEVELS, _DRAWS_IN_A_WORD = 2**16, 4
_CHUNK = 2**16  # values, whose intermediate results fit a core's cache


def initial_weight(spec: TensorSpec, seed: int, name: str, box: Box | None = None) -> Tensor:
    """That box of the tensor, or all of it."""
    box = full_box(spec.shape) if box is None else box
    if spec.initial_values:
        return spec.initial_values(seed, name)[slices(box)].clone()
    if not spec.initial_std:
        return torch.full(shape_of(box), spec.initial_mean)
    values = _look_up(_normal_quantiles(), derive_seed(seed, name), box, spec.shape)
    return torch.from_numpy(values).mul_(spec.initial_std).add_(spec.initial_mean)


def _look_up(
    quantiles: NDArray[np.float32], seed: int, box: Box, shape: tuple[int, ...]
) -> NDArray[np.float32]:
    """For each element, the quantile that 16 random bits choose."""
    rows, columns = as_matrix(box, shape)
    words_in_a_row = -(-shape[-1] // _DRAWS_IN_A_WORD)
    first, skipped = divmod(columns.start, _DRAWS_IN_A_WORD)
    words = np.arange(first, -(-columns.stop // _DRAWS_IN_A_WORD))
    values = np.empty((len(rows), len(columns)), np.float32)
    step = 1 + _CHUNK // max(1, len(columns))
    for row in range(0, len(rows), step):
        bits = random_bits(seed, rows[row : row + step, None] * words_in_a_row + words)
        levels = bits.view(np.uint16)[:, skipped : skipped + len(columns)]
        quantiles.take(levels, out=values[row : row + step], mode="wrap")  # It checks no bounds.
    return values.reshape(shape_of(box))


@functools.cache
def _normal_quantiles() -> NDArray[np.float32]:
    quantile = NormalDist().inv_cdf
    return np.array([quantile((level + 0.5) / _LEVELS) for level in range(_LEVELS)], np.float32)
