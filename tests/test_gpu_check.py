"""scripts/gpu_check.sh, as far as a CPU can show it."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

PARTS = [
    *("llama-1b", "llama-1b-trainer", "llama3-8b", "llama3-8b-fp8", "llama-1b-packed"),
    *("kernels", "loss-curve", "tests", "experts", "layouts", "expert-layouts"),
    *("llama3-8b-packed", "llama3-8b-trainer"),
]


def check(folder, *arguments, **variables):
    """With pip cut off, so that an install would fail."""
    environment = os.environ | {"PYTHON": sys.executable, "PIP_NO_INDEX": "1", **variables}
    output = folder / "report.json"
    command = [ROOT / "scripts/gpu_check.sh", "--output", output, *arguments]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    return ended, json.loads(output.read_text())["parts"] if output.exists() else None


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_rehearsal_runs_every_part(tmp_path, whole):
    """The default run does not compile, and leaves out several ranks and parts that repeat code."""
    longer = ("layouts", "expert-layouts", "llama-1b-packed", "llama3-8b-packed", PARTS[-1])
    names = [name for name in PARTS if whole or name not in longer]
    chosen = [] if whole else ["--parts", *names]
    ended, parts = check(tmp_path, "--rehearse", *chosen, TORCHDYNAMO_DISABLE=str(int(not whole)))
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert [(name, part["status"]) for name, part in parts.items()] == [(n, "ok") for n in names]
    ours, peer = parts["llama-1b"], parts["llama-1b-trainer"]
    assert peer["our_speed_against_it"] == ours["tokens_per_second"] / peer["tokens_per_second"]
    assert ours["mfu"] is None and ours["peak_memory_gb"] > 0
    assert 0 < parts["llama3-8b-fp8"]["grad_norm_difference"] < 0.1
    assert parts["llama3-8b-fp8"]["speed_against_16_bits"] > 0
    assert len(parts["kernels"]["kernels"]) == 20
    if whole:
        assert len(parts["expert-layouts"]["layouts"]) > 1
        assert len(parts["layouts"]["layouts"]) == 5


@pytest.mark.slow
def test_a_failing_part_stops_no_other_and_a_missing_package_skips_its_own(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules['accelerate'] = None\n"
        "if '--reset-attention-mask' not in sys.orig_argv and 'train' in sys.orig_argv:\n"
        "    sys.modules['deepspeed'] = None\n"
    )
    names = ["llama-1b-trainer", "llama3-8b", "llama3-8b-packed"]
    ended, parts = check(tmp_path, "--rehearse", "--parts", *names, PYTHONPATH=str(tmp_path))
    assert ended.returncode == 1
    assert [part["status"] for part in parts.values()] == ["skipped", "failed", "ok"]
    assert "deepspeed" in parts["llama3-8b"]["reason"]


def test_without_a_gpu_it_says_so(tmp_path):
    ended, parts = check(tmp_path)
    assert (ended.returncode, parts) == (2, None)
    assert "sees no GPU" in ended.stderr and "--rehearse" in ended.stderr
