"""--load of a run that is still training, and prunes the checkpoint meanwhile."""

import shutil

import pytest

from megatron_lite.engine.engine import Engine
from megatron_lite.training import job as launch
from tests.support import GPT, job, series, train, write_corpus


@pytest.fixture
def flags(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", documents=100)
    tiny = {"model": GPT | {"num_layers": 1}, "train_iters": 3}
    train(job(corpus, tmp_path / "live", **tiny, save_interval=1))
    shutil.rmtree(tmp_path / "live/iter_0000003")
    return job(corpus, tmp_path / "branch", **tiny, load=tmp_path / "live")


def pruning_first(function, folder):
    def pruned(*arguments):
        shutil.rmtree(folder, ignore_errors=True)
        return function(*arguments)

    return pruned


def test_pruned_while_the_model_is_built(flags, tmp_path, monkeypatch):
    live = tmp_path / "live"
    monkeypatch.setattr(Engine, "__init__", pruning_first(Engine.__init__, live / "iter_0000002"))
    train(flags)
    assert series(tmp_path / "branch") == series(live)[2:]
    assert not list(live.glob(".iter_*"))


def test_pruned_before_it_is_verified_is_not_called_damaged(flags, tmp_path, monkeypatch, capsys):
    live = tmp_path / "live"
    monkeypatch.setattr(launch, "join", pruning_first(launch.join, live / "iter_0000002"))
    train(flags)
    assert series(tmp_path / "branch") == series(live)[1:]
    assert "is damaged" not in "".join(capsys.readouterr())
