"""Bad gradients, signals, full disks and failing ranks."""

import itertools
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from megatron_lite import main
from megatron_lite.formats.checkpoint.store import checkpoint_folders, find_checkpoint
from megatron_lite.formats.launches_file import read_launches
from megatron_lite.model.decoder_spec import WORD_EMBEDDING, tensor_specs
from megatron_lite.runtime.launch import free_port
from megatron_lite.runtime.locks import held
from megatron_lite.training import run_folder
from tests import faults, support
from tests.engine.layouts import ON_TWO_RANKS, PIPELINE, TENSOR, assert_same_weights
from tests.reference import train_plainly
from tests.support import GPT, ROOT, job, output_of, series, train, weights, write_corpus

FAULTY_RANK = ROOT / "tests" / "faults.py"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("data") / "corpus")


def assert_only_this_step_was_skipped(run, step):
    before, after, later = (find_checkpoint(run, str(n)) for n in (step - 1, step, step + 1))
    assert after.manifest.files == before.manifest.files != later.manifest.files
    assert after.progress.schedule_samples == before.progress.schedule_samples
    assert (later.progress.skipped_steps, later.progress.skipped_in_a_row) == (1, 0)
    assert all(tensor.isfinite().all() for tensor in weights(run).values())


@pytest.mark.parametrize("factor", [math.nan, math.inf, 1000.0])
def test_a_bad_gradient_is_skipped_and_counted(corpus, tmp_path, monkeypatch, capsys, factor):
    faults.inject(monkeypatch.setattr, {12: (0, factor)})
    train(job(corpus, tmp_path, train_iters=13, save_interval=1, skip_grad_spike=5))
    assert "Step 12 skipped" in capsys.readouterr().err
    assert_only_this_step_was_skipped(tmp_path, 12)


def test_too_many_bad_steps_in_a_row_stop_the_run(corpus, tmp_path, monkeypatch, capsys):
    faults.inject(monkeypatch.setattr, dict.fromkeys([2, 3, 5, 6, 7], (0, math.nan)))
    assert main(["train", *job(corpus, tmp_path, save_interval=2, max_skipped_steps=3)]) == 1
    assert "3 steps in a row, up to step 7" in capsys.readouterr().err
    assert find_checkpoint(tmp_path).progress.iteration == 6


def test_a_range_of_steps_is_passed_over_with_its_data(corpus, tmp_path):
    arguments = job(corpus, tmp_path, train_range_to_skip=[3, 4, 8, 8])
    expected = train_plainly(arguments)
    train(arguments)
    assert [x for x in series(tmp_path) if x] == pytest.approx(expected["loss"], abs=1e-5)
    assert len(expected["loss"]) == 7
    assert_same_weights(tmp_path, expected["weights"], 1e-4)


def test_fp16_finds_its_loss_scale_and_resumes_with_it(corpus, tmp_path, monkeypatch):
    faults.allow_fp16(monkeypatch.setattr)
    scaling = {"initial_loss_scale": 2**22, "hysteresis": 1, "loss_scale_window": 3}
    options = {"fp16": True, "train_iters": 16, "max_skipped_steps": 2, **scaling}
    train(job(corpus, tmp_path / "whole", **options))
    for _ in range(2):
        train(job(corpus, tmp_path / "halves", exit_interval=9, **options))
    scales = series(tmp_path / "whole", "loss_scale")
    assert scales[:2] == [2**21, 2**20]
    assert any(after == 2 * before for before, after in itertools.pairwise(scales))
    for key in ("loss", "loss_scale"):
        assert series(tmp_path / "halves", key) == series(tmp_path / "whole", key)
    assert series(tmp_path / "whole", "valid_loss")[-1] < math.log(support.VOCAB_SIZE) - 0.1


def test_overflows_count_as_bad_steps_only_at_the_lowest_loss_scale(
    corpus, tmp_path, monkeypatch, capsys
):
    faults.allow_fp16(monkeypatch.setattr)
    faults.inject(monkeypatch.setattr, dict.fromkeys(range(1, 11), (0, math.inf)))
    scaling = {"initial_loss_scale": 60, "min_loss_scale": 12, "hysteresis": 1}
    assert main(["train", *job(corpus, tmp_path, fp16=True, max_skipped_steps=2, **scaling)]) == 1
    assert series(tmp_path, "loss_scale") == [30, 15, 12, 12, 12]
    log = capsys.readouterr().err
    assert re.findall(r"Step (\d+) skipped", log) == ["4", "5"]
    assert "2 steps in a row, up to step 5" in log


def test_the_time_limit_and_the_kill_switch_save_and_leave(corpus, tmp_path):
    train(job(corpus, tmp_path, exit_duration_in_mins=0))
    (tmp_path / "stop").touch()
    train(job(corpus, tmp_path, kill_switch_file=tmp_path / "stop"))
    assert list(checkpoint_folders(tmp_path)) == [1]


def test_keep_last_spares_every_nth(corpus, tmp_path):
    train(job(corpus, tmp_path, save_interval=1, keep_last=2, keep_every=4))
    assert list(checkpoint_folders(tmp_path)) == [4, 8, 9, 10]
    assert not list(tmp_path.glob(".*partial"))


@pytest.fixture
def disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=650k", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_leaves_the_last_checkpoint_whole(corpus, disk, capsys):
    assert main(["train", *job(corpus, disk, save_interval=2, keep_last=1)]) == 1
    assert "iter_0000004 could not be saved" in capsys.readouterr().err
    assert list(checkpoint_folders(disk)) == [2]
    assert not list(disk.glob(".*partial"))
    find_checkpoint(disk).verify()


