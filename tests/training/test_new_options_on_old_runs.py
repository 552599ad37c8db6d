"""Options that release 0.1.0 did not have, given to a run that it stored."""

import shutil

import pytest

from megatron_lite import main
from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.formats.launches_file import read_launches
from megatron_lite.training.plan.prepare import prepare_run
from tests.support import ROOT, train

SAME = ["--config", "run/config.yaml"]
GROUPS = ["--parameter-groups", "layers.* lr_mult=2"]


@pytest.fixture(autouse=True)
def _stored_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/v1", tmp_path / "v1"))


@pytest.mark.parametrize("flags", [GROUPS, ["--z-loss", "0.1"], ["--mock-data"]])
def test_they_make_it_another_run(capsys, flags):
    assert main(["train", *SAME, *flags, "--data-cache-path", "cache", "--dry-run"]) == 2
    message = capsys.readouterr().err
    assert "holds another run" in message
    assert flags[0] in message


def test_with_load_the_change_is_recorded_and_an_earlier_branch_lacks_it(tmp_path):
    train([*SAME, *GROUPS, "--load", "run", "--exit-interval", "4"])
    changed = read_launches(tmp_path / "v1/run")[-1]["changed_options"]
    assert changed["parameter_groups"] == [[], ["layers.* lr_mult=2.0"]]
    (branch,) = read_requests([*SAME, "--load", "run", "--load-tag", "3", "--save", "branch"])
    assert prepare_run(branch, 1).config.optimizer.parameter_groups == ()
