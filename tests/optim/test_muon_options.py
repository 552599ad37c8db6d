"""NVIDIA's options of Muon, apart from the runs in test_optimizers.py."""

import logging

import pytest
import torch

from megatron_lite import main
from megatron_lite.config.options import flatten
from megatron_lite.optim.muon import orthogonalized
from megatron_lite.training.plan.continuity import changed_options
from tests.config.requests import request, resolved
from tests.support import job, series, train, write_corpus

# What the tables of NVIDIA's Emerging-Optimizers make of the singular values 1e-7 and 0.01.
NVIDIAS = {
    "simple": (11, [0.0809142, 0.732373]),
    "quintic": (11, [0.0990723, 0.0758515]),
    "polar_express": (11, [0.00419465, 1.0]),
    "cans": (11, [0.0144921, 1.03287]),
    "aol": (11, [0.041397, -1.05478]),
    "deepseekv4": (11, [0.0158516, 1.0]),
    "cubic5": (5, [1.19324e-05, 1.02162]),
}


@pytest.mark.parametrize("name", NVIDIAS)
def test_the_coefficients_move_singular_values_as_nvidias_do(name):
    steps, expected = NVIDIAS[name]
    values = torch.tensor([1e-7, 1e-2, (1 - 1e-4) ** 0.5], dtype=torch.float64)
    found = orthogonalized(values.diag()[None], steps, name)[0].diag()
    assert found[:2].tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("line", "qkv", "gate_up"),
    [
        ("", True, True),
        ("--use-mcore-models", True, False),
        ("--use-mcore-models --muon-split-gate-up", True, True),
        ("--muon-no-split-qkv", False, False),
        ("--deepspeed", False, False),
    ],
)
def test_each_megatron_joins_the_matrices_that_it_holds_as_one(line, qkv, gate_up):
    flags = request(f"--optimizer muon {line}").config().optimizer
    assert (flags.muon_split_qkv, flags.muon_split_gate_up) == (qkv, gate_up)


def test_a_run_keeps_the_defaults_that_it_began_with(tmp_path, caplog):
    corpus = write_corpus(tmp_path / "corpus")
    options = {"optimizer": "muon", "train_iters": 4, "eval_iters": 0}
    train(job(corpus, tmp_path / "whole", **options))
    with caplog.at_level(logging.INFO):
        train(job(corpus, tmp_path / "run", **options, exit_interval=2))
    assert "NVIDIA's Megatron-LM has others: --muon-momentum 0.9" in caplog.text
    train(job(corpus, tmp_path / "run", **options, use_mcore_models=True))
    assert series(tmp_path / "run") == series(tmp_path / "whole")


def test_an_option_that_an_old_checkpoint_has_no_record_of_counts_as_a_change():
    config = resolved("--optimizer muon --muon-scale-mode unit_rms_norm")
    saved = {name: value for name, value in flatten(config).items() if name != "muon_scale_mode"}
    assert list(changed_options(saved, config)) == ["muon_scale_mode"]


def test_cubic5_needs_its_five_iterations(tmp_path, capsys):
    words = job(None, tmp_path, optimizer="muon", muon_coefficient_type="cubic5", dry_run=True)
    assert main(["train", *words]) == 2
    assert "Pass --muon-ns-steps 5" in capsys.readouterr().err
