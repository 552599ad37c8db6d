"""What the console, metrics.jsonl and TensorBoard get from a run."""

import dataclasses
import errno
import math
import os
import re
import resource
import sys
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_lite import TrainingMetrics, UserError
from megatron_lite.monitoring.flops import flops_per_token
from megatron_lite.monitoring.reports import Evaluation, StepReport
from megatron_lite.monitoring.sinks.append import AppendFile
from megatron_lite.monitoring.sinks.tensorboard import TensorBoardSink
from tests.config.requests import resolved
from tests.monitoring.logged_runs import (
    LOSS,
    RESULT,
    USAGE,
    open_metrics,
    report,
    rows,
    run,
    scalars,
)


def test_a_line_sums_up_the_steps_since_the_last(tmp_path, monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    with open_metrics(tmp_path, "--bf16", device="NVIDIA H100 80GB HBM3") as metrics:
        for clock[0], step in [
            (2, report(1, 3.0, usage=())),
            (4, report(2, math.nan, usage=(), skipped=True)),
            (4, StepReport(3, None, 0.25, 0.5, None, True, 4, 12, 192)),
        ]:
            metrics.step(step)
        clock[0] = 105  # A second of saving, which counts, and then the evaluation.
        metrics.evaluation(3, "valid", dataclasses.replace(RESULT, seconds=100))
        clock[0] = 106
        metrics.step(report(4, 5.0, loss_scale=8.0, extras={"params_norm": 7.0}))
    evaluation, row = rows(tmp_path)
    expected = {
        "iteration": 4,
        "loss": 5.0,
        "loss_avg": 4.0,
        "lr": 0.5,
        "update_lr": 0.25,
        "skipped_steps": 2,
        "nan_steps": 1,
        "consumed_tokens": 256,
        "tokens_per_second": 3 * 64 / 6,
        "peak_memory_gb": 2.5,
        "seconds": {"backward": 1.0, "forward": 0.5},
        "slowest_rank": 1,
        "params_norm": 7.0,
    }
    assert {key: row[key] for key in expected} == expected
    assert row["mfu"] == pytest.approx(16 * flops_per_token(resolved("")) / 989e12)
    assert evaluation["valid_ppl"] == math.exp(2)
    assert evaluation["valid_loss_by_corpus"] == RESULT.loss_by_corpus
    validation, line = capsys.readouterr().out.splitlines()
    assert validation.startswith(" validation loss at iteration 3 | lm loss value=2.000000 |")
    assert line.startswith(
        " iteration=       4/     100 | consumed_samples=          16 |"
        " consumed_tokens=         256 | elapsed_time_per_iteration_ms=1500.0 | learning_rate=0.5 |"
        " global_batch_size=    4 | lm loss=4.000000 | loss_scale=8.0 | grad_norm=2.000 |"
        " params_norm=7.000 | actual_seqlen=   16 | number_of_skipped_iterations=  2 |"
    )
    assert "time=backward 67%, forward 33% | slowest_rank=1 | slowest_rank_margin=200% |" in line
    assert line.endswith(" time_left=2.4 min |")


def test_a_line_names_the_largest_loss_and_norm_since_the_last(tmp_path, capsys):
    with open_metrics(tmp_path) as metrics:
        metrics.step(report(1, math.nan, grad_norm=math.inf, usage=(), skipped=True))
        metrics.step(report(2, 9.0, grad_norm=math.inf, usage=(), skipped=True))
        metrics.step(report(3, 4.0, grad_norm=70.0, usage=(), skipped=True))
        metrics.step(StepReport(4, None, 0.25, 0.5, None, True, 4, 16, 256))
        metrics.step(report(5, 3.0))
        metrics.step(report(6, 1.0))
        metrics.step(StepReport(7, None, 0.25, 0.5, None, True, 4, 28, 448, usage=USAGE))
    keys = ("loss_max", "loss_max_step", "grad_norm_max", "grad_norm_max_step", "first_nan_step")
    found = [[row.get(key) for key in keys] for row in rows(tmp_path)]
    assert found == [[9, 2, 70, 3, 1], [1, 6, 2, 6, None], [None] * 5]
    assert (
        "| loss_max=9.000000 | loss_max_step=2 | grad_norm_max=70.000 | grad_norm_max_step=3 | "
        "first_nan_step=1 |" in capsys.readouterr().out
    )
    assert scalars(tmp_path / "tensorboard", "spikes/loss_max") == [(5, 9), (6, 1)]


def test_values_that_are_not_finite_leave_valid_json(tmp_path):
    with open_metrics(tmp_path) as metrics:
        metrics.step(report(1, math.nan, grad_norm=math.inf, skipped=True))
    assert [(row["loss"], row["grad_norm"]) for row in rows(tmp_path)] == [(None, None)]


def test_tensorboard_reads_back_against_steps_samples_and_tokens(tmp_path):
    run(tmp_path, range(1, 3))
    events = tmp_path / "tensorboard"
    assert scalars(events, LOSS) == [(1, 1), (2, 2)]
    assert scalars(events, f"{LOSS} vs samples") == [(4, 1), (8, 2)]
    assert scalars(events, f"{LOSS} vs tokens") == [(64, 1), (128, 2)]
    assert scalars(events, "learning-rate/learning-rate") == [(1, 0.5), (2, 0.5)]
    assert scalars(events, "lm-loss-validation/lm loss validation vs tokens") == [(128, 2)]
    assert scalars(events, "lm-loss-validation-by-corpus/web") == [(2, 1)]
    assert scalars(events, "mine") == [(1, 10), (2, 20)]
    (arguments,) = EventAccumulator(str(events)).Reload().Tensors("arguments")
    assert b"hidden_size: 64" in arguments.tensor_proto.string_val[0]


def test_tensorboard_has_its_own_interval(tmp_path):
    with open_metrics(tmp_path, "--tensorboard-log-interval 2") as metrics:
        for step in range(1, 6):
            metrics.step(report(step, usage=USAGE if step == 5 else ()))
    assert [step for step, _ in scalars(tmp_path / "tensorboard", LOSS)] == [2, 4, 5]
    assert [row["iteration"] for row in rows(tmp_path)] == [5]


@pytest.mark.parametrize(("died_after", "torn_bytes"), [(5, 0), (3, 9)])
def test_after_a_resume_each_step_is_there_once(tmp_path, died_after, torn_bytes):
    run(tmp_path, range(1, died_after + 1))
    events = tmp_path / "tensorboard"
    for path in (tmp_path / "metrics.jsonl", *events.iterdir()):
        os.truncate(path, path.stat().st_size - torn_bytes)
    run(tmp_path, range(3, 5), loss=9.0)
    found = [(row["iteration"], row.get("loss")) for row in rows(tmp_path)]
    assert found == [(1, 1), (2, 2), (2, None), (3, 9), (4, 9), (4, None)]
    assert scalars(events, f"{LOSS} vs tokens") == [(64, 1), (128, 2), (192, 9), (256, 9)]
    assert scalars(events, "lm-loss-validation/lm loss validation") == [(2, 2), (4, 2)]


def test_zeros_left_by_a_crash_do_not_stop_a_resume(tmp_path):
    run(tmp_path, range(1, 2))
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\0\0 2}\n{"iteration": 3}\n')
    run(tmp_path, range(2, 3))
    assert [row["iteration"] for row in rows(tmp_path) if "loss" in row] == [1, 2]


