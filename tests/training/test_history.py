"""What happened to a run: its launches, rollbacks and branches, and saves on request."""

import itertools
import json
import shutil
import sys
import time
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from megatron_lite import main
from megatron_lite.engine.engine import Engine
from megatron_lite.formats.checkpoint.store import checkpoint_folders
from megatron_lite.formats.launches_file import read_launches, without_secrets, write_launches
from megatron_lite.monitoring.plot import draw
from megatron_lite.monitoring.plot_data import read_runs
from megatron_lite.runtime.locks import held
from megatron_lite.training import rollback
from tests.monitoring.logged_runs import LOSS, open_metrics, scalars
from tests.support import job, records, series, train, write_corpus

SMALL = {"num_layers": 1, "micro_batch_size": 8, "train_iters": 6, "eval_iters": 1}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A run of two launches. The second changed the mix, skipped step 5 and finished."""
    home = tmp_path_factory.mktemp("history")
    first = write_corpus(home / "a")
    write_corpus(home / "b", seed=1)
    train(job(first, home / "run", save_interval=2, exit_interval=4, **SMALL))
    train(later_command(home, home / "run", load=home / "run"))
    return home


def later_command(home, run, **options):
    mix = [1, home / "a", 3, home / "b"]
    return job(mix, run, **SMALL | {"save_interval": 2, "train_range_to_skip": [5, 5]} | options)


@pytest.fixture
def run(home, tmp_path):
    return Path(shutil.copytree(home / "run", tmp_path / "run"))


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "launches.jsonl")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def marks(figure):
    found = figure.axes[0].collections
    return {lines.get_label(): [ends[0, 0] for ends in lines.get_segments()] for lines in found}


def test_each_launch_is_recorded(home):
    first, second = read_launches(home / "run")
    ends = [(e["number"], e["step"], e["last_step"], e["outcome"]) for e in (first, second)]
    assert ends == [(1, 0, 4, "stopped"), (2, 4, 6, "finished")]
    assert (first["reason"], first["parent"], first["new_mix"]) == ("--exit-interval", None, None)
    assert second["parent"]["path"] == str(home / "run/iter_0000004")
    assert second["changed_options"]["train_range_to_skip"] == [[], [5, 5]]
    assert second["skipped_ranges"] == [[5, 5]]
    assert second["new_mix"] == pytest.approx({"a": 0.25, "b": 0.75})
    assert len(second["hosts"]) == second["layout"]["ranks"] == 1
    times = series(home / "run", "time")
    assert times == sorted(times) and time.time() - 3600 < times[0]


def test_a_launch_that_could_not_record_its_end_reads_as_killed(run):
    first, second = read_launches(run)
    del second["ended"], second["last_step"]
    write_launches(run, [first, second | {"outcome": "running or killed"}])
    assert main(["rollback", str(run), "--to", "4"]) == 0
    assert [read_launches(run)[1][key] for key in ("outcome", "last_step")] == ["killed", 6]


def test_a_failure_is_recorded_without_secrets(home, tmp_path, monkeypatch):
    def fail(*_):
        assert read_launches(tmp_path)[0]["outcome"] == "running or killed"
        raise OSError("https://me:p@ss@example.org/a?sig=abc&x=1 refused token-of-mine")

    monkeypatch.setenv("HF_TOKEN", "token-of-mine")
    monkeypatch.setattr(Engine, "train_step", fail)
    assert main(["train", *job(home / "a", tmp_path, **SMALL)]) == 1
    (launch,) = read_launches(tmp_path)
    assert launch["outcome"] == "failed"
    assert launch["reason"] == "OSError: https://***@example.org/a?sig=***&x=*** refused ***"
    assert without_secrets(["a?b=c", 1]) == ["a?b=c", 1]


def test_a_rollback_loses_nothing_and_the_same_command_goes_on(home, run, tmp_path):
    (run / "hf").mkdir()
    (run / "hf/README.md").write_text("Exported by megatron_lite.\n| Steps | 6 |\n")
    (run / "iter_0000006").rename(tmp_path / "elsewhere")
    (run / "iter_0000006").symlink_to("../elsewhere")
    before = files(run)
    assert main(["rollback", str(run), "--to", "2"]) == 0
    assert set(before.values()) <= set(files(run).values())
    assert list(checkpoint_folders(run / "rollback_1")) == [4, 6]
    assert (run / "rollback_1/iter_0000006/checkpoint.json").exists()
    assert list(checkpoint_folders(run)) == [2] and series(run, "iteration") == [1, 2]
    assert not (run / "finished").exists() and not (run / "hf").exists()
    assert [step for step, _ in scalars(run / "tensorboard", LOSS)] == [1, 2]

    train(later_command(home, run))  # whose mix is not that of step 2
    train(later_command(home, tmp_path / "branch", load=run / "iter_0000002"))
    assert series(run)[2:] == series(tmp_path / "branch") != series(run / "rollback_1")[2:]
    assert marks(draw(read_runs([run]), "steps", None)) == {"launch": [2], "change of mix": [2]}


def test_a_rollback_that_is_cut_short_anywhere_is_completed(home, run, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def dying(action):
        def act(*arguments):
            if next(moves) == fatal:
                raise Killed
            return action(*arguments)

        return act

    whole = Path(shutil.copytree(run, tmp_path / "whole"))
    rollback.roll_back(whole, 2)
    for name in ("_move", "_copy_once", "write_launches", "write_lr_state"):
        monkeypatch.setattr(rollback, name, dying(getattr(rollback, name)))
    for fatal in itertools.count():
        moves, cut = itertools.count(), Path(shutil.copytree(run, tmp_path / str(fatal)))
        try:
            rollback.roll_back(cut, 2)
            break
        except Killed:
            if fatal == 8:  # One later checkpoint has moved, and the other has not.
                halfway = Path(shutil.copytree(cut, tmp_path / "halfway"))
            rollback.roll_back(cut, 2)
        assert files(cut) == files(whole)
        assert [entry["outcome"] for entry in read_launches(cut)[2:]] == ["finished"]
    monkeypatch.undo()
    assert list(checkpoint_folders(halfway)) == [2, 4]
    train(later_command(home, halfway, exit_interval=3))
    assert [entry["step"] for entry in read_launches(halfway)[2:]] == [2, 2]
    assert series(halfway, "iteration") == [1, 2, 3]


def test_a_rollback_that_cannot_work_changes_nothing(run, capsys):
    def refusal(step):
        before = files(run), read_launches(run)
        assert main(["rollback", str(run), "--to", str(step)]) == 2
        assert (files(run), read_launches(run)) == before
        return capsys.readouterr().err

    with held(run / ".lock", "the test"):
        assert "A job is writing" in refusal(2)
    assert "The nearest are 2, 4, 6" in refusal(3)
    next((run / "iter_0000002/weights").iterdir()).write_bytes(b"")
    assert "is damaged" in refusal(2)
    assert main(["rollback", str(run), "--to", "6"]) == 0 and (run / "finished").exists()


def test_a_branch_is_drawn_with_its_parents_history(home, run, tmp_path, capsys):
    branch = tmp_path / "branch"
    train(later_command(home, branch, load=run / "iter_0000004", weight_decay=0.5))
    expected = [row["loss"] for row in records(run)[:4] + records(branch) if row["loss"]]
    assert main(["rollback", str(run), "--to", "2"]) == 0
    (tmp_path / "moved").mkdir()
    run, branch = (path.rename(tmp_path / "moved" / path.name) for path in (run, branch))
    (found,) = read_runs([branch])
    assert found.series("loss", "steps")[1].tolist() == expected
    assert marks(draw([found], "steps", None)) == {"launch": [4], "change of mix": [4]}
    assert main(["plot", str(run), str(branch), "--output", str(tmp_path / "both.html")]) == 0
    assert "--weight-decay  run: 0.1 | branch: 0.5" in capsys.readouterr().err
    assert "<th>--weight-decay<td>0.1<td>0.5" in (tmp_path / "both.html").read_text()

    (run / "run_id.txt").write_text("another")
    assert read_runs([branch])[0].series("loss", "steps")[0].tolist() == [6]


def test_a_file_asks_for_a_checkpoint_and_another_pins_it(home, tmp_path, monkeypatch):
    def step(engine, batch, samples, iteration, *rest):
        if iteration == 1:
            (tmp_path / "save_now").touch()
        if iteration == 3:  # Saving step 2 has waited for the earlier save.
            (tmp_path / "iter_0000001/keep").touch()
        return train_step(engine, batch, samples, iteration, *rest)

    train_step = Engine.train_step
    monkeypatch.setattr(Engine, "train_step", step)
    train(job(home / "a", tmp_path, save_interval=2, keep_last=2, log_straggler=True, **SMALL))
    assert list(checkpoint_folders(tmp_path)) == [1, 4, 6]
    assert not (tmp_path / "save_now").exists()
    assert series(tmp_path, "seconds_by_rank") == [{"0": s} for s in series(tmp_path, "seconds")]


@pytest.mark.parametrize(
    ("line", "message"),
    [("my notes", "Correct that line"), (json.dumps({"format_version": 2}), "Upgrade")],
)
def test_a_file_that_is_not_ours_is_left_alone(home, tmp_path, capsys, line, message):
    (tmp_path / "launches.jsonl").write_text(line)
    assert main(["train", *job(home / "a", tmp_path, **SMALL)]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "launches.jsonl").read_text() == line


def test_a_rollback_starts_another_wandb_run(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    monkeypatch.delenv("WANDB_RUN_ID", raising=False)
    for step in (6, 4, 2):  # Nothing comes after step 6.
        rollback.roll_back(run, step)
        open_metrics(run, "--wandb-project p", step).__exit__(None)
    own = (run / "run_id.txt").read_text().strip()
    ids = [call.kwargs["id"] for call in wandb.init.call_args_list]
    assert ids == [own, f"{own}-rollback1", f"{own}-rollback2"]
