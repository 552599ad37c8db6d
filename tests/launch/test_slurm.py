"""A real one-node Slurm (Debian's slurm-wlm and munge), on loopback and in a scratch folder."""

import os
import pty
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from megatron_lite.runtime.launch import LOOPBACK, free_port
from tests.launch.waiting import steps_logged, wait_until
from tests.support import ROOT, job, records, series

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(shutil.which, ["slurmctld", "slurmd", "munged"])) or os.geteuid() != 0,
        reason="needs Slurm and munge, as root",
    ),
]

CONFIG = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
NodeName={host} NodeAddr={address} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def ask(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def slurm():
    host = socket.gethostname().split(".")[0]
    address = socket.gethostbyname(host)
    if not address.startswith("127."):
        pytest.skip("Slurm listens on the host name's address, which is not loopback here")
    # Not under pytest's folder: munge wants a short path that everyone can reach.
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        values = {"host": host, "address": address, "ports": [free_port(), free_port()]}
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, **values))
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munged = [
            "munged",
            "--foreground",
            *(f"--{f}={folder}/munge.{e}" for f, e in files.items()),
        ]
        daemons = []
        try:
            for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
                daemons.append(psutil.Popen(command, stdin=subprocess.DEVNULL))
                wait_until((folder / "munge.socket").exists, 30)
            wait_until(lambda: "idle\n" in ask("sinfo", "--noheader", "--format=%T"), 60)
            ends = [end for daemon in daemons for end in daemon.net_connections()]
            assert {end.laddr.ip for end in ends} <= {address, LOOPBACK}
            yield
        finally:
            for daemon in reversed(daemons):
                family = [*daemon.children(recursive=True), daemon]
                daemon.terminate()
                for straggler in psutil.wait_procs(family, timeout=10)[1]:
                    straggler.kill()


@pytest.fixture
def submit(slurm, tmp_path):
    """Submits the launch script from a folder that is not the checkout."""
    jobs = []

    def submit(arguments, *options, **variables):
        script = [ROOT / "scripts/launch_slurm.sh", *arguments]
        command = ["sbatch", "--parsable", "--ntasks-per-node=2", "--output=log", *options, *script]
        environment = os.environ | {"PYTHON": sys.executable} | variables
        jobs.append(ask(*command, cwd=tmp_path, env=environment).strip())
        return jobs[-1]

    yield submit
    for job_id in jobs:
        subprocess.run(["scancel", "--quiet", job_id])
        wait_until(lambda job_id=job_id: has_ended(job_id))


def field(job_id, name):
    return ask("scontrol", "show", "job", job_id).split(f"{name}=")[1].split()[0]


def has_ended(job_id):
    return field(job_id, "JobState") not in ("PENDING", "RUNNING", "COMPLETING")


def test_srun_gives_one_ranks_losses(slurm, corpus, one_rank_losses, tmp_path):
    run = tmp_path / "run"
    output = ask("srun", "--ntasks=2", sys.executable, ROOT / "pretrain.py", *job(corpus, run))
    assert "(data 2," in output
    assert series(run) == one_rank_losses


def test_a_job_requeues_before_its_time_limit_until_the_run_is_finished(submit, corpus, tmp_path):
    run, model = tmp_path / "run", tmp_path / "model.yaml"
    model.write_text("train_iters: 1000000")
    arguments = job(corpus, run, train_iters=None, lr_decay_iters=10)
    job_id = submit(arguments, "--time=10", MARGIN_SECONDS="585", MODEL=str(model))
    wait_until(lambda: field(job_id, "Restarts") == "1" or has_ended(job_id))
    length = steps_logged(run) + 1  # So that the next turn finishes, however fast this machine is.
    model.write_text(f"train_iters: {length}")
    wait_until(lambda: has_ended(job_id))

    log = (tmp_path / "log").read_text()
    assert (field(job_id, "JobState"), field(job_id, "Restarts")) == ("COMPLETED", "1"), log
    assert "requeueing job" in log and "Resuming after step" in log
    assert (run / "finished").exists()
    assert [record["iteration"] for record in records(run)] == list(range(1, length + 1))


