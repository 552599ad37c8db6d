"""Flags whose only trace is in the log or the metrics."""

import time

import pytest
import torch

from megatron_lite.data.blend.stream import Blend
from megatron_lite.engine import device
from megatron_lite.engine.engine import Engine
from megatron_lite.formats.checkpoint.store import find_checkpoint
from tests.support import job, records, train, write_corpus


@pytest.mark.parametrize(("native", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_auto_precision_follows_the_processor(tmp_path, monkeypatch, capsys, native, dtype):
    monkeypatch.setattr(device, "cpu_multiplies", lambda _: native)
    train(job(write_corpus(tmp_path / "corpus"), None, auto_precision=True, train_iters=1))
    assert f"parameters in {dtype} on" in capsys.readouterr().err


def test_logged_norms_are_the_checkpoints_and_mfu_is_a_share_of_the_given_peak(tmp_path):
    flags = {"log_params_norm": True, "log_optimizer_states_to_tensorboard": True}
    corpus, run = write_corpus(tmp_path / "corpus"), tmp_path / "run"
    train(job(corpus, run, train_iters=2, peak_tflops=2, **flags))
    last, saved = records(run)[-1], find_checkpoint(run)

    def norm(read):
        return torch.cat([read(name).flatten() for name in saved.names]).norm().item()

    assert last["params_norm"] == pytest.approx(norm(saved.weight), rel=1e-4)
    moments = norm(lambda name: saved.optimizer_tensor(name, "exp_avg"))
    assert last["exp_avg_norm"] == pytest.approx(moments, rel=1e-4)
    assert last["mfu"] == pytest.approx(last["tflops"] / 2)


def test_a_steps_time_counts_saving_and_nothing_of_an_evaluation(tmp_path, monkeypatch):
    """Time passes only where this test moves the clock."""
    clock, state, evaluate = [0], Blend.state, Engine.evaluate
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0] / 1e9)
    monkeypatch.setattr(time, "perf_counter_ns", lambda: clock[0])

    def slow_to_save(stream, samples):
        clock[0] += 3 * 10**9
        return state(stream, samples)

    def slow_to_evaluate(engine, *arguments):
        with engine._forward_backward.tracer.span("forward"):  # as a pipeline's passes are traced
            clock[0] += 100 * 10**9
        return evaluate(engine, *arguments)

    monkeypatch.setattr(Blend, "state", slow_to_save)
    monkeypatch.setattr(Engine, "evaluate", slow_to_evaluate)
    flags = {"train_iters": 2, "log_interval": 2, "save_interval": 1, "eval_interval": 1}
    train(job(write_corpus(tmp_path / "corpus"), tmp_path / "run", **flags))
    (line,) = records(tmp_path / "run")
    assert line["seconds_per_step"] == line["seconds"]["checkpoint"] == 3 / 2
    assert line["seconds"]["forward"] == 0


def test_a_value_that_is_not_logged_is_named_at_the_start(tmp_path, capsys):
    train(job(write_corpus(tmp_path / "corpus"), None, log_num_zeros_in_grad=True, dry_run=True))
    assert "--log-num-zeros-in-grad (not logged)" in capsys.readouterr().err
