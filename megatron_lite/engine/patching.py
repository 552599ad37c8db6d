"""The one way in which we change DeepSpeed's objects.

A plain assignment would go on working, and do nothing, if DeepSpeed renamed the attribute.
"""

from collections.abc import Callable
from typing import Any

import deepspeed

from megatron_lite.runtime.errors import RunFailure


def patch(owner: Any, *, read_by: Callable[..., Any] | None = None, **values: Any) -> None:
    """Set attributes that `owner` has. For one that we add, name the function that reads it."""
    for name, value in values.items():
        if not (hasattr(owner, name) if read_by is None else name in read_by.__code__.co_names):
            place = type(owner).__name__ if read_by is None else read_by.__qualname__
            raise RunFailure(
                f"DeepSpeed {deepspeed.__version__} has no {name} in {place}, and training would "
                "be wrong without it. Install the version that megatron_lite requires."
            )
        setattr(owner, name, value)
