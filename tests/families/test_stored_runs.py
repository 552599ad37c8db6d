"""Runs that a release trained through transformers, of families that our decoder also covers."""

import shutil
from pathlib import Path

import pytest

from megatron_lite import main
from tests.formats.models import convert, read_json
from tests.support import series, train

STORED = Path(__file__).parents[1] / "formats/v1_families"
RUNS = read_json(STORED / "expected.json")


@pytest.mark.parametrize("name", RUNS)
def test_a_run_generates_converts_and_goes_on_as_it_did_then(name, tmp_path, monkeypatch, capsys):
    """Two steps into four. The paths in its files are relative, so that they can be moved."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    then, run = RUNS[name], f"runs/{name}"
    assert convert(run, "plain", "hf", *["--merge-lora"] * name.endswith("lora")) == 0
    flags = [
        "--prompt",
        "1 + 2 =",
        "--max-new-tokens",
        "6",
        "--temperature",
        "0",
        "--device",
        "cpu",
    ]
    for model in (run, "plain"):  # The second is run by our decoder.
        capsys.readouterr()
        assert main(["generate", "--model", model, *flags]) == 0
        assert capsys.readouterr().out == then["generated"]
    train(then["flags"].split())
    said = "".join(capsys.readouterr())
    assert "Resuming after step 2" in said and "LoRA runs in transformers" not in said
    assert series(run) == pytest.approx(then["losses"], abs=1e-4)


def test_a_balancing_loss_that_the_release_left_out_is_announced_once(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    flags, warning = RUNS["qwen3_moe_lora"]["flags"].split(), "without its load-balancing loss"
    train([*flags, "--exit-interval", "3"])
    assert warning in "".join(capsys.readouterr())
    train(flags)
    said = "".join(capsys.readouterr())
    assert "Resuming after step 3" in said and warning not in said
    assert len(series("runs/qwen3_moe_lora", "seq_load_balancing_loss")) == 2
