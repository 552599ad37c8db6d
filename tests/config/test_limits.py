"""Input past a limit is refused at once. The commands run under a cap on memory and CPU time."""

import json
import subprocess
import sys

import pytest

from megatron_lite.config.options import options_of
from megatron_lite.config.parsing.yaml_file import parse_yaml
from megatron_lite.config.train import TrainConfig
from megatron_lite.runtime.errors import UserError
from tests.config.requests import SMALL
from tests.support import ROOT, write_corpus

CAPPED = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from megatron_lite import main
for line in json.load(sys.stdin):
    print(line, file=sys.__stderr__, flush=True)
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(said):
        status = main(["train", "--dry-run", *line.split()])
    print(json.dumps([status, said.getvalue()]))
"""
ALIASES = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 15)
)
YAML_FILES = {
    "aliases": (ALIASES + "license: *a14\n", "too large"),
    "alias as a key": ("a: &a [x]\n? *a\n: 1\n", "line 1: a key must be a name"),
    "merges": (
        "a0: &a0 {x: 1}\n"
        + "".join(f"a{n}: &a{n} {{<<: [{f'*a{n - 1}, ' * 20}]}}\n" for n in range(1, 9)),
        "too large",
    ),
    "long aliases": (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 1000}]\n", "too large"),
    "long": (f"a: [{'x,' * 2_000_000}]", "too large"),
    "cycle": ("a: &a [*a]\n", "nested too deeply"),
    "deep": ("a: " + "[" * 120 + "]" * 120, "nested too deeply"),
    "very deep": ("a: " + "[" * 100_000, "nested too deeply"),
}


def dry_runs(lines):
    done = subprocess.run(
        [sys.executable, "-c", CAPPED],
        input=json.dumps(lines),
        capture_output=True,
        text=True,
        cwd=ROOT,
        env={"OPENBLAS_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture
def small(tmp_path):
    return f"{SMALL} --train-iters 10 --data-path {write_corpus(tmp_path / 'corpus')}"


def test_what_has_no_end_is_refused_by_name(small, tmp_path):
    cases = {
        "--num-layers 1000000000": "--num-layers must be at most 10,000",
        "--global-batch-size 1e12": "--global-batch-size must be at most 10,000,000",
        "--global-batch-size 8 --rampup-batch-size 2 2 1e12": "counts samples, not tokens",
        "--tensor-model-parallel-size 1e18": "--tensor-model-parallel-size must be at most",
        f"--seed {'9' * 400}": "--seed must be at most",
        f"--lr {'9' * 400}": "--lr must be",
        f"--zero-tuning {'[' * 100_000}": "--zero-tuning must be",
    }
    for number, (text, words) in enumerate(YAML_FILES.values()):
        (tmp_path / f"{number}.yaml").write_text(text)
        cases[f"--config {tmp_path}/{number}.yaml"] = words
    results = dry_runs([f"{small} {line}" for line in cases])
    for words, (status, said) in zip(cases.values(), results, strict=True):
        assert status == 2 and words in said and len(said) < 600, said[:600]


@pytest.mark.slow
def test_every_number_at_its_largest_gives_a_plan_or_a_refusal(small):
    lines = [
        f"{small} --{name} {found.maximum or (2**63 - 1 if found.kind is int else 1e308)}"
        for name, found in options_of(TrainConfig).items()
        if found.kind in (int, float)
    ]
    for line, (status, said) in zip(lines, dry_runs(lines), strict=True):
        assert status in (0, 2) and "Traceback" not in said, (line, said)


def test_a_long_ramp_up_below_the_limit_is_planned(small):
    line = f"{small} --micro-batch-size 1 --global-batch-size 1536 --rampup-batch-size 16 16 1e8"
    assert dry_runs([line])[0][0] == 0


def test_yaml_values_stay_as_typed():
    text = "base: &b {revision: 1.10, config: no}\nset:\n  <<: *b\n  config: 010\n  split: ~\n"
    assert parse_yaml(text, "f")["set"] == {"revision": "1.10", "config": "010", "split": None}
    with pytest.raises(UserError, match="f, line 2: a is set again"):
        parse_yaml("a: 1\na: 2\n", "f")
