"""The scripts' own logic, with stand-ins for pretrain.py and the schedulers' commands."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"

PRETRAIN = """
import json, os, signal, sys, time
flags = sys.argv[1:]
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
with open("ranks.log", "a") as log:
    log.write(json.dumps([sys.executable, *flags]) + "\\n")
if "--meet" in flags:
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    print(*map(os.environ.get, names), file=open("places.log", "a"), flush=True)
if "--hang" in flags and os.environ["RANK"] == "1":
    time.sleep(100)
if "--wait" in flags:
    signal.sigwait([signal.SIGUSR1])
    time.sleep(0.2)
    open(f"saved-{os.getpid()}", "w")
elif "--exit-duration-in-mins" in flags and "--early" not in flags:
    time.sleep(60 * float(flags[flags.index("--exit-duration-in-mins") + 1]))
if "--finish" in flags:
    os.makedirs("my run", exist_ok=True)
    open("my run/finished", "w")
sys.exit(3 if "--fail" in flags else 0)
"""
RECORD = 'printf "%s\\n" "$@" > "$(basename "$0").log"\n'
COMMANDS = {
    "squeue": RECORD + 'echo "$LEFT"',
    "scontrol": f'if [ "$1" = show ]; then echo "   Command=$ORIGINAL"; else {RECORD} fi',
    "srun": RECORD + 'shift 7; case $1 in --cpus-*) shift; esac; exec "$@"',
    "qsub": RECORD,
    "qstat": "printf '    %s\\n' 'queue = prod' 'Account_Name = science' "
    '"Resource_List.walltime = $LEFT" "Resource_List.select = 1:ncpus=2:\n\tmem=1gb"',
}


def as_at_a_terminal():
    """A script cannot trap a signal that was ignored when it started."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Site:
    def __init__(self, folder):
        self.folder, self.checkout = folder, folder / "a checkout"
        shutil.copytree(SCRIPTS, self.checkout / "scripts")
        (self.checkout / "pretrain.py").write_text(PRETRAIN)
        commands = COMMANDS | {self.checkout / ".venv/bin/python": f'exec "{sys.executable}" "$@"'}
        for name, body in commands.items():
            path = folder / "bin" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"#!/bin/sh\n{body}\n")
            path.chmod(0o755)
        (folder / "nodes").write_text("localhost\n" * 4)

    def start(self, kind, *flags, **variables):
        script = original = self.checkout / f"scripts/launch_{kind}.sh"
        if kind == "slurm":
            script = shutil.copy(original, self.folder / "slurm_script")
        environment = {
            "PATH": f"{self.folder}/bin:{Path(sys.executable).parent}:{os.defpath}",
            "SAVE": "my run",
            "RANKS_PER_HOST": "2",
            "LEFT": "00:05:01",
            "ORIGINAL": str(original),
            "SLURM_JOB_ID": "7",
            "SLURM_JOB_NUM_NODES": "3",
            "PBS_JOBID": "7.server",
            "PBS_O_WORKDIR": str(self.folder),
            "PBS_NODEFILE": "nodes",
            "HYDRA_LAUNCHER": "fork",
            "HYDRA_RMK": "user",
        }
        return subprocess.Popen(
            [script, *flags],
            cwd=self.folder,
            env=environment | variables,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=as_at_a_terminal,
        )

    def run(self, *words, **variables):
        with self.start(*words, **variables) as process:
            self.errors = process.communicate(timeout=120)[1]
        return process.returncode

    def log(self, name):
        path = self.folder / f"{name}.log"
        return path.read_text().splitlines() if path.exists() else []

    def ranks(self):
        return [json.loads(line)[1:] for line in self.log("ranks")]

    def requeued(self):
        return bool(self.log("scontrol") or self.log("qsub"))


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_variables_become_flags_and_further_flags_pass_unchanged(site):
    further = ["--log", "two words", "$(touch x)", "*", "--early"]
    layout = {"TP": "2", "PP": "3", "ZERO_STAGE": "1", "MICRO_BATCH": "4", "GLOBAL_BATCH": "8"}
    assert site.run("local", *further, MODEL="m.yaml", TIME_LIMIT="1-02:08:30", **layout) == 0
    expected = [
        *("--config", "m.yaml", "--tensor-model-parallel-size", "2"),
        *("--pipeline-model-parallel-size", "3", "--zero-stage", "1", "--micro-batch-size", "4"),
        *("--global-batch-size", "8", "--save", "my run", "--exit-duration-in-mins", "1563.51"),
    ]
    assert site.ranks() == [expected + further] * 2


def test_slurm_starts_its_tasks_with_the_checkouts_python(site):
    variables = {"RANKS_PER_HOST": "", "SLURM_GPUS_ON_NODE": "4", "LEFT": "UNLIMITED"}
    assert site.run("slurm", MODEL="llama2-7b", **variables) == 0
    assert site.log("srun") == [
        *("--nodes", "3", "--ntasks", "12", "--ntasks-per-node", "4", "--kill-on-bad-exit=1"),
        *(f"{site.checkout}/.venv/bin/python", f"{site.checkout}/pretrain.py"),
        *("--preset", "llama2-7b", "--save", "my run"),
    ]
    assert not site.requeued()


