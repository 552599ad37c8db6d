"""A named loss term is trained and logged alike from any stage, under any layout."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from megatron_lite import main
from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.model.blocks.layer import TransformerLayer
from megatron_lite.training.plan.prepare import prepare_run
from tests.engine.layouts import OFFLOAD, PIPELINE, TENSOR
from tests.reference import random_decoder, tensors_of
from tests.support import GPT, job, series, train_on_ranks, weights, write_corpus

STEP = {"optimizer": "sgd", "lr": 0.01, "lr_decay_style": "constant", "train_iters": 1}
STEP |= {"model": GPT, "weight_decay": 0, "clip_grad": 0, "eod_mask_loss": True, "eval_iters": 0}
TERMS = {"loss_terms": ["activation=60", "peak=0.1"]}
FP16 = {"fp16": True, "loss_scale": 64}
LAYOUTS = {
    "data": {},
    "zero3": {"zero_stage": 3},
    "tensor": TENSOR,
    "pipeline": PIPELINE | {"recompute_granularity": "full"},
    "pipeline-one-micro-batch": PIPELINE | {"micro_batch_size": 8},
    "pipeline-fp16": PIPELINE | FP16,
    "pipeline-fp16-offload": PIPELINE | FP16 | OFFLOAD,
    "pipeline-bf16-offload": PIPELINE | {"bf16": True} | OFFLOAD,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objective")
    corpus = write_corpus(folder / "corpus")
    jobs = [job(corpus, folder / name, **STEP | TERMS | layout) for name, layout in LAYOUTS.items()]
    train_on_ranks(2, jobs, folder / "logs", Path(__file__).with_name("extra_term.py"))
    return folder


def test_a_sum_that_no_term_declares_is_not_dropped(tmp_path, monkeypatch, capsys):
    plain = TransformerLayer.forward

    def forward(*arguments):
        hidden, _ = plain(*arguments)
        return hidden, {"activation": hidden.sum()}

    monkeypatch.setattr(TransformerLayer, "forward", forward)
    assert main(["train", *job(write_corpus(tmp_path / "corpus"), tmp_path / "run", **STEP)]) == 1
    assert "a sum for activation, which its loss_terms lack" in capsys.readouterr().err


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_update_and_the_logged_terms_follow_the_formula(folder, name):
    plan = prepare_run(read_requests(job(folder / "corpus", folder / "unused", **STEP))[0], 1)
    model, batch = random_decoder(plan.config.model, plan.config.batch.seed), plan.datasets.train
    batch, hiddens = batch.batch(range(8)), []
    for layer in model.blocks():
        layer.register_forward_hook(lambda _, inputs, output: hiddens.append(output[0]))
    logits = model.head.logits(model.transform(torch.tensor(batch.tokens)))
    next_token = F.cross_entropy(logits.flatten(0, 1), torch.tensor(batch.labels).flatten())
    counted = torch.tensor(batch.labels) >= 0
    extra = torch.stack(hiddens)[:, counted].square().sum(dim=-1).mean()
    peak = logits[counted].square().sum(dim=-1).mean()
    (next_token + 60 * extra + 0.1 * peak).backward()

    tolerance = 0.02 if "16" in name else 1e-4
    assert series(folder / name) == pytest.approx([next_token.item()], rel=tolerance)
    assert series(folder / name, "activation_loss") == pytest.approx([extra.item()], rel=tolerance)
    assert series(folder / name, "peak_loss") == pytest.approx([peak.item()], rel=tolerance)
    saved, tensors = weights(folder / name), tensors_of(model)
    applied = torch.cat([(tensors[key] - saved[key]).flatten() for key in tensors]) / STEP["lr"]
    expected = torch.cat([tensor.grad.flatten() for tensor in tensors.values()])
    assert (applied - expected).norm() < tolerance * expected.norm()
    norm = expected.norm().item()
    assert series(folder / name, "grad_norm") == pytest.approx([norm], rel=tolerance)
