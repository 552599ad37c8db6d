"""What a conversion may replace, and how it shares a folder with a live run."""

import errno
import os
import shutil
import subprocess
import sys

import pytest

from megatron_lite import main
from megatron_lite.formats.checkpoint.housekeeping import prune, remove_leftovers
from megatron_lite.formats.checkpoint.store import Checkpoint, write_checkpoint
from megatron_lite.formats.hf import export
from megatron_lite.formats.output_record import RECORD_FILE
from megatron_lite.formats.source import Progress
from megatron_lite.runtime.atomic import remove_abandoned
from megatron_lite.tokenizer import ByteTokenizer
from tests.formats.models import LLAMA, RandomModel, convert, edit_json, gap, load_hf, refusal


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def save_step(run, step):
    model = RandomModel(**LLAMA)
    model.progress = Progress(iteration=step)
    model.weights["head.norm.weight"].fill_(step)
    write_checkpoint(model, run, ByteTokenizer())
    return model


def test_nothing_is_overwritten_unasked_nor_by_a_conversion_that_fails(llama, tmp_path, capsys):
    assert convert(llama, tmp_path / "out", "hf", "--no-verify") == 0
    before = contents(tmp_path / "out")
    assert convert(llama, tmp_path / "out") == 2
    assert "--overwrite" in capsys.readouterr().err
    min(llama.glob("model-*")).unlink()
    assert convert(llama, tmp_path / "out", "hf", "--overwrite") == 2
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    "files",
    [
        ["out"],
        ["out/thesis.txt"],
        ["out/config.json", "out/runs/first/metrics.jsonl"],
        ["out/config.json", "out/model.safetensors", "out/README.md"],
        ["out/latest", "out/global_step9/zero_pp_rank_0_mp_rank_00_optim_states.pt"],
        [f"out/{RECORD_FILE}"],
    ],
)
def test_overwrite_replaces_nothing_that_we_did_not_write(files, llama, tmp_path, capsys):
    put(tmp_path, *files)
    before = contents(tmp_path)
    assert convert(llama, tmp_path / "out", "hf", "--overwrite") == 2
    assert "Choose another --output" in capsys.readouterr().err and contents(tmp_path) == before


def test_overwrite_replaces_a_conversion_of_any_format(llama, tmp_path):
    for to in ("native", "megatron", "hf", "hf"):
        assert convert(llama, tmp_path / "out", to, "--overwrite", "--no-verify") == 0
    assert not any(path.is_dir() for path in (tmp_path / "out").iterdir())
    assert sorted(os.listdir(tmp_path)) == ["llama", "out"]


@pytest.mark.parametrize("to", ["native", "megatron"])
def test_a_conversion_that_a_job_trained_on_in_is_not_replaced(to, llama, tmp_path, capsys):
    assert convert(llama, tmp_path / "out", to, "--no-verify") == 0
    put(tmp_path / "out", "global_step9/optim_states.pt")
    before = contents(tmp_path / "out")
    assert convert(llama, tmp_path / "out", to, "--overwrite") == 2
    assert "global_step9" in capsys.readouterr().err and contents(tmp_path / "out") == before


