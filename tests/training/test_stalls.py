"""Naming a rank that is frozen or slow."""

import json
import os
import signal
import socket
import time

import pytest

from megatron_lite.formats.launches_file import read_launches
from megatron_lite.monitoring.stragglers import Stragglers
from megatron_lite.training.stalls import Answer, verdict
from tests.config.requests import resolved
from tests.support import job, run_on_ranks, write_corpus

HOST = socket.gethostname()


def hosts(ranks):
    return [f"host{rank // 8}" for rank in ranks]


def test_the_verdict_names_only_ranks_that_wait_for_nobody():
    answers = dict.fromkeys(range(4096), Answer("in step 7 (phase: backward)", True))
    assert verdict(answers, 4096, hosts).startswith("Every rank waits for another")
    answers[77] = Answer("in step 7 (phase: data)", False)
    assert verdict(answers, 4096, hosts) == (
        "Rank 77 on host9 did not arrive. It is in step 7 (phase: data), and waits for no other "
        "rank. Waiting: 4,095 ranks in step 7 (phase: backward)."
    )
    text = verdict(answers, 4106, hosts)
    assert text.startswith("Rank 4096 on host512 did not arrive. It does not answer")
    assert "rank 4103 on host512 and 2 more" in text and "77" not in text


def test_only_a_rank_that_stays_slower_than_its_stage_is_warned_of(monkeypatch):
    config = resolved("--pipeline-model-parallel-size 2", world_size=4)
    stragglers, warnings = Stragglers(config, "abcd"), []
    monkeypatch.setattr(
        "megatron_lite.monitoring.stragglers.logger.warning", lambda _, text: warnings.append(text)
    )

    def line(*seconds):
        return stragglers.summary([{"forward": each} for each in seconds], 10, 5.0)

    for own in (2, 2, 1, 2, 1.1, 1.1, 1.1, 2, 2):  # The last stage simply has more work.
        values = line(1, own, 3, 3)
    assert values == {"slowest_rank": 1, "slowest_rank_margin": 1.0} and not warnings
    for _ in range(3):
        line(1, 2, 3, 3)
    assert warnings == ["rank 1 on b (+100%)"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("culprit", "fault", "layout"),
    [
        (1, "stop", {}),
        (0, "stop", {}),
        (0, "sleep", {"tensor_model_parallel_size": 2}),
        (1, "sleep", {"pipeline_model_parallel_size": 2}),
        (1, "sleep", {}),
    ],
    ids=str,
)
def test_a_frozen_rank_is_named(tmp_path, culprit, fault, layout):
    run, other = tmp_path / "run", 1 - culprit
    arguments = job(write_corpus(tmp_path / "a"), run, distributed_timeout_minutes=0.3, **layout)
    environment = {"FREEZE": json.dumps([culprit, fault])}
    statuses = run_on_ranks(2, [arguments], tmp_path, __file__, environment, grace=2)
    log = (tmp_path / f"{other}.log").read_text()
    assert (statuses[other], statuses[culprit]) == (1, -9), log
    named = f"Rank {culprit} on {HOST} did not arrive."
    # NCCL ends the process at the timeout, so the first of these has to come before it.
    assert log.index(f"warning: The job has stalled. {named}") < log.index(f"error: {named}")
    assert "in step 3 (phase: " in log.partition("error:")[2] and "Traceback" not in log
    stacks = run / "stacks/launch1"
    assert named in (stacks / "verdict.txt").read_text()
    assert "train_step" in (stacks / f"rank{other}.txt").read_text()
    if fault == "sleep":
        assert "It is in step 3 (phase: forward), and waits for no other rank." in log
        assert "in freezing" in (stacks / f"rank{culprit}.txt").read_text()
    (launch,) = read_launches(run)
    assert named in launch["reason"] if culprit else launch["outcome"] == "running or killed"


if __name__ == "__main__":
    from megatron_lite.engine.engine import Engine
    from megatron_lite.model.decoder import Decoder
    from tests.run_jobs import run_jobs

    frozen_rank, how = json.loads(os.environ["FREEZE"])
    steps, train_step, forward = [], Engine.train_step, Decoder.forward

    def counting(*arguments):
        steps.append(arguments[3])
        return train_step(*arguments)

    def freezing(*arguments, **options):
        if steps[-1:] == [3] and os.environ["RANK"] == str(frozen_rank):
            os.kill(os.getpid(), signal.SIGSTOP) if how == "stop" else time.sleep(600)
        return forward(*arguments, **options)

    Engine.train_step, Decoder.forward = counting, freezing
    run_jobs()
