"""Going on from a checkpoint, and never over another run."""

import math
import shutil

import pytest
import torch
import yaml

from megatron_lite import main
from megatron_lite.formats.checkpoint.store import find_checkpoint
from megatron_lite.training.steps.reporter import Reporter
from tests.support import GPT, job, records, series, train, weights, write_corpus

DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("data") / "corpus")


@pytest.fixture(scope="module")
def unbroken(corpus):
    train(job(corpus, corpus.parent / "unbroken", save_interval=3))
    return corpus.parent / "unbroken"


@pytest.fixture
def run(corpus, unbroken, tmp_path):
    """A run that has saved steps 3 and 6, and was killed after logging step 10."""
    shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("*09", "*10", "fin*"))
    return tmp_path / "run"


def refusal(arguments, capsys):
    capsys.readouterr()
    assert main(["train", *arguments]) == 2
    return capsys.readouterr().err


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


@pytest.mark.parametrize("options", [{}, {"bf16": True}, {"zero_stage": 3, "model": GPT}], ids=str)
def test_a_resumed_run_is_bit_identical_with_dropout_on(corpus, unbroken, tmp_path, options):
    train(job(corpus, tmp_path / "whole", **DROPOUT, **options))
    for step in (7, 10):  # The first half holds a validation, which must leave dropout on.
        assert not (tmp_path / "halves" / "finished").exists()
        train(job(corpus, tmp_path / "halves", exit_interval=7, **DROPOUT, **options))
        assert find_checkpoint(tmp_path / "halves").progress.iteration == step
    assert (tmp_path / "halves" / "finished").exists()
    for key in ("loss", "grad_norm", "lr", "valid_loss"):
        assert series(tmp_path / "halves", key) == series(tmp_path / "whole", key)
    assert series(tmp_path / "whole") != series(unbroken)
    halves, whole = (find_checkpoint(tmp_path / name).manifest for name in ("halves", "whole"))
    assert halves.files == whole.files


def test_steps_logged_after_the_checkpoint_appear_once(corpus, run, unbroken):
    train(job(corpus, run))
    assert [record["iteration"] for record in records(run)] == list(range(1, 11))
    assert series(run) == series(unbroken)
    assert series(run, "valid_loss") == series(unbroken, "valid_loss")
    assert yaml.safe_load((run / "lr_state_dict.yaml").read_text()) == {"iteration": 10, "lr": 3e-3}


def test_a_finished_run_is_left_as_it_is(corpus, unbroken, capsys):
    before = contents(unbroken)
    train(job(corpus, unbroken, save_interval=3))
    assert "complete, at step 10" in capsys.readouterr().err
    assert contents(unbroken) == before


def test_the_saved_config_repeats_the_run(unbroken, tmp_path):
    train(["--config", str(unbroken / "config.yaml"), "--save", str(tmp_path)])
    assert series(tmp_path) == series(unbroken)


def test_a_model_flag_that_is_left_out_is_named_and_kept(corpus, run, unbroken, capsys):
    train(job(corpus, run, swiglu=None, hidden_dropout=None))
    assert "so that is kept: --swiglu, --hidden-dropout 0.0." in capsys.readouterr().err
    assert series(run) == series(unbroken)


def test_model_flags_and_the_global_batch_come_from_the_checkpoint(corpus, run, unbroken):
    train(job(corpus, run, model={}, global_batch_size=None, micro_batch_size=4))
    assert series(run) == pytest.approx(series(unbroken), abs=1e-5)


@pytest.mark.parametrize(
    "change", [{"seed": 7}, {"hidden_dropout": 0.2}, {"weight_decay": 0}, {"finetune": True}]
)
def test_a_folder_with_another_run_is_refused_and_untouched(corpus, run, capsys, change):
    before = contents(run)
    assert "holds another run" in refusal(job(corpus, run, **change), capsys)
    assert contents(run) == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_size": 64}, "--hidden-size 64"),
        ({"seed": 7}, "--seed"),
        ({"optimizer": "sgd"}, "--no-load-optim"),
        ({"lr": 1e-2}, "--override-opt"),
        ({"load_tag": "iter_0000003"}, "another --save"),
    ],
)
def test_what_cannot_work_is_refused_even_when_asked_for(corpus, run, capsys, change, words):
    assert words in refusal(job(corpus, run, load=run, **change), capsys)


def test_another_model_in_a_used_folder_is_told_of_the_folder(corpus, run, capsys):
    assert main(["train", *job(corpus, run, model=GPT, num_layers=5)]) == 2
    error = capsys.readouterr().err
    assert str(run) in error and "choose another --save" in error


def test_changes_are_listed_and_a_new_schedule_really_applies(corpus, run, capsys):
    changes = {"lr": 0, "override_opt_param_scheduler": True, "global_batch_size": 4}
    train(job(corpus, run, load=run, **changes))
    assert "--global-batch-size 8 -> 4" in capsys.readouterr().err
    assert [record["consumed_samples"] for record in records(run)][5:] == [48, 52, 56, 60, 64]
    torch.testing.assert_close(weights(run), weights(run, "6"), atol=0, rtol=0)


def test_an_earlier_checkpoint_can_branch_into_another_folder(corpus, unbroken, tmp_path):
    for _ in range(2):
        train(job(corpus, tmp_path, load=unbroken, load_tag="iter_0000003", exit_interval=8))
    assert series(tmp_path) == series(unbroken)[3:]


