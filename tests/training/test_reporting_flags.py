"""Flags whose only trace is in the log or the metrics."""

import pytest
import torch

from megatron_lite.checkpoint.store import find_checkpoint
from megatron_lite.engine import device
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
