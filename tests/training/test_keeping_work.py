"""Rolling checkpoints, pruning, runs that diverge, and what else lies in the run folder."""

import math
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from megatron_lite import main
from megatron_lite.engine.engine import Engine
from megatron_lite.formats.checkpoint import housekeeping
from megatron_lite.formats.checkpoint.store import checkpoint_folders, find_checkpoint, is_ours
from megatron_lite.formats.checkpoint.writer import CheckpointDraft
from megatron_lite.training import stopping
from megatron_lite.training.steps import saving
from tests import faults
from tests.launch.waiting import steps_logged, wait_until
from tests.support import GPT, ROOT, finish, job, records, series, train, write_corpus

TINY = {"model": GPT | {"num_layers": 1}, "micro_batch_size": 8}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("data") / "corpus")


@pytest.fixture
def flags(corpus, tmp_path):
    return lambda **options: job(corpus, **TINY | {"save": tmp_path / "run"} | options)


@pytest.fixture(scope="module")
def stopped(corpus):
    folder = corpus.parent / "stopped"
    train(job(corpus, folder, **TINY, save_interval=2, exit_interval=6))
    return folder


@pytest.fixture
def run(stopped, tmp_path):
    """A run of ten steps that has saved steps 2, 4 and 6."""
    return shutil.copytree(stopped, tmp_path / "run")


def saved(run):
    return list(checkpoint_folders(run))


def failure(arguments, capsys, status=1):
    capsys.readouterr()
    assert main(["train", *arguments]) == status
    return capsys.readouterr().err


@pytest.fixture
def slow_steps(monkeypatch):
    """Each step takes 16 minutes."""
    now, train_step = [0.0], Engine.train_step

    def step(*arguments):
        now[0] += 16 * 60
        return train_step(*arguments)

    monkeypatch.setattr(Engine, "train_step", step)
    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: now[0]))


def saves_in(log):
    return [int(line[-7:]) for line in log.splitlines() if line.startswith("Saved ")]


@pytest.mark.parametrize(
    ("options", "written", "left"),
    [
        ({}, [2, 4, 6, 8, 10], [10]),
        ({"save_interval": 3}, [2, 3, 5, 6, 8, 9, 10], [3, 6, 9, 10]),
        ({"save_interval": 5, "keep_last": 2}, [2, 4, 5, 7, 9, 10], [5, 10]),
        ({"rolling_save_minutes": 0}, [10], [10]),
    ],
)
def test_rolling_checkpoints_come_every_half_hour_and_displace_only_each_other(
    flags, tmp_path, slow_steps, capsys, options, written, left
):
    train(flags(**options))
    assert saves_in(capsys.readouterr().err) == written
    assert saved(tmp_path / "run") == left


def test_a_crashed_run_resumes_from_its_rolling_checkpoint(flags, tmp_path, stopped, monkeypatch):
    run, train_step = tmp_path / "run", Engine.train_step

    def crashing(engine, batch, samples, iteration, *rest):
        if iteration == 5:
            wait_until((run / "iter_0000003").exists)  # Saving step 4 has named it.
            raise ZeroDivisionError
        return train_step(engine, batch, samples, iteration, *rest)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Engine, "train_step", crashing)
        train(flags(rolling_save_minutes=1e-9))
    assert saved(run) == [3]
    train(flags(exit_interval=6))
    assert find_checkpoint(run).manifest.files == find_checkpoint(stopped).manifest.files
    assert saved(run) == [3, 6]  # No step has yet shown that step 6 is sound.
    (run / "iter_0000003/rolling").unlink()
    train(flags())
    assert saved(run) == [3, 6, 10]


def test_a_diverged_run_keeps_and_names_its_last_good_checkpoint(flags, run, tmp_path, capsys):
    options = {"load": run, "lr": 1e30, "override_opt_param_scheduler": True, "train_iters": 30}
    options |= {"save_interval": 2, "keep_last": 2, "max_skipped_steps": 8, "eval_interval": 4}
    for _ in range(2):  # The second launch knows the history only from the checkpoints.
        log = failure(flags(**options), capsys)
        assert f"The last good checkpoint is {run / 'iter_0000006'}." in log
        assert saved(run) == [6, 12, 14]
    evaluation = records(run, "valid_ppl")[-1]
    assert (evaluation["valid_loss"], evaluation["valid_ppl"]) == (None, None)
    train(flags(load=run / "iter_0000006", save=tmp_path / "again"))


