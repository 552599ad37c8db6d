"""What this rank has asked of the others, read from torch's flight recorder. Any thread may ask."""

import json
import sys
import threading
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

# The recorder knows nothing of gloo's sends and receives, nor of setting up a communicator. A
# thread that stands still in one of these modules is waiting for those.
_COMMUNICATING = (
    "torch.distributed",
    "megatron_lite.engine.gloo",
    "megatron_lite.engine.pipeline_stage",
)


def started_collectives() -> dict[str, str]:
    """The number of the latest collective, by group."""
    groups = _dump(with_entries=False).get("pg_status", {})
    return {name: status["last_enqueued_collective"] for name, status in groups.items()}


def is_waiting() -> bool:
    """Whether this rank has begun an exchange that needs another rank to end."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is not None and frame.f_globals.get("__name__", "").startswith(_COMMUNICATING):
        return True
    if dist.get_backend() == "gloo":  # Its threads finish out of order, so no counter tells.
        return not all(entry["retired"] for entry in _dump(with_entries=True).get("entries", ()))
    # To list NCCL's entries torch queries CUDA, which can itself hang in a frozen job.
    groups = _dump(with_entries=False).get("pg_status", {}).values()
    return any(g["last_enqueued_collective"] != g["last_completed_collective"] for g in groups)


def _dump(*, with_entries: bool) -> dict[str, Any]:
    name = "_dump_nccl_trace_json" if dist.get_backend() == "nccl" else "_dump_fr_trace_json"
    return json.loads(getattr(c10d, name)(with_entries, False))
