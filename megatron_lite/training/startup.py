"""Start-up work that is done once for a job or a host, and not by each of hundreds of ranks."""

import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants as hub

from megatron_lite.config.parsing.load import TrainRequest
from megatron_lite.parallel.agreement import on_every_rank
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.training.prepare import RunPlan, prepare_run

Result = TypeVar("Result")


def plan_on_every_rank(request: TrainRequest, ranks: Mesh, damaged: Mapping[Path, str]) -> RunPlan:
    """Rank 0 opens every indexed file, and tells the others what it found."""
    world, plan = ranks.world, None
    if not request.config().data.train_data:  # Raw text goes to a cache, which a host may own.
        is_first = world.rank == 0
        plan = on_every_rank(
            ranks, lambda: prepare_run(request, world.size, damaged) if is_first else None
        )
    listing = world.from_first(plan.datasets.listing if plan else None)
    return asking_hub_once_a_host(
        ranks, lambda: plan or prepare_run(request, world.size, damaged, listing)
    )


def asking_hub_once_a_host(mesh: Mesh, action: Callable[[], Result]) -> Result:
    """A host's first rank runs the action; then the others do, from what it left in the cache."""
    cache = (socket.gethostname(), hub.HF_HUB_CACHE)
    is_first = mesh.world.gather_objects(cache).index(cache) == mesh.world.rank
    results = on_every_rank(mesh, lambda: [action()] if is_first else [])
    was_offline = hub.HF_HUB_OFFLINE
    hub.HF_HUB_OFFLINE = True
    try:
        return on_every_rank(mesh, lambda: results[0] if is_first else action())
    finally:
        hub.HF_HUB_OFFLINE = was_offline
