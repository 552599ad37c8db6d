"""Comparing the copies of a weight that several ranks saved. A dry run does, so without torch."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from megatron_lite.formats.tensor_files.stored import ITEM_SIZES, Readable, StoredTensor, damaged


def raw_values(tensor: StoredTensor) -> np.ndarray:
    """Each element's bits, as an unsigned integer."""
    size = ITEM_SIZES.get(tensor.dtype, 1)
    flat = np.fromfile(tensor.path, f"<u{size}", tensor.span, offset=tensor.offset)
    if len(flat) != tensor.span:
        raise damaged(tensor.path, "a tensor lies beyond its end")
    if tensor.strides is None:
        return flat.reshape(tensor.shape)
    return as_strided(flat, tensor.shape, [step * size for step in tensor.strides])


def differ(first: Readable, second: Readable) -> bool:
    if (
        isinstance(first, StoredTensor)
        and isinstance(second, StoredTensor)
        and first.dtype == second.dtype
    ):
        return not np.array_equal(raw_values(first), raw_values(second))
    return not first.read().equal(second.read())
