"""Joining the other ranks, and telling them when this one fails."""

import atexit
import os
import re
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch.distributed import distributed_c10d

from megatron_lite.engine.gloo import wait_for_idle_workers
from megatron_lite.engine.patching import patch
from megatron_lite.parallel.mesh import Group, Mesh
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.launch import LOOPBACK, Launch, export_rendezvous

Result = TypeVar("Result")
_STORE_PATIENCE_SECONDS = 3.0
_FAILURES, _HOST = "megatron_lite/failures", "megatron_lite/host/{}"  # keys in the store


def join(launch: Launch, timeout: timedelta) -> Mesh:
    """Bind this rank's device and meet the others. A process joins once; later calls are free."""
    # DeepSpeed calls collectives by their old names, and torch would say so at every call.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    accelerator = get_accelerator()
    device = torch.device(accelerator.device_name(_device_index(launch)))
    # DeepSpeed makes groups of its own without a timeout, and those would wait half an hour.
    patch(distributed_c10d, default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
    if not dist.is_initialized():
        backend = accelerator.communication_backend_name()
        if launch.local_size == launch.world_size:  # Then nothing need listen to the network.
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
        if launch.world_size > 1:
            export_rendezvous(launch)
        # DeepSpeed takes LOCAL_RANK for the device's index, and asserts that Open MPI's agrees.
        index = str(launch.local_rank if device.type == "cpu" else device.index or 0)
        os.environ["LOCAL_RANK"] = index
        if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
            os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = index
        accelerator.set_device(device.index or 0)
        dist.init_process_group(
            backend,
            timeout=timeout,
            rank=launch.rank,
            world_size=launch.world_size,
            store=_store(launch, timeout),
        )
        atexit.register(_leave)
        # We use none of DeepSpeed's operators. Each rank would run compilers to probe them all,
        # and then spend most of a minute building one.
        patch(deepspeed.ops, _probe_compatible_ops=dict)
        deepspeed.init_distributed(backend, auto_mpi_discovery=False, timeout=timeout)
    default_store().set(_HOST.format(launch.rank), socket.gethostname())
    return Mesh(device, Group(launch.rank, launch.world_size, dist.group.WORLD))


def _store(launch: Launch, timeout: timedelta) -> dist.Store | None:
    """Where the ranks meet. None leaves it to torch, whose store listens on every interface."""
    if launch.world_size == 1:
        return dist.HashStore()
    has_agent = (
        os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    )  # torchrun's is up already.
    if has_agent or launch.local_size != launch.world_size:
        return None
    port, listener = int(os.environ["MASTER_PORT"]), None
    if launch.rank == 0:
        try:
            listener = socket.create_server((LOOPBACK, port), backlog=launch.world_size).detach()
        except OSError as error:
            raise UserError(
                f"The ranks cannot meet on port {port}: {os.strerror(error.errno or 0)}. Choose "
                "another MASTER_PORT, or --master_port of the launcher."
            ) from None
    return dist.TCPStore(
        LOOPBACK, port, launch.world_size, launch.rank == 0, timeout, master_listen_fd=listener
    )


def _device_index(launch: Launch) -> int:
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        return 0
    visible = accelerator.device_count()
    if visible == 1 and launch.launcher != "torch":  # The scheduler gave each task its own.
        return 0
    if launch.local_rank >= visible:
        raise UserError(
            f"Local rank {launch.local_rank} has no device: this host shows {visible}. "
            "Start at most one rank for each."
        )
    return launch.local_rank


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    wait_for_idle_workers()


@contextmanager
def temporary_groups() -> Iterator[None]:
    """End the groups made in the block. Each has threads, and a process may run many jobs."""
    before = set(distributed_c10d._world.pg_map)
    yield
    for group in [group for group in distributed_c10d._world.pg_map if group not in before]:
        dist.destroy_process_group(group)


def is_lost_contact(error: BaseException) -> bool:
    """Whether another rank or the network failed. Most of NCCL's errors are this rank's own."""
    signs = (
        r"gloo.*(transport|context)|Connection (closed|reset)|[Tt]imed out|operation timeout"
        r"|ncclRemoteError"
    )
    return isinstance(error, dist.DistNetworkError | dist.DistStoreError) or (
        isinstance(error, RuntimeError) and re.search(signs, str(error)) is not None
    )


def is_first_to_fail() -> bool:
    """True on one rank of a failing job; also on any that can no longer ask the others."""
    stderr = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A store that is gone prints a C++ stack.
    try:
        return within(_STORE_PATIENCE_SECONDS, lambda: default_store().add(_FAILURES, 1)) == 1
    except (RuntimeError, ValueError, TimeoutError):  # It went down, or never came up.
        return True
    finally:
        os.dup2(stderr, 2)


def within(seconds: float, action: Callable[[], Result]) -> Result:
    """The result, or TimeoutError. Over a dead link, a call to the store never returns."""
    result: Future[Result] = Future()

    def act() -> None:
        try:
            result.set_result(action())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=act, daemon=True).start()
    return result.result(seconds)


def default_store() -> dist.Store:
    return distributed_c10d._get_default_store()


def hosts_of(ranks: Iterable[int]) -> list[str]:
    """Any one rank may ask, also about a rank that has frozen."""
    return [host.decode() for host in default_store().multi_get([*map(_HOST.format, ranks)])]
