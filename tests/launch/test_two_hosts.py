"""Two hosts, as network namespaces that these tests make, with one link and no way out."""

import os
import shutil
import subprocess
import sys
import time
import uuid

import pytest

from tests.launch.waiting import steps_logged, wait_until
from tests.support import ROOT, finish, job, series

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("ip") or os.geteuid() != 0, reason="needs ip, as root"),
]
LINK, ADDRESSES = "link0", ("10.77.0.1", "10.77.0.2")
TIMEOUT_SECONDS = 30
LEAVING_SECONDS = 15  # for a rank to say why it ends, on a busy machine


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@pytest.fixture
def hosts():
    names = []
    try:
        for _ in ADDRESSES:
            ip("netns", "add", name := f"megatron-lite-{uuid.uuid4().hex[:8]}")
            names.append(name)
        ip("-n", names[0], "link", "add", LINK, "type", "veth", "peer", LINK, "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
            ip("-n", name, "link", "set", LINK, "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            ip("netns", "delete", name)


def start(hosts, arguments, folder):
    shared = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": LINK}
    processes, logs = [], [folder / f"{rank}.log" for rank in range(2)]
    for rank, host in enumerate(hosts):
        own = {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
        command = ["ip", "netns", "exec", host, sys.executable, ROOT / "pretrain.py", *arguments]
        with logs[rank].open("w") as log:
            environment = os.environ | shared | own
            processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    return processes, logs


def test_they_train_as_one_rank_does(hosts, corpus, one_rank_losses, tmp_path):
    processes, logs = start(hosts, job(corpus, tmp_path / "run"), tmp_path)
    assert finish(processes) == [0, 0], [log.read_text() for log in logs]
    assert series(tmp_path / "run") == one_rank_losses


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pipeline_model_parallel_size": 2},
        {"tensor_model_parallel_size": 2, "save_interval": 1},
    ],
    ids=["data", "pipeline", "tensor-while-saving"],
)
def test_cutting_the_link_ends_both_with_a_clear_message(hosts, corpus, tmp_path, options):
    run, minutes = tmp_path / "run", TIMEOUT_SECONDS / 60
    arguments = job(corpus, run, train_iters=10**6, distributed_timeout_minutes=minutes, **options)
    processes, logs = start(hosts, arguments, tmp_path)
    try:
        wait_until(lambda: steps_logged(run) > 2 or any(p.poll() is not None for p in processes))
        assert steps_logged(run) > 2, [log.read_text() for log in logs]
        ip("-n", hosts[1], "link", "set", LINK, "down")
    finally:
        cut_at = time.monotonic()
        statuses = finish(processes, timeout=TIMEOUT_SECONDS + LEAVING_SECONDS)
    assert time.monotonic() - cut_at < TIMEOUT_SECONDS + LEAVING_SECONDS
    assert statuses == [1, 1]
    for rank, log in enumerate(logs):
        assert f"rank {rank} lost contact with another rank" in log.read_text()
        assert "Traceback" not in log.read_text()
