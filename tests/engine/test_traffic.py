"""Each axis sends what its formula says, by benchmarks/traffic.py."""

import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_no_axis_sends_more_than_it_must(precision):
    command = [sys.executable, ROOT / "benchmarks/traffic.py", "--precision", precision]
    table = subprocess.check_output([*command, "--ranks", "2", "--size", "tiny"], text=True)
    ratios = {row[:20].strip(): float(row.split()[-1]) for row in table.splitlines()[1:]}
    assert len(ratios) == 10
    assert 0.9 < ratios.pop("ZeRO-3") <= 1  # The last layers stay gathered between the passes.
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.05)