def test_a_read_only_disk_is_named_as_such(corpus, disk, capsys):
    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    assert main(["train", *job(corpus, disk)]) == 2
    error = capsys.readouterr().err
    assert "Read-only file system" in error and "file locks" not in error


def test_two_jobs_cannot_write_one_folder(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run_folder, "LOCK_WAIT_SECONDS", 0)
    with held(tmp_path / ".lock", "the test"):
        assert main(["train", *job(corpus, tmp_path)]) == 2
    assert "Another job is writing" in capsys.readouterr().err


def test_every_layout_skips_together_and_keeps_its_copies_identical(corpus, tmp_path):
    """Rank 1 alone has the NaN, and dropout is on."""
    fp16 = {"fp16": True, "loss_scale": 128}
    layouts = {
        name: ON_TWO_RANKS[name] for name in ("zero1", "zero2", "zero3", "pipeline", "tensor")
    }
    layouts |= {
        "pipeline-bf16": PIPELINE | {"bf16": True},
        "pipeline-fp16": PIPELINE | fp16,
        "tensor-bf16": TENSOR | {"bf16": True, "qk_layernorm": True},
    }
    common = {"train_iters": 4, "save_interval": 1, "eval_iters": 0, "micro_batch_size": 4}
    common |= {"hidden_dropout": 0.1, "attention_dropout": 0.1}
    jobs = [job(corpus, tmp_path / name, GPT, **common, **flags) for name, flags in layouts.items()]
    environment = {"FAULTS": json.dumps({3: (1, math.nan)}), "PARAMETERS_TO": str(tmp_path)}
    support.train_on_ranks(2, jobs, tmp_path / "logs", FAULTY_RANK, environment)

    for name in layouts:
        assert_only_this_step_was_skipped(tmp_path / name, 3)
        first, second = (torch.load(tmp_path / f"{name}-{rank}.pt") for rank in range(2))
        specs = tensor_specs(find_checkpoint(tmp_path / name).model_config)
        copies = [n for n in first if n in second and ("tensor" not in name or not specs[n].split)]
        assert copies == [WORD_EMBEDDING] if "pipeline" in name else len(copies) > 10
        assert all(first[n].equal(second[n]) for n in copies), name


def test_all_ranks_follow_one_ranks_clock_and_signal_and_its_error_is_shown(corpus, tmp_path):
    events = {1: (1, "overdue"), 3: (1, "SIGUSR1"), 5: (1, "raise")}
    environment = {"FAULTS": json.dumps(events)}
    jobs = [job(corpus, tmp_path / "run")] * 2
    assert support.run_on_ranks(2, jobs, tmp_path / "logs", FAULTY_RANK, environment) == [1, 1]
    output = output_of(tmp_path / "logs")
    assert list(checkpoint_folders(tmp_path / "run")) == [3]
    assert re.findall(r"Saved .*iter_0*(\d+)", output) == ["1", "3"]
    assert output.count("error:") == output.count("Traceback") == 1
    assert re.search(r"rank 1 on \S+ failed", output)
    assert "ZeroDivisionError: a fault on one rank" in output


@pytest.mark.slow
def test_a_killed_rank_ends_the_rest_and_leaves_no_lock(corpus, tmp_path):
    environment = {"FAULTS": json.dumps({5: (0, "SIGKILL")})}
    arguments = job(corpus, tmp_path / "run", save_interval=1)
    assert support.run_on_ranks(2, [arguments], tmp_path, FAULTY_RANK, environment) == [-9, 1]
    assert "error: rank 1 lost contact" in output_of(tmp_path)
    assert "Traceback" not in output_of(tmp_path)
    train(arguments)
    assert len(series(tmp_path / "run")) == 10
    killed, second = read_launches(tmp_path / "run")
    assert (killed["outcome"], killed["last_step"], second["outcome"]) == ("killed", 4, "finished")


@pytest.mark.slow
def test_a_save_folder_that_one_rank_does_not_see_is_caught_at_start(corpus, tmp_path):
    script = tmp_path / "on_its_own_disk.py"
    script.write_text(
        "import os, sys\nfrom megatron_lite import main\n"
        f"os.chdir(os.path.join({str(tmp_path)!r}, os.environ['RANK']))\n"
        "sys.exit(main(['train', *sys.argv[1:]]))\n"
    )
    for rank in "01":
        (tmp_path / rank).mkdir()
    assert support.finish(support.start_ranks(2, job(corpus, "run"), tmp_path, script)) == [2, 2]
    assert output_of(tmp_path).count("does not see the --save folder") == 1


@pytest.mark.slow
def test_a_signal_to_the_deepspeed_launcher_alone_saves_and_stops_the_ranks(corpus, tmp_path):
    command = [Path(sys.executable).with_name("deepspeed"), "--num_gpus", "2"]
    command += ["--master_port", str(free_port()), ROOT / "pretrain.py"]
    launcher = subprocess.Popen([*command, *job(corpus, tmp_path, train_iters=10**5)])
    ranks = []
    try:
        while not (tmp_path / "metrics.jsonl").exists():
            assert launcher.poll() is None
            time.sleep(0.2)
        ranks = psutil.Process(launcher.pid).children(recursive=True)
        os.kill(launcher.pid, signal.SIGTERM)
        launcher.wait()
        _, ranks = psutil.wait_procs(ranks, timeout=120)
        assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in ranks)
    finally:
        support.finish([launcher], timeout=0)
        for rank in ranks:
            rank.kill()
    assert find_checkpoint(tmp_path).progress.iteration == len(series(tmp_path))
