"""Which rank of how many this process is, under any launcher."""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from megatron_lite.runtime.errors import UserError, require

LOOPBACK = "127.0.0.1"

# Rank, world size, local rank and ranks on this host, as each launcher names them. An MPI or
# torchrun started inside a Slurm job inherits Slurm's variables, so Slurm comes last.
_VARIABLES = {
    "torch": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "openmpi": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "pals": ("PALS_RANKID", "", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
}
_MPI_LAUNCHERS = ("openmpi", "mpich", "pals")


@dataclass(frozen=True)
class Launch:
    launcher: str = "none"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def is_mpi(self) -> bool:
        return self.launcher in _MPI_LAUNCHERS


def mpi_world() -> Any:
    require("mpi4py", extra="mpi", needed_for="Running under mpiexec")
    from mpi4py import MPI

    return MPI.COMM_WORLD


def detect_launch(environment: Mapping[str, str] = os.environ) -> Launch:
    for launcher, (rank, size, local_rank, local_size) in _VARIABLES.items():
        if launcher == "slurm" and (size not in environment or _is_in_srun_shell(environment)):
            continue  # A batch script and the shell of `srun --pty` have SLURM_PROCID too.
        if rank not in environment or (launcher == "mpich" and local_rank not in environment):
            continue  # srun sets PMI_RANK without MPICH's other variables.
        if launcher == "pals":
            world_size = mpi_world().Get_size()
        elif size in environment:
            world_size = _number(environment, size)
        else:
            raise UserError(f"{rank} is set but {size} is not. Set both, or unset {rank}.")
        if launcher == "slurm":
            counts = slurm_tasks_by_host(environment["SLURM_STEP_TASKS_PER_NODE"])
            on_host = int(counts[_number(environment, "SLURM_NODEID")])
        else:
            stated = next(filter(environment.get, (local_size, "LOCAL_SIZE")), None)
            on_host = _number(environment, stated) if stated else 1
        own = _number(environment, rank)
        if own >= world_size:
            raise UserError(f"{rank} is {own}, but ranks count from 0 and there are {world_size}.")
        return Launch(launcher, own, world_size, _number(environment, local_rank), on_host)
    return Launch()


def _is_in_srun_shell(environment: Mapping[str, str]) -> bool:
    """The tasks of an srun typed in that shell inherit its variables, but not its terminal."""
    is_task = environment.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in environment and not is_task and bool(psutil.Process().terminal())


def _number(environment: Mapping[str, str], name: str) -> int:
    text = environment.get(name, "0")
    if not text.isdecimal():
        raise UserError(f"The variable {name} must be a whole number, not {text!r}.")
    return int(text)


def export_rendezvous(launch: Launch) -> None:
    """Set the variables by which torch and DeepSpeed find several ranks, so neither guesses."""
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        address, port = _agree_on_rendezvous(launch)
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=port)
    os.environ.update(
        RANK=str(launch.rank),
        WORLD_SIZE=str(launch.world_size),
        LOCAL_RANK=str(launch.local_rank),
        LOCAL_WORLD_SIZE=str(launch.local_size),
    )


def _agree_on_rendezvous(launch: Launch) -> tuple[str, str]:
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if launch.local_size == launch.world_size:
        address = address or LOOPBACK
    if launch.is_mpi:
        world = mpi_world()
        if world.Get_size() != launch.world_size:
            raise UserError(
                f"mpiexec started {launch.world_size} ranks but mpi4py sees {world.Get_size()}: "
                "it is built for another MPI. Reinstall it, or set MASTER_ADDR and MASTER_PORT."
            )
        return world.bcast((address or socket.gethostname(), port or str(free_port())), root=0)
    if launch.launcher == "slurm":
        # Steps of one job may share a host, so the port follows both numbers.
        step = int(os.environ["SLURM_JOB_ID"]) * 31 + int(os.environ.get("SLURM_STEP_ID", 0))
        first = first_slurm_host(os.environ["SLURM_STEP_NODELIST"])
        return address or first, port or str(20000 + step % 10000)
    raise UserError("RANK is set, so set MASTER_ADDR and MASTER_PORT to where rank 0 listens too.")


def first_slurm_host(node_list: str) -> str:
    """The first name in Slurm's compressed form: gpu[03-05,09],cpu1 gives gpu03."""
    first_of_each_range = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list)
    return first_of_each_range.split(",")[0]


def slurm_tasks_by_host(counts: str) -> list[str]:
    """Slurm's compressed form, spelled out: 2(x3),1 gives 2, 2, 2 and 1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [count for count, hosts in runs for _ in range(int(hosts or 1))]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])
