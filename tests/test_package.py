"""The project as a user installs it."""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

import megatron_lite
from megatron_lite.runtime.launch import free_port
from tests.support import ROOT, series


def test_every_public_name_exists():
    assert all(hasattr(megatron_lite, name) for name in megatron_lite.__all__)


def test_the_docs_list_the_packages_in_the_order_that_import_linter_checks():
    order = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    assert order == contracts["contracts"][0]["layers"]


def test_links_between_the_docs_lead_somewhere():
    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("data_lists/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, file, anchor))
    assert not broken


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.slow
@pytest.mark.parametrize(("origin", "ranks"), [("wheel", 1), ("git", 2)])
def test_installed_outside_the_checkout_it_trains_a_preset(tmp_path, origin, ranks):
    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    run("git", "clone", "--quiet", ROOT, "clone")
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    python = tmp_path / "env/bin/python"
    target = f"git+file://{tmp_path}/clone"
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./clone")
        target = next(tmp_path.glob("*.whl"))
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", target)
    shutil.rmtree(tmp_path / "clone")
    # The dependencies are borrowed. A .pth file does not bring the checkout's own along.
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    command = [tmp_path / "env/bin/megatron-lite", "train", "--preset", "shakespeare-char"]
    command += ["--train-data", Path(ast.__file__), "--save", "run", "--micro-batch-size", "6"]
    command += ["--train-iters", "10", "--lr-warmup-iters", "2", "--log-interval", "5"]
    if ranks > 1:
        launcher = [python, "-m", "deepspeed.launcher.runner", "--num_gpus", str(ranks)]
        command = [*launcher, "--master_port", str(free_port()), *command]
    run(*command)
    first, last = series(tmp_path / "run")
    assert last < first
    assert series(tmp_path / "run", "world_size") == [ranks, ranks]
