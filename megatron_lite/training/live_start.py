"""Starting from a checkpoint of another run, which may still be training and prune it."""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from megatron_lite.formats.checkpoint.pinning import pinned
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.parallel.mesh import Group
from megatron_lite.training.prepare import RunPlan


@contextmanager
def with_pinned_start(plan: RunPlan, world: Group) -> Iterator[RunPlan]:
    """The plan, with its checkpoint read through hard links that rank 0 holds for all ranks."""
    source = plan.start.source
    if plan.start.is_own or not isinstance(source, Checkpoint):
        yield plan
        return
    with ExitStack() as stack:
        view = copy.copy(source)
        path = world.from_first(
            stack.enter_context(pinned(source)).path if world.rank == 0 else None
        )
        if path and path.is_dir():  # A network file system may not show it to this host yet.
            view.path = path
        yield dataclasses.replace(plan, start=dataclasses.replace(plan.start, source=view))
        world.gather_objects(None)  # The links stay until the slowest rank has read them.