def test_slurm_requeues_a_run_that_ran_out_of_time(site):
    assert site.run("slurm") == 0
    assert site.log("scontrol") == ["requeue", "7"]


def test_a_task_of_a_slurm_array_requeues_only_itself(site):
    assert site.run("slurm", SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="0") == 0
    assert site.log("scontrol") == ["requeue", "7_0"]
    assert "7_0" in site.log("squeue")


@pytest.mark.parametrize(
    ("variables", "cpus"),
    [
        ({"SLURM_CPUS_PER_TASK": "4"}, 4),
        ({}, 18),
        ({"SLURM_CPUS_PER_TASK": "36"}, 18),
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_THREADS_PER_CORE": "1"}, 4),
        ({"SLURM_THREADS_PER_CORE": "1"}, None),
        ({"SLURM_CPUS_PER_GPU": "4"}, None),
    ],
)
def test_srun_gives_each_rank_its_share_of_the_cores(site, variables, cpus):
    assert site.run("slurm", "--early", SLURM_JOB_CPUS_PER_NODE="72(x2),36", **variables) == 0
    passed = [word for word in site.log("srun") if word.startswith("--cpus")]
    assert passed == ([f"--cpus-per-task={cpus}"] if cpus else [])


def test_pbs_submits_to_the_routing_queue_and_depends_on_no_array_member(site):
    assert site.run("pbs", PBS_O_QUEUE="routing", PBS_JOBID="7[2].server") == 0
    assert site.log("qsub")[:5] == ["-V", "-q", "routing", "-A", "science"]


def test_local_ranks_meet_on_loopback_and_two_ctrl_c_end_them(site):
    with site.start("local", "--meet", "--hang", MASTER_ADDR="elsewhere") as process:
        while len(site.log("places")) < 2 and process.poll() is None:
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        listening = family[0].net_connections()
        process.send_signal(signal.SIGINT)
        assert "Press Ctrl-C again" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) == 130
    assert not listening
    assert sorted(site.log("places")) == ["0 0 2 2 127.0.0.1", "1 1 2 2 127.0.0.1"]
    assert not any(member.is_running() for member in family)


def test_a_failed_local_rank_ends_the_others_and_gives_its_status(site):
    assert site.run("local", "--fail", "--hang") == 3


def test_pbs_submits_the_same_job_again(site):
    assert site.run("pbs", "--name", "two words", QSUB_FLAGS="-m e") == 0
    assert len(site.ranks()) == 2
    assert site.log("qsub") == [
        *("-V", "-W", "depend=afterany:7.server", "-q", "prod", "-A", "science"),
        *("-l", "select=1:ncpus=2:mem=1gb", "-l", "walltime=00:05:01", "-m", "e"),
        *("--", f"{site.checkout}/scripts/launch_pbs.sh", "--name", "two words"),
    ]


@pytest.mark.parametrize("kind", ["slurm", "pbs"])
@pytest.mark.parametrize(
    ("flags", "left", "status"),
    [
        (["--finish", "--save", "my run"], "5:01", 0),
        (["--fail"], "5:01", 3),
        (["--early"], "9:00", 0),
    ],
)
def test_no_other_ending_is_requeued(site, kind, flags, left, status):
    assert site.run(kind, *flags, SAVE="overridden", LEFT=left) == status
    assert not site.requeued()


@pytest.mark.parametrize(
    ("kind", "name", "ranks"),
    [
        ("local", "SIGTERM", 2),
        ("local", "SIGINT", 2),
        ("local", "SIGHUP", 2),
        ("slurm", "SIGTERM", 1),
        ("slurm", "SIGUSR1", 1),
        ("pbs", "SIGUSR1", 2),
    ],
)
def test_a_signal_to_the_script_lets_every_rank_save(site, kind, name, ranks):
    with site.start(kind, "--wait", LEFT="9:00") as process:
        while len(site.ranks()) < ranks and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(getattr(signal, name))
        assert process.wait(timeout=60) == 0
    assert len(list(site.folder.glob("saved-*"))) == ranks
    assert site.requeued() == (name == "SIGUSR1")


@pytest.mark.parametrize(
    ("kind", "variables", "message"),
    [
        ("local", {"SAVE": ""}, "Set SAVE"),
        ("local", {"TIME_LIMIT": "2h"}, "TIME_LIMIT must be"),
        ("pbs", {"RANKS_PER_HOST": "two"}, "RANKS_PER_HOST must be a whole number"),
        ("slurm", {"MARGIN_SECONDS": "400"}, "lower MARGIN_SECONDS"),
    ],
)
def test_bad_variables_are_named(site, kind, variables, message):
    assert site.run(kind, **variables) == 2
    assert message in site.errors
    assert not site.ranks()
