"""The tutorial's commands as they are printed, on a recipe with fewer steps."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import ROOT, records


@pytest.mark.slow
def test_every_command_of_the_tutorial_runs(tmp_path):
    for folder in ("examples", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    recipe = yaml.safe_load((ROOT / "examples/tutorial.yaml").read_text())
    for stage in recipe["stages"]:
        stage.pop("epochs", None)
        stage |= {"train_iters": 3, "lr_warmup_iters": 1}
    (tmp_path / "examples/tutorial.yaml").write_text(yaml.safe_dump(recipe))

    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-euc", "".join(blocks)],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    home = tmp_path / "runs/tutorial"
    assert (home / "plot.png").stat().st_size
    card = (home / "chat-hf/README.md").read_text()
    for stage in ("main", "anneal", "long"):
        assert f"| {stage} | 3 | 6,144 |" in card
    assert "accuracy" in records(home / "run/chat", "tasks")[-1]["tasks"]["quiz"]