def test_sigusr1_requeues_and_scancel_does_not_and_both_save(submit, corpus, tmp_path):
    run = tmp_path / "run"
    job_id = submit(job(corpus, run, train_iters=10**6), "--time=20")
    wait_until(lambda: steps_logged(run) > 2 or has_ended(job_id))
    ask("scancel", "--batch", "--signal=USR1", job_id)
    wait_until(lambda: field(job_id, "Restarts") == "1" or has_ended(job_id))
    before = steps_logged(run)
    wait_until(lambda: steps_logged(run) > before + 2 or has_ended(job_id))
    ask("scancel", job_id)
    wait_until(lambda: has_ended(job_id))

    log = (tmp_path / "log").read_text()
    assert (field(job_id, "JobState"), field(job_id, "Restarts")) == ("CANCELLED", "1"), log
    steps = [record["iteration"] for record in records(run)]
    assert steps == list(range(1, len(steps) + 1))
    assert sorted(int(path.name[5:]) for path in run.glob("iter_*")) == [before, steps[-1]], log


def test_a_task_of_an_array_requeues_alone(submit, tmp_path):
    rank = tmp_path / "rank.sh"
    rank.write_text(
        "#!/bin/sh\ntrap 'exit 0' USR1\n"
        'touch "started-$SLURM_ARRAY_TASK_ID"\n'
        "while :; do sleep 0.2 || true; done\n"
    )
    rank.chmod(0o755)
    options = ("--array=0-1", "--ntasks-per-node=1", "--time=20")
    job_id = submit(["--save", "run"], *options, PYTHON=str(rank))
    wait_until(lambda: len(list(tmp_path.glob("started-*"))) == 2, 60)
    assert field(f"{job_id}_1", "JobId") == job_id  # The last task has the array's id.
    ask("scancel", "--batch", "--signal=USR1", f"{job_id}_1")
    wait_until(lambda: field(f"{job_id}_1", "Restarts") == "1", 60)
    assert (field(f"{job_id}_0", "JobState"), field(f"{job_id}_0", "Restarts")) == ("RUNNING", "0")


def test_a_rank_gets_the_cores_that_the_job_holds(submit, tmp_path):
    rank = tmp_path / "rank.sh"
    rank.write_text('#!/bin/sh\necho "cores $SLURM_CPUS_PER_TASK"\n')
    rank.chmod(0o755)
    job_id = submit(["--save", "run"], "--time=20", PYTHON=str(rank), RANKS_PER_HOST="1")
    wait_until(lambda: has_ended(job_id), 60)
    assert "cores 2" in (tmp_path / "log").read_text()


def test_srun_in_the_shell_of_srun_pty_is_one_job(slurm, tmp_path):
    (tmp_path / "show.py").write_text(
        "from megatron_lite.runtime.launch import detect_launch\n"
        "print(f'rank {detect_launch().rank} of {detect_launch().world_size}.', flush=True)\n"
    )
    show = f"{sys.executable} {tmp_path}/show.py >> {tmp_path}/log"
    keyboard, terminal = pty.openpty()
    try:
        typed = f"[ $SLURM_PROCID = 0 ] || exit 0; {show}; srun --overlap --ntasks=2 {show}"
        command = ["srun", "--ntasks=2", "--pty", "bash", "-c", typed]
        subprocess.run(command, stdin=terminal, stdout=terminal, timeout=120, check=True)
    finally:
        os.close(keyboard)
        os.close(terminal)
    alone, *together = re.findall(r"rank (\d) of (\d)", (tmp_path / "log").read_text())
    assert (alone, sorted(together)) == (("0", "1"), [("0", "2"), ("1", "2")])
