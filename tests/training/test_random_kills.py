"""A job that is killed at random moments, over and over, ends as if it never had been."""

import pytest
from benchmarks.soak import PHASES, SoakFailure, differences, soak

from tests.support import job, train, write_corpus


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("layout", ["data", "expert-context-pipeline"])
def test_thirty_kills_change_nothing(layout, tmp_path):
    kills = soak(tmp_path, 30, layout, seed=0)
    assert {kill.phase for kill in kills} == set(PHASES)
    assert len({kill.resumed_from for kill in kills}) > 8


@pytest.mark.slow
def test_the_soak_sees_a_difference_and_a_launch_that_fails(tmp_path):
    corpus = write_corpus(tmp_path / "corpus")
    for name, lr in (("first", 3e-3), ("second", 3.0001e-3)):
        train(job(corpus, tmp_path / name, lr=lr, train_iters=3))
    assert "the weights head.output.weight" in differences(tmp_path / "first", tmp_path / "second")
    with pytest.raises(SoakFailure, match="Unknown flag --nonsense"):
        soak(tmp_path, 1, "data", seed=0, more=["--nonsense"])
