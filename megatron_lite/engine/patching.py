"""The one way in which we change DeepSpeed's objects.

A plain assignment would go on working, and do nothing, if DeepSpeed renamed the attribute.
"""

import inspect
from collections.abc import Callable
from typing import Any

import deepspeed

from megatron_lite.runtime.errors import RunFailure


def patch(owner: Any, *, read_by: Callable[..., Any] | None = None, **values: Any) -> None:
    """Set attributes that `owner` has. For one that we add, name the function that reads it."""
    read = inspect.unwrap(read_by).__code__.co_names if read_by else ()
    for name, value in values.items():
        if not (name in read if read_by else hasattr(owner, name)):
            place = type(owner).__name__ if read_by is None else read_by.__qualname__
            raise RunFailure(
                f"DeepSpeed {deepspeed.__version__} has no {name} in {place}, and training would "
                "be wrong without it. Install the version that megatron_lite requires."
            )
        setattr(owner, name, value)
