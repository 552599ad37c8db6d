import pytest

from tests.support import job, series, train, write_corpus


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "counting")


@pytest.fixture(scope="session")
def one_rank_losses(corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("one-rank") / "run"
    train(job(corpus, run))
    return pytest.approx(series(run), abs=1e-4)
