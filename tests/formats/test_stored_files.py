"""What an earlier release stored still opens. Never regenerate a folder here: add a new one."""

import shutil
from pathlib import Path

import pytest

from tests.support import series, train


def test_a_run_in_version_1_formats_goes_on_as_it_did_then(tmp_path, monkeypatch):
    """Indexed data with its sidecar, a config, metrics and a checkpoint, three steps into six."""
    shutil.copytree(Path(__file__).with_name("v1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    train(["--config", "run/config.yaml", "--load", "run"])
    losses = [5.552304, 5.472397, 5.335417, 5.270716, 5.137350, 5.094039]
    assert series("run") == pytest.approx(losses, abs=1e-4)
    assert series("run", "valid_loss") == pytest.approx([5.273612, 5.100128], abs=1e-4)
