"""The scripts' own logic, with stand-ins for pretrain.py and the schedulers' commands."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"

PRETRAIN = """
import json, os, signal, sys, time
flags = sys.argv[1:]
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
with open("ranks.log", "a") as log:
    log.write(json.dumps([sys.executable, *flags]) + "\\n")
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
    "squeue": 'echo "$LEFT"',
    "scontrol": f'if [ "$1" = show ]; then echo "   Command=$ORIGINAL"; else {RECORD} fi',
    "srun": RECORD + 'shift 7; exec "$@"',
    "qsub": RECORD,
    "qstat": "printf '    %s\\n' 'queue = prod' 'Account_Name = science' "
    '"Resource_List.walltime = $LEFT" "Resource_List.select = 1:ncpus=2:\n\tmem=1gb"',
}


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
        pytest.param("local", "SIGTERM", 2, marks=pytest.mark.slow),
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