def test_an_export_with_no_step_left_to_train_says_what_to_use(corpus, unbroken, tmp_path, capsys):
    train(job(corpus, tmp_path, load=unbroken, export_hf=True))
    assert f"convert --input {unbroken} --to hf" in capsys.readouterr().err


def test_finetune_takes_exact_weights_and_a_requeued_job_goes_on(corpus, unbroken, tmp_path):
    arguments = job(
        corpus, tmp_path, load=unbroken, finetune=True, lr=0, bf16=True, exit_interval=6
    )
    train(arguments)
    train(arguments)
    assert [record["iteration"] for record in records(tmp_path)] == list(range(1, 11))
    assert [record["iteration"] for record in records(tmp_path, "valid_loss")] == [0, 5, 10]
    assert series(tmp_path, "valid_loss")[0] == pytest.approx(
        series(unbroken, "valid_loss")[-1], 0.01
    )
    torch.testing.assert_close(weights(tmp_path), weights(unbroken), atol=0, rtol=0)


def test_without_optimizer_state_a_resume_needs_no_load_optim(corpus, unbroken, tmp_path, capsys):
    train(job(corpus, tmp_path, no_save_optim=True, exit_interval=6))
    assert not (tmp_path / "iter_0000006" / "optimizer").exists()
    assert "--no-load-optim" in refusal(job(corpus, tmp_path, load=tmp_path), capsys)
    train(job(corpus, tmp_path, load=tmp_path, no_load_optim=True))
    assert series(tmp_path)[6] == series(unbroken)[6]
    over_what_is_left = [3e-3 * (1 + math.cos(math.pi * step / 4)) / 2 for step in range(1, 5)]
    assert series(tmp_path, "lr")[6:] == pytest.approx(over_what_is_left)
    assert find_checkpoint(tmp_path).optimizer.scalars == {"step": 4}


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("weights/part_00000.safetensors", flip_a_byte),
        ("optimizer/exp_avg_sq/part_00000.safetensors", flip_a_byte),
        ("index.json", flip_a_byte),
        ("optimizer/exp_avg/part_00000.safetensors", lambda path: path.write_bytes(b"short")),
        ("weights/part_00000.safetensors", lambda path: path.unlink()),
        ("checkpoint.json", lambda p: p.write_text(p.read_text().replace(": 48,", ": 49,"))),
        ("checkpoint.json", lambda path: path.unlink()),
        ("tokenizer/megatron_lite_tokenizer.json", flip_a_byte),
    ],
)
def test_a_damaged_checkpoint_is_named_and_kept_aside(corpus, run, unbroken, capsys, file, damage):
    damage(run / "iter_0000006" / file)
    train(job(corpus, run))
    log = capsys.readouterr().err
    assert f"iter_0000006 is damaged ({file}" in log
    assert "Resuming after step 3" in log
    assert (run / "iter_0000006.damaged" / "weights").is_dir()
    assert series(run) == series(unbroken)


def test_a_run_never_starts_from_scratch_by_accident(corpus, run, tmp_path, capsys):
    for folder in run.glob("iter_*"):
        flip_a_byte(folder / "weights" / "part_00000.safetensors")
    assert "Every checkpoint" in refusal(job(corpus, run), capsys)
    for folder in run.glob("iter_*"):
        shutil.rmtree(folder)
    assert "checkpoints are gone" in refusal(job(corpus, run), capsys)

    new = tmp_path / "new"
    assert "does not exist" in refusal(job(corpus, new, load=tmp_path / "typo"), capsys)
    refusal(job(corpus, new, load=new, exit_on_missing_checkpoint=True), capsys)
    assert not new.exists()


def test_metrics_of_a_run_that_never_saved_are_kept(corpus, unbroken, tmp_path):
    for name in ("config.yaml", "metrics.jsonl"):
        shutil.copy(unbroken / name, tmp_path)
    train(job(corpus, tmp_path, train_iters=1))
    kept = (tmp_path / "metrics.jsonl.previous").read_bytes()
    assert kept == (unbroken / "metrics.jsonl").read_bytes()
    assert len(series(tmp_path)) == 1


def test_a_renamed_checkpoint_is_refused(corpus, run, capsys):
    (run / "iter_0000006").rename(run / "iter_0000007")
    assert "Rename it iter_0000006" in refusal(job(corpus, run), capsys)


def test_a_failed_evaluation_loses_no_step_and_is_made_up(corpus, unbroken, tmp_path, monkeypatch):
    for step in (5, 10):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            done = Reporter.evaluation

            def evaluation(reporter, iteration, split, done=done, step=step):
                1 / (iteration - step)
                done(reporter, iteration, split)

            patch.setattr(Reporter, "evaluation", evaluation)
            train(job(corpus, tmp_path, exit_interval=5))
        assert find_checkpoint(tmp_path).progress.iteration == step
    train(job(corpus, tmp_path))
    for key in ("loss", "valid_loss", "test_loss"):
        assert series(tmp_path, key) == series(unbroken, key)


def test_a_newer_format_is_refused_and_not_called_damaged(corpus, run, capsys):
    manifest = run / "iter_0000006" / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 9'))
    assert "Upgrade megatron_lite" in refusal(job(corpus, run), capsys)
