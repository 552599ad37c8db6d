"""<save>/hf follows its run, and takes the place of nothing else."""

import json
import shutil

import pytest
import torch

from megatron_lite import main
from megatron_lite.formats.checkpoint.store import find_checkpoint
from megatron_lite.formats.output_record import RECORD_FILE
from tests import support
from tests.backends.tiny_transformers import job, save_tiny
from tests.formats.models import convert, gap, load_hf, read_json
from tests.formats.stand_in_hub import hub
from tests.formats.test_output_folder import contents, put
from tests.support import train, write_corpus

__all__ = ["hub"]


def tuning(base, run, **options):
    return job(base, run, **{"no_export_hf": None, "train_iters": 1} | options)


def pretraining(run, **options):
    corpus = write_corpus(run.parent / "corpus", documents=100)
    return support.job(corpus, run, **{"train_iters": 1, "lr_decay_style": "constant"} | options)


def is_of_newest_step(run):
    return gap(load_hf(run / "hf"), find_checkpoint(run), torch.arange(12)[None]) < 1e-5


@pytest.mark.parametrize("place", ["its base", "a checkpoint", "a file"])
def test_a_new_run_does_not_move_into_a_model(place, tmp_path, capsys):
    save = base = save_tiny(tmp_path / "base", "llama")
    if place == "a checkpoint":
        assert convert(base, tmp_path / "native", "native", "--no-verify") == 0
        save = find_checkpoint(tmp_path / "native").path
    elif place == "a file":
        save = base / "config.json"
    before = contents(save if save.is_dir() else base)
    assert main(["train", *tuning(base, save)]) == 2
    said = "holds a Hugging Face model" if place == "its base" else f"is {place}"
    assert f"--save {save} {said}" in capsys.readouterr().err
    assert contents(save if save.is_dir() else base) == before


def test_publishing_a_run_folder_names_its_export(hub, tmp_path, capsys):
    run = tmp_path / "run"
    train(tuning(save_tiny(tmp_path / "base", "llama"), run))
    assert main(["publish", "--input", str(run), "--push-to-hub", "me/run"]) == 2
    assert f"pass --input {run / 'hf'}." in capsys.readouterr().err and not hub.repos


def test_a_run_that_shares_a_folder_with_a_model_goes_on(tmp_path, capsys):
    """Release 0.1.0 let runs begin there, and left unstored that --hf-model implies the export."""
    base, run = save_tiny(tmp_path / "base", "llama"), tmp_path / "run"
    options = {"lr_decay_style": "constant"}
    train(tuning(base, run, no_export_hf=True, **options))
    shutil.copytree(base, run, dirs_exist_ok=True)
    train(tuning(base, run, train_iters=2, **options))
    assert find_checkpoint(run).progress.iteration == 2
    log = "".join(capsys.readouterr())
    assert "Changed since the checkpoint" in log and "--export-hf" not in log


@pytest.mark.parametrize("place", ["the base", "a link to the base", "a link to notes", "a model"])
def test_what_else_lies_at_hf_is_refused_before_training(place, tmp_path, capsys):
    run = tmp_path / "project"
    base = save_tiny(run / "hf" if place == "the base" else tmp_path / "base", "llama")
    run.mkdir(exist_ok=True)
    put(tmp_path, "notes/thesis.txt")
    if "link" in place:
        (run / "hf").symlink_to(base if "base" in place else tmp_path / "notes")
    elif place == "a model":
        assert convert(base, run / "hf", "hf", "--no-verify") == 0
    before = contents(run / "hf")
    assert main(["train", *tuning(base, run, lora_rank=2)]) == 2
    assert "--no-export-hf" in capsys.readouterr().err
    assert contents(run / "hf") == before and not find_checkpoint(run)


@pytest.mark.parametrize("writer", ["train", "convert", "release 0.1.0"])
def test_the_export_follows_an_extended_run_and_spares_what_was_added(writer, tmp_path):
    run = tmp_path / "run"
    arguments = pretraining(run, export_hf=writer == "train")
    train(arguments)
    if writer != "train":
        assert convert(run, run / "hf", "hf", "--no-verify") == 0
    if writer == "release 0.1.0":
        (run / "hf" / RECORD_FILE).unlink()
    put(run / "hf", ".git/HEAD", "notes.txt")
    before = contents(run / "hf")
    (run / "hf/README.md").write_bytes(before["README.md"] + b"\nMy findings.")
    edited = contents(run / "hf")
    train(arguments)
    assert contents(run / "hf") == edited
    (run / "hf/README.md").write_bytes(before["README.md"])

    train(pretraining(run, load=run, train_iters=2))
    after = contents(run / "hf")
    assert is_of_newest_step(run) and after["model.safetensors"] != before["model.safetensors"]
    assert after.keys() == before.keys() | {RECORD_FILE}
    assert after[".git/HEAD"] == after["notes.txt"] == b"mine"


def test_a_link_may_lead_to_this_runs_export_and_not_to_anothers(tmp_path, capsys):
    first, second, disk = tmp_path / "first", tmp_path / "second", tmp_path / "disk"
    for folder in (first, disk):
        folder.mkdir()
    (first / "hf").symlink_to(disk)
    train(pretraining(first, export_hf=True))
    train(pretraining(first, train_iters=2))
    assert (first / "hf").is_symlink() and is_of_newest_step(first)
    shutil.copytree(first, second, symlinks=True)
    before = contents(disk)
    assert main(["train", *pretraining(second, load=second, train_iters=3)]) == 2
    assert "holds something else" in capsys.readouterr().err and contents(disk) == before


def test_a_resumed_run_keeps_merging_its_adapters(tmp_path):
    base, run = save_tiny(tmp_path / "base", "llama"), tmp_path / "run"
    train(tuning(base, run, lora_rank=2, merge_lora=True, train_iters=2, exit_interval=1))
    train(tuning(base, run, lora_rank=2, train_iters=2, load=run, hf_model=None))
    assert (run / "hf/config.json").exists() and not (run / "hf/adapter_config.json").exists()


def test_finetuning_a_checkpoint_on_chats_ends_with_an_export(tmp_path):
    base, run = save_tiny(tmp_path / "base", "llama"), tmp_path / "run"
    assert convert(base, tmp_path / "pretrained", "native", "--no-verify") == 0
    train(tuning(base, run, hf_model=None, load=tmp_path / "pretrained", finetune=True))
    assert is_of_newest_step(run)


def test_an_adapter_goes_only_to_a_private_repository_and_without_its_bases_path(hub, tmp_path):
    base, run = save_tiny(tmp_path / "base", "llama"), tmp_path / "run"
    arguments = tuning(base, run, lora_rank=2, push_to_hub="me/tuned")
    repository = hub.repos["me/tuned"] = {"private": False, "files": {}}
    assert main(["train", *arguments]) == 2 and not run.exists()
    repository["private"] = True
    train(arguments)
    files = repository["files"]
    assert not [name for name, content in files.items() if tmp_path.name.encode() in content]
    local = read_json(run / "hf/adapter_config.json")
    assert local["base_model_name_or_path"] == str(base)
    assert json.loads(files["adapter_config.json"]) == local | {"base_model_name_or_path": None}
