"""Reading a checkpoint of a live run, which may prune it at any moment."""

import copy
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from megatron_lite.formats.checkpoint.format import DamagedCheckpoint
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.runtime.atomic import scratch_directory
from megatron_lite.runtime.errors import UserError

Source = TypeVar("Source")


@contextmanager
def pinned(source: Source) -> Iterator[Source]:
    """A checkpoint of ours is read through hard links, which outlive its pruning."""
    if not isinstance(source, Checkpoint):
        yield source
        return
    with ExitStack() as stack:
        view = copy.copy(source)
        try:
            view.path = stack.enter_context(scratch_directory(source.path))
            for name in source.manifest.files:
                (view.path / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(source.path / name, view.path / name)
        except OSError:  # Such as in another user's run, which is then read in place.
            view = source
        try:
            yield view
        except (DamagedCheckpoint, FileNotFoundError) as error:
            if view is source and not source.path.exists():
                raise UserError(
                    f"The run pruned {source.path} while it was read, and its folder cannot be "
                    "written to hold the checkpoint. Run the command again, on the newest one."
                ) from None
            if isinstance(error, DamagedCheckpoint):
                raise DamagedCheckpoint(source.path, error.reason) from None
            raise
