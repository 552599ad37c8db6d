"""Real launchers start the real pretrain.py on two ranks."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_lite.runtime.launch import LOOPBACK, free_port
from tests.launch.waiting import steps_logged, wait_until
from tests.support import ROOT, finish, job, output_of, records, series, start_ranks

slow = pytest.mark.slow


def start(launcher, arguments, log):
    tools, script, port = Path(sys.executable).parent, ROOT / "pretrain.py", str(free_port())
    master = ["--master_addr", LOOPBACK, "--master_port", port]
    command = {
        "deepspeed": [tools / "deepspeed", "--num_gpus", "2", *master, script],
        "torchrun": [tools / "torchrun", "--nproc-per-node", "2", *master, script],
        "mpiexec": [tools / "mpiexec", "-hosts", LOOPBACK, "-n", "2", sys.executable, script],
        "script": [
            "env",
            "RANKS_PER_HOST=2",
            f"PYTHON={sys.executable}",
            ROOT / "scripts/launch_local.sh",
        ],
    }[launcher]
    with log.open("w") as file:
        return subprocess.Popen(
            [*command, *arguments], stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )


@pytest.mark.parametrize(
    "launcher",
    [
        "mpiexec",
        pytest.param("deepspeed", marks=slow),
        pytest.param("torchrun", marks=slow),
        pytest.param("script", marks=slow),
    ],
)
def test_two_ranks_give_one_ranks_losses(launcher, corpus, one_rank_losses, tmp_path):
    log = tmp_path / "log"
    assert finish([start(launcher, job(corpus, tmp_path / "run"), log)]) == [0], log.read_text()
    assert "(data 2," in log.read_text()
    assert series(tmp_path / "run") == one_rank_losses


@slow
@pytest.mark.parametrize("launcher", ["deepspeed", "torchrun", "mpiexec", "script"])
def test_bad_input_ends_every_rank_and_is_named_once(launcher, tmp_path):
    log = tmp_path / "log"
    assert finish([start(launcher, job(tmp_path / "absent", tmp_path / "run"), log)]) != [0]
    errors = [line for line in log.read_text().splitlines() if line.startswith("error:")]
    assert len(errors) == 1 and "absent" in errors[0], log.read_text()


@slow
@pytest.mark.parametrize(("launcher", "name"), [("script", "SIGTERM"), ("mpiexec", "SIGUSR1")])
def test_a_signal_to_the_launcher_saves_the_last_step(launcher, name, corpus, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    process = start(launcher, job(corpus, run, train_iters=10**6), log)
    try:
        wait_until(lambda: steps_logged(run) > 2 or process.poll() is not None)
        process.send_signal(getattr(signal, name))
    finally:
        statuses = finish([process], timeout=120)
    assert statuses == [0], log.read_text()
    assert (run / f"iter_{records(run)[-1]['iteration']:07}").is_dir()
    assert not (run / "finished").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="sets the priority of single threads")
def test_ranks_exit_cleanly_however_late_gloos_workers_run(corpus, tmp_path):
    script, logs = Path(__file__).with_name("late_gloo_workers.py"), tmp_path / "logs"
    ranks = start_ranks(2, job(corpus, tmp_path / "run", train_iters=2), logs, script)
    assert finish(ranks) == [0, 0], output_of(logs)
