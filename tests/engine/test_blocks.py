"""Every block and recipe option trains under a parallel layout as it does on one rank."""

import pytest
import torch

from tests.engine.layouts import (
    CONTEXT,
    MASKED,
    PIPELINE,
    SEQUENCE,
    TENSOR,
    assert_same_run,
    assert_same_weights,
    with_gathering,
)
from tests.model.architectures import BIASED, GEMMA, HYBRID, LATENT, MULTI_TOKEN, OLMO, PLAIN_LATENT
from tests.support import LLAMA, job, records, series, train, train_on_ranks, weights, write_corpus

PACKED = {"reset_attention_mask": True, "reset_position_ids": True, **MASKED}
SHORT = {"global_batch_size": 4, "eval_interval": 10, "eval_iters": 1}
OWN_RATE = {"decoupled_lr": 1e-2, "decoupled_min_lr": 1e-3, "no_embedding_weight_decay": True}
# At the usual rates, the tiny Gemma amplifies rounding a thousandfold in ten steps.
GENTLE = {"lr": 5e-4, "decoupled_lr": 1e-3, "decoupled_min_lr": 1e-4}
SOPHIA = {"optimizer": "sophiag", "sophiag_eps": 1e-4}  # Else rounding decides some steps' signs.
RUNS = {
    "gemma": {"model": GEMMA | MULTI_TOKEN, **PACKED, **OWN_RATE | GENTLE},
    "olmo": {"model": OLMO, **MASKED},
    "biased": {"model": BIASED | MULTI_TOKEN, **MASKED},
    "latent": {"model": LATENT | MULTI_TOKEN, **PACKED, **OWN_RATE},
    "hybrid": {"model": HYBRID | MULTI_TOKEN, **PACKED},
    "plain-latent": {"model": PLAIN_LATENT | MULTI_TOKEN, **MASKED, **SOPHIA},
}
LAYOUTS = {
    "tensor": TENSOR,
    "sequence": SEQUENCE,
    "context": CONTEXT,
    "pipeline": PIPELINE,
    "zero3": with_gathering({"zero_stage": 3}),
}
QUICK = [("olmo", "tensor"), ("hybrid", "context"), ("latent", "sequence"), ("latent", "pipeline")]
OTHERS = [(run, layout) for run in RUNS for layout in LAYOUTS if (run, layout) not in QUICK]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("data") / "corpus")


@pytest.mark.slow  # The default run has these blocks in the pairwise sample and in test_split.py.
@pytest.mark.parametrize("cases", [QUICK, OTHERS], ids=["some", "others"])
def test_two_ranks_equal_one(cases, corpus, tmp_path):
    jobs = [
        job(corpus, tmp_path / f"{run}-{layout}", **RUNS[run], **SHORT, **LAYOUTS[layout])
        for run, layout in cases
    ]
    train_on_ranks(2, jobs, tmp_path / "logs")
    for run in dict(cases):
        train(job(corpus, tmp_path / run, **RUNS[run], **SHORT))
    for run, layout in cases:
        print(run, layout)
        found, expected = tmp_path / f"{run}-{layout}", tmp_path / run
        assert_same_run(found, expected, 2e-5)
        assert_same_weights(found, weights(expected), 2e-4)
        terms = [key for key in records(expected)[0] if key.endswith("_loss")]
        assert ("mtp_2_loss" in terms) == ("mtp_num_layers" in RUNS[run]["model"])
        assert ("output_z_loss" in terms) == ("z_loss" in RUNS[run]["model"])
        for key in terms:
            assert series(found, key) == pytest.approx(series(expected, key), rel=1e-5)


def test_embeddings_follow_their_own_rates_and_can_go_without_decay(corpus, tmp_path):
    """Next to no gradient passes the clip, so SGD only decays: by 1 - rate x decay in each step."""
    options = {"optimizer": "sgd", "sgd_momentum": 0, "clip_grad": 1e-12, "weight_decay": 0.5}
    options |= {"train_iters": 2, "lr_decay_style": "linear", "lr_decay_iters": 2}
    own = {"lr": 0.1, "decoupled_lr": 0.8, "decoupled_min_lr": 0.4}
    runs = {"start": {"lr": 0}, "own": own, "spared": own | {"no_embedding_weight_decay": True}}
    for name, rates in runs.items():
        train(job(corpus, tmp_path / name, LLAMA, **options | rates))
    start, own, spared = (weights(tmp_path / name) for name in runs)
    plain, decoupled = (1 - 0.05) * (1 - 0.025), (1 - 0.4) * (1 - 0.3)
    for name, factors in {
        "layers.0.mlp.up.weight": (plain, plain),
        "head.output.weight": (decoupled, decoupled),
        "embedding.words.weight": (decoupled, 1),
    }.items():
        torch.testing.assert_close([own[name], spared[name]], [start[name] * f for f in factors])
