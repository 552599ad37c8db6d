import pytest
import torch

from tests.engine.layouts import allow_fp16
from tests.support import job, series, train, weights, write_corpus

STEPS = 6
PLAIN_SGD = {"optimizer": "sgd", "sgd_momentum": 0, "lr": 0.1, "weight_decay": 0}
PLAIN_SGD |= {"lr_decay_style": "constant", "train_iters": STEPS, "save_interval": 1}


def update_sizes(run):
    saved = [weights(run, str(step)) for step in range(1, STEPS + 1)]
    flat = torch.stack([torch.cat([w.flatten() for w in each.values()]) for each in saved])
    return flat.diff(dim=0).norm(dim=1).tolist()


@pytest.mark.parametrize(("stage", "clip"), [(1, 0), (2, 0), (3, 0), (1, 0.3), (3, 0.3)])
def test_fp16_applies_the_whole_gradient_where_the_scale_doubles(
    tmp_path, monkeypatch, stage, clip
):
    allow_fp16(monkeypatch)
    corpus, options = write_corpus(tmp_path / "corpus"), PLAIN_SGD | {"clip_grad": clip}
    scaled = {"fp16": True, "initial_loss_scale": 1024, "loss_scale_window": 2, "zero_stage": stage}
    train(job(corpus, tmp_path / "fp32", **options))
    train(job(corpus, tmp_path / "fp16", **options, **scaled))
    assert len(set(series(tmp_path / "fp16", "loss_scale"))) == 3
    for measure in (update_sizes, lambda run: series(run, "grad_norm")):
        assert measure(tmp_path / "fp16") == pytest.approx(measure(tmp_path / "fp32"), rel=0.01)