@pytest.mark.parametrize("has_record", [True, False], ids=["recorded", "release 0.1.0"])
def test_added_and_edited_files_outlive_an_overwrite(has_record, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    save_step(run, 1)
    assert convert(run, out, "hf", "--no-verify") == 0
    if not has_record:
        (out / RECORD_FILE).unlink()
    put(out, ".git/HEAD", "notes.txt", "README.md.previous")
    (out / "link").symlink_to(run)
    (out / "README.md").write_text((out / "README.md").read_text() + "\nMy own findings.\n")
    edit_json(out / "generation_config.json", temperature=0.5)
    before, model = contents(out), save_step(run, 2)

    assert convert(run, out, "hf", "--no-verify", "--overwrite") == 0
    after = contents(out)
    assert gap(load_hf(out), model) < 1e-4 and (out / "link").resolve() == run
    kept = {"README.md.previous1": "README.md"}
    kept["generation_config.json.previous"] = "generation_config.json"
    assert after.keys() - before.keys() - {RECORD_FILE} == kept.keys()
    kept |= {name: name for name in (".git/HEAD", "notes.txt", "README.md.previous")}
    assert all(after[now] == before[then] for now, then in kept.items())


def test_the_input_is_never_replaced(tmp_path, capsys):
    run = tmp_path / "run"
    save_step(run, 1)
    (tmp_path / "link").symlink_to(run)
    for output in (tmp_path, run, run / "iter_0000001", tmp_path / "link"):
        assert convert(run, output, "hf", "--overwrite") == 2
        assert "Choose another --output" in capsys.readouterr().err
    assert convert(run, run / "hf", "hf", "--no-verify") == 0
    shutil.copytree(run / "hf", tmp_path / "view", copy_function=os.symlink)
    for source, flags in [(tmp_path / "view", []), (run, ["--tokenizer-model", run / "hf"])]:
        assert convert(source, run / "hf", "hf", "--overwrite", *flags) == 2
        assert "input" in capsys.readouterr().err.replace(str(tmp_path), "")


def test_an_unwritable_output_is_found_before_the_model_is_opened(tmp_path, capsys):
    put(tmp_path, "file")
    assert "Cannot write --output" in refusal(capsys, tmp_path / "none", tmp_path / "file/out")


def test_a_path_that_is_not_utf_8_is_not_called_damage(llama, tmp_path, capsys):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    for source, output in [(llama, odd), (odd, tmp_path / "out")]:
        assert r"caf\xe9 is not UTF-8" in refusal(capsys, source, output, "native")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_disk_that_fills_up_is_named(llama, tmp_path, capsys, monkeypatch):
    def full(*_):
        with open("/dev/full", "wb", buffering=0) as file:
            file.write(b"weights")

    monkeypatch.setattr(export, "write_shards", full)
    assert convert(llama, tmp_path / "out") == 1
    assert f"{tmp_path / 'out'}: No space left on device" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["llama"]


@pytest.fixture
def live_run(tmp_path, monkeypatch):
    """At the first read of a weight it saves, prunes and is launched again. Gives step 1."""
    run, read = tmp_path / "run", Checkpoint.weight

    def weight(self, name):
        if not (run / "iter_0000002").exists():
            save_step(run, 2)
            prune(run, 1, None)
            remove_leftovers(run)
            remove_abandoned(run)
        return read(self, name)

    monkeypatch.setattr(Checkpoint, "weight", weight)
    return run, save_step(run, 1)


def test_a_live_run_converts_although_it_prunes_and_restarts(live_run):
    run, first = live_run
    assert convert(run, run / "early") == 0
    assert gap(load_hf(run / "early"), first) < 1e-4
    assert sorted(os.listdir(run)) == ["early", "iter_0000002"]


def test_a_live_run_generates_although_it_prunes(live_run):
    assert main(["generate", "--model", str(live_run[0]), "--max-new-tokens", "1"]) == 0


def test_where_no_link_can_be_made_pruning_is_not_called_damage(live_run, capsys, monkeypatch):
    def refused(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refused)
    message = refusal(capsys, live_run[0], live_run[0] / "early")
    assert "The run pruned" in message and "damaged" not in message


def test_a_scratch_folder_is_removed_once_its_process_is_dead(llama, tmp_path):
    code = """
import pathlib, sys
from megatron_lite.formats.output_folder import writing_folder
with writing_folder(pathlib.Path(sys.argv[1]), "hf", False) as folder:
    (folder / "weights").write_text("half")
    print(folder, flush=True)
    input()
"""
    command = [sys.executable, "-c", code, tmp_path / "killed"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        scratch = job.stdout.readline().strip()
        assert convert(llama, tmp_path / "first", "hf", "--no-verify") == 0
        assert os.listdir(scratch) == ["weights"]
        job.kill()
    assert convert(llama, tmp_path / "second", "hf", "--no-verify") == 0
    assert sorted(os.listdir(tmp_path)) == ["first", "llama", "second"]
