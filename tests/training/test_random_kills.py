"""A job that is killed at random moments, over and over, ends as if it never had been."""

import random
import time

import pytest

from megatron_lite.formats.checkpoint.store import find_checkpoint
from tests.support import finish, job, output_of, records, series, start_ranks, write_corpus

KILLS, STEPS = 30, 240


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_thirty_kills_change_nothing(tmp_path):
    corpus, run, logs = write_corpus(tmp_path / "corpus"), tmp_path / "run", tmp_path / "logs"
    # It saves at every other step, so many kills land inside a save or a deletion.
    options = {"train_iters": STEPS, "save_interval": 2, "keep_last": 2, "micro_batch_size": 4}
    options |= {"hidden_dropout": 0.1, "attention_dropout": 0.1, "eval_interval": 7}
    assert finish(start_ranks(2, job(corpus, tmp_path / "unbroken", **options), logs)) == [0, 0]

    moments, interrupted_saves = random.Random(0), 0
    for _ in range(KILLS):
        ranks = start_ranks(2, job(corpus, run, **options), logs)
        steps = moments.randrange(8)  # 0 kills it as it loads and rewrites its files.
        while not ("Training " in (log := output_of(logs)) and log.count("elapsed_time") >= steps):
            assert all(rank.poll() is None for rank in ranks), log
            time.sleep(0.005)
        time.sleep(moments.uniform(0, 0.04))
        for rank in moments.sample(ranks, 2):
            rank.kill()
        assert finish(ranks) == [-9, -9]
        interrupted_saves += any(run.glob(".iter_*"))
    assert finish(start_ranks(2, job(corpus, run, **options), logs)) == [0, 0], output_of(logs)

    print(f"{interrupted_saves} of {KILLS} kills landed inside a save")
    assert interrupted_saves > 0
    assert (
        find_checkpoint(run).manifest.files == find_checkpoint(tmp_path / "unbroken").manifest.files
    )
    assert [record["iteration"] for record in records(run)] == list(range(1, STEPS + 1))
    for key in ("loss", "valid_loss"):
        assert series(run, key) == series(tmp_path / "unbroken", key)
    assert not list(run.glob("*damaged*"))
