import os

import psutil
import pytest

from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.launch import Launch, detect_launch, export_rendezvous

STEP = {
    "SLURM_PROCID": "6",
    "SLURM_LOCALID": "2",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),3",
    "SLURM_STEP_NODELIST": "rack[1-2]gpu[03,09],cpu1",
    "SLURM_JOB_ID": "41",
}
TORCH = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
MPICH = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}.items()
}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, Launch()),
        ({"WORLD_SIZE": "8"}, Launch()),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, Launch()),  # a batch script
        (STEP, Launch("slurm", 6, 7, 2, 3)),
        (STEP | {"PMI_RANK": "6", "PMI_SIZE": "7"}, Launch("slurm", 6, 7, 2, 3)),
        (STEP | TORCH, Launch("torch", 3, 4, 1, 2)),
        (STEP | MPICH | {"WORLD_SIZE": "8"}, Launch("mpich", 3, 4, 1, 2)),
        (STEP | OPEN_MPI, Launch("openmpi", 3, 4, 1, 2)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(environment, expected):
    assert detect_launch(environment) == expected


@pytest.mark.parametrize(
    ("terminal", "task", "ranks"),
    [("/dev/pts/3", 1, 1), (None, 1, 7), ("/dev/pts/3", os.getpid(), 7)],
    ids=["typed in the shell", "under an srun typed in the shell", "srun --pty python"],
)
def test_only_the_shell_of_srun_pty_is_a_job_of_one_rank(monkeypatch, terminal, task, ranks):
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: terminal)
    environment = STEP | {"SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": str(task)}
    assert detect_launch(environment).world_size == ranks


def rendezvous(monkeypatch, environment):
    monkeypatch.setattr(os, "environ", dict(environment))
    export_rendezvous(detect_launch(environment))
    return os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]


def test_slurms_ranks_meet_on_the_first_host_at_a_port_for_their_step(monkeypatch):
    address, port = rendezvous(monkeypatch, STEP)
    assert address == "rack1gpu03"
    assert rendezvous(monkeypatch, STEP | {"SLURM_PROCID": "0", "SLURM_NODEID": "0"})[1] == port
    assert rendezvous(monkeypatch, STEP | {"SLURM_STEP_ID": "1"})[1] != port
    assert rendezvous(monkeypatch, STEP | {"MASTER_ADDR": "fast"}) == ("fast", port)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"RANK": "0"}, "WORLD_SIZE is not"),
        (TORCH, "set MASTER_ADDR and MASTER_PORT"),
        (TORCH | {"RANK": ""}, "RANK must be a whole number"),
        (TORCH | {"LOCAL_WORLD_SIZE": "gpu"}, "LOCAL_WORLD_SIZE must be a whole number"),
        (TORCH | {"RANK": "4"}, "RANK is 4, but ranks count from 0"),
    ],
)
def test_a_half_set_environment_is_named(monkeypatch, environment, message):
    with pytest.raises(UserError, match=message):
        rendezvous(monkeypatch, environment)