@pytest.mark.parametrize(
    "options", [{"train_iters": 5}, {"train_iters": 1}, {"train_iters": 1, "eval_iters": 0}]
)
def test_a_short_run_that_ends_in_nan_is_not_finished(flags, tmp_path, capsys, options):
    for _ in range(2):
        arguments = flags(lr=1e30, lr_decay_style="constant", export_hf=True, **options)
        assert "The run is not finished" in failure(arguments, capsys)
        assert not {"finished", "hf"} & set(os.listdir(tmp_path / "run"))


def test_one_bad_batch_at_the_very_end_loses_no_work(flags, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        faults.inject(patch.setattr, {10: (0, math.nan)})
        assert "of step 10 is not finite" in failure(flags(), capsys)
    assert saved(tmp_path / "run") == [9]
    train(flags(train_range_to_skip=[10, 10]))
    assert saved(tmp_path / "run") == [10]


def test_an_fp16_run_that_applied_no_step_is_not_finished(flags, monkeypatch, capsys):
    faults.allow_fp16(monkeypatch.setattr)
    log = failure(flags(fp16=True, initial_loss_scale=2**32, train_iters=2), capsys)
    assert "Nothing was trained" in log and "--initial-loss-scale" in log


def test_a_half_deleted_checkpoint_counts_as_damaged(flags, run, capsys):
    shutil.rmtree(run / "iter_0000006/weights")
    (run / "iter_0000006/checkpoint.json").unlink()
    (run / "iter_0000008").mkdir()
    (run / "iter_0000008/notes.txt").write_text("mine")
    (run / "iter_0000010").symlink_to("a disk that is gone")
    train(flags(save_interval=2))
    assert "iter_0000006 is damaged" in capsys.readouterr().err
    assert saved(run) == [2, 4, 6, 8, 10]
    assert (run / "iter_0000006.damaged/optimizer").is_dir()
    assert (run / "iter_0000008.previous/notes.txt").exists()


def test_another_trainers_checkpoint_with_a_tokenizer_is_not_taken_for_ours(tmp_path):
    (tmp_path / "iter_0000001/tokenizer").mkdir(parents=True)
    (tmp_path / "iter_0000001/common.pt").touch()
    (tmp_path / "model/tokenizer").mkdir(parents=True)
    assert not is_ours(tmp_path / "iter_0000001") and not is_ours(tmp_path / "model")


def test_a_run_deletes_only_what_it_wrote(flags, run, tmp_path):
    (run / "iter_0000002").symlink_to((run / "iter_0000002").rename(tmp_path / "archived"))
    theirs = [".download.partial", ".plot.png.0123abcd.partial", "iter_0000001/weights/a.bin"]
    added = ["hf/config.json", "weights/notes.txt"]
    ours = [".iter_0000008.0123abcd.partial/weights/a", ".config.yaml.0123abcd.partial"]
    for name in [*theirs, *ours, *(f"iter_0000004/{name}" for name in added)]:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text("content")
    annotated = (run / "config.yaml").read_text() + "# The best run so far.\n"
    (run / "config.yaml").write_text(annotated)

    train(flags(save_interval=2, keep_last=1))
    assert saved(run) == [1, 2, 10]
    find_checkpoint(run, "2").verify()
    assert all((run / name).exists() for name in theirs)
    assert all((run / "iter_0000004.kept" / name).exists() for name in added)
    assert not any((run / name).exists() for name in ours)
    assert (run / "config.yaml.previous").read_text() == annotated


def test_a_checkpoint_that_cannot_be_deleted_ends_nothing(run, monkeypatch, caplog):
    def refuse(path):
        raise OSError(16, "Device or resource busy")

    monkeypatch.setattr(housekeeping, "hidden_name", refuse)
    housekeeping.prune(run, 1, None, None)
    assert "iter_0000004 could not be deleted: Device or resource busy" in caplog.text


@pytest.mark.parametrize("name", ["config.yaml", "run_id.txt", "finished"])
def test_a_users_file_under_one_of_our_names_is_refused(flags, tmp_path, capsys, name):
    path = tmp_path / "run" / name
    path.parent.mkdir()
    path.write_text("seed: 7 # mine\n")
    assert f"{path} already exists and is not" in failure(flags(), capsys, status=2)
    assert path.read_text() == "seed: 7 # mine\n"


@pytest.fixture
def at_a_terminal():
    """The signals as a shell leaves them for a command in the foreground."""
    wanted = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in wanted.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP"])
def test_a_signal_saves_and_leaves(flags, tmp_path, monkeypatch, at_a_terminal, name):
    faults.inject(monkeypatch.setattr, {2: (0, name)})
    train(flags())
    assert saved(tmp_path / "run") == [2]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_under_nohup_a_closed_terminal_stops_nothing(flags, tmp_path, monkeypatch, at_a_terminal):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    faults.inject(monkeypatch.setattr, {2: (0, "SIGHUP")})
    train(flags(train_iters=3))
    assert saved(tmp_path / "run") == [3]


def test_a_second_ctrl_c_leaves_even_if_the_disk_hangs(flags, run, monkeypatch, at_a_terminal):
    exits, has_exited = [], threading.Event()

    def hanging(*_):
        if not has_exited.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert has_exited.wait(60)
        return {}

    faults.inject(monkeypatch.setattr, {7: (0, "SIGINT")})
    monkeypatch.setattr(CheckpointDraft, "write_tensors", hanging)
    monkeypatch.setattr(stopping, "UNWIND_SECONDS", 0.1)
    monkeypatch.setattr(os, "_exit", lambda status: (exits.append(status), has_exited.set()))
    assert main(["train", *flags()]) == 130
    assert exits == [130]
    assert saved(run) == [2, 4, 6]


@pytest.mark.slow
@pytest.mark.parametrize("event", ["ctrl-c", "closed"])
@pytest.mark.parametrize("starter", ["pretrain.py", "scripts/launch_local.sh"])
def test_a_real_terminal_saves_the_last_step(flags, tmp_path, at_a_terminal, event, starter):
    run, (keyboard, terminal) = tmp_path / "run", pty.openpty()
    login = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"
    command = [sys.executable if starter.endswith(".py") else "bash", ROOT / starter]
    process = subprocess.Popen(
        [sys.executable, "-c", login, *command, *flags(train_iters=10**6, global_batch_size=16)],
        stdin=terminal,
        env=os.environ | {"RANKS_PER_HOST": "2", "PYTHON": sys.executable, "TERM": "xterm"},
    )
    os.close(terminal)
    try:
        while steps_logged(run) < 3:
            os.read(keyboard, 2**16)
        if event == "closed":
            os.close(keyboard)
        else:
            os.write(keyboard, b"\x03")
            with pytest.raises(OSError), open(keyboard, "rb") as screen:
                screen.read()  # until nobody has the terminal open
    finally:
        statuses = finish([process], timeout=120)
    assert saved(run) == [len(series(run))]
    assert statuses == [0]


def test_a_loaded_checkpoint_that_its_run_prunes_is_not_called_damaged(
    flags, tmp_path, stopped, monkeypatch, capsys
):
    live = shutil.copytree(stopped, tmp_path / "live")
    newest, start = find_checkpoint(live).path, Engine.__init__

    def pruning(*arguments):
        shutil.rmtree(newest, ignore_errors=True)
        start(*arguments)

    def forbidden(*_):  # With hard links the run would go on: see test_live_start.py.
        raise PermissionError

    monkeypatch.setattr(os, "link", forbidden)
    monkeypatch.setattr(Engine, "__init__", pruning)
    train(flags(load=live))
    log = capsys.readouterr().err
    assert f"{newest} is gone" in log and "Resuming after step 4" in log and "is damaged" not in log