def test_a_run_leaves_the_events_of_another_alone(tmp_path):
    flags = f"--tensorboard-dir {tmp_path}/shared"
    run(tmp_path / "a", range(1, 4), flags)
    (path,) = (tmp_path / "shared").iterdir()
    before = path.read_bytes()
    run(tmp_path / "b", range(1, 2), flags)
    assert path.read_bytes() == before


def test_a_newer_metrics_file_is_refused_and_kept(tmp_path):
    line = '{"iteration": 1, "format_version": 2}\n'
    (tmp_path / "metrics.jsonl").write_text(line)
    with pytest.raises(UserError, match="line 1: format_version is 2"):
        open_metrics(tmp_path, start=1)
    assert (tmp_path / "metrics.jsonl").read_text() == line


def test_a_failing_logger_is_reported_once_and_ends_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(TensorBoardSink, "write", lambda *_: 1 / 0)
    run(tmp_path / "a", range(1, 4))
    (tmp_path / "file").touch()
    run(tmp_path / "b", range(1, 4), f"--tensorboard-dir {tmp_path}/file/events")
    assert caplog.text.count("Logging to TensorBoard failed") == 2
    assert len(rows(tmp_path / "a")) == len(rows(tmp_path / "b")) == 4


def test_what_a_full_disk_refused_is_written_once_there_is_room(tmp_path, capsys, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with open_metrics(tmp_path) as metrics:
        metrics.step(report(1))
        room = (tmp_path / "metrics.jsonl").stat().st_size + 100  # for a part of one more row
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            for step in (2, 3):
                metrics.step(report(step))
            meanwhile = rows(tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(meanwhile) == 1
    assert [row["iteration"] for row in rows(tmp_path)] == [1, 2, 3]
    assert scalars(tmp_path / "tensorboard", LOSS) == [(1, 1), (2, 2), (3, 3)]
    assert caplog.text.count("Logging to metrics.jsonl failed") == 1


def test_what_a_network_disk_dropped_at_the_sync_is_written_again(tmp_path, monkeypatch):
    def over_quota(descriptor):
        os.ftruncate(descriptor, 4)
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    file = AppendFile(tmp_path / "log")
    file.append(b"one\n")
    file.sync()
    file.append(b"two\n")
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "fsync", over_quota)
        file.sync()
    file.append(b"three\n")
    file.close()
    assert (tmp_path / "log").read_bytes() == b"one\ntwo\nthree\n"


def test_odd_names_reach_every_logger_spelled_out(tmp_path, capsys, caplog):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    with open_metrics(folder) as metrics:
        metrics.evaluation(1, "valid", Evaluation(2.0, {"caf\udce9": 1.0, "a\x1b[2J": 3.0}, 0))
    assert not caplog.text
    assert r"caf\xe9=1.000000 | a\x1b[2J=3.000000" in capsys.readouterr().out
    events = folder.rename(tmp_path / "plain") / "tensorboard"
    assert scalars(events, r"lm-loss-validation-by-corpus/caf\xe9") == [(1, 1)]


def test_a_loss_that_is_not_finite_has_no_finite_perplexity(tmp_path, capsys):
    with open_metrics(tmp_path) as metrics:
        for loss in (math.nan, math.inf):
            metrics.evaluation(1, "valid", Evaluation(loss, {}, 0))
    assert re.findall(r"PPL=(\S+)", capsys.readouterr().out) == ["nan", "inf"]
    assert [row["valid_ppl"] for row in rows(tmp_path)] == [None, None]


def test_a_terminal_gets_a_bar_and_short_lines(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    run(tmp_path, range(1, 3))
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", capsys.readouterr().out)
    for part in ("step   2  loss 2.0000  lr 5.00e-01", "mine 20", "2/100", "left", "[b]code=3.0"):
        assert part in shown


def test_the_terminal_of_an_open_mpi_rank_gets_megatrons_line(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "1")
    run(tmp_path, range(1, 3))
    shown = capsys.readouterr().out
    assert shown.count("consumed_samples=") == 2 and "\x1b" not in shown


def test_a_loop_of_ones_own(tmp_path, capsys):
    with TrainingMetrics.in_folder(tmp_path) as metrics:
        metrics.record("accuracy", 0.5)
        metrics.log(1, loss=2, consumed_tokens=64)
        metrics.log(2, loss=3)
    with pytest.raises(UserError, match="resume_after"):
        TrainingMetrics.in_folder(tmp_path)
    with TrainingMetrics.in_folder(tmp_path, resume_after=1) as metrics:
        metrics.log(2, loss=1, consumed_tokens=128)
    assert [(row["loss"], row.get("accuracy")) for row in rows(tmp_path)] == [(2, 0.5), (1, None)]
    assert scalars(tmp_path / "tensorboard", f"{LOSS} vs tokens") == [(64, 2), (128, 1)]
    assert "| accuracy=0.5 | loss=2 |" in capsys.readouterr().out
