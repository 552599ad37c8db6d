"""Start-up work that is done once for a job or a host, and not by each of hundreds of ranks."""

import socket
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub import constants as hub

from megatron_lite.parallel.agreement import on_every_rank
from megatron_lite.parallel.mesh import Mesh

Result = TypeVar("Result")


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
