"""Own blocks, loss terms, groups and callbacks together give one result under every layout."""

from pathlib import Path

import pytest

from tests.engine.layouts import (
    CONTEXT,
    MODELS,
    PIPELINE,
    SEQUENCE,
    TENSOR,
    assert_same_weights,
    with_gathering,
)
from tests.extensions.additions import BLOCK_OPTIONS, register
from tests.support import job, series, train, train_on_ranks, weights

pytestmark = pytest.mark.slow

OPTIONS = MODELS["untied"] | BLOCK_OPTIONS | {"optimizer": "muon", "train_iters": 4}
OPTIONS |= {"loss_terms": ["size=0.1", "again=0.5"], "callbacks": "peek", "eval_iters": 1}
OPTIONS |= {"parameter_groups": ["*.scale lr_mult=3"], "distributed_timeout_minutes": 2}
COMPILED, FULL = {"compile": True}, {"recompute_granularity": "full"}
# The callback stops each run halfway, and it goes on under the next layout.
LAYOUTS = {
    2: [
        (TENSOR, with_gathering({"zero_stage": 3, "recompute_granularity": "selective"})),
        (SEQUENCE | {"recompute_granularity": "selective"}, PIPELINE | FULL),
        (CONTEXT | {"micro_batch_size": 1}, {"zero_stage": 2, "log_layer_stats": 1}),
        (SEQUENCE | COMPILED, TENSOR | COMPILED),
    ],
    4: [(SEQUENCE | CONTEXT, with_gathering(TENSOR | CONTEXT | {"zero_stage": 3}))],
}
LOGGED = ["loss", "grad_norm", "valid_loss", "size_loss", "again_loss"]
LOGGED += ["peek/steps", "peek/embedding.words.weight", "peek/layers.2.mlp.block.down.weight"]


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_a_run_that_changes_layout_halfway_equals_one_rank(corpus, tmp_path, ranks):
    jobs = [
        job(corpus, tmp_path / str(number), **OPTIONS | layout)
        for number, halves in enumerate(LAYOUTS[ranks])
        for layout in halves
    ]
    train_on_ranks(ranks, jobs, tmp_path / "logs", Path(__file__).with_name("additions.py"))
    register()
    alone = tmp_path / "alone"
    for _ in range(2):
        train(job(corpus, alone, **OPTIONS, micro_batch_size=8))
    assert series(alone, "peek/steps") == [1, 2, 3, 4]
    assert series(alone, "again_loss") == pytest.approx(series(alone), abs=1e-5)
    for number in range(len(LAYOUTS[ranks])):
        run = tmp_path / str(number)
        assert "iter_0000002" in [path.name for path in run.iterdir()]
        for key in LOGGED:
            assert series(run, key) == pytest.approx(series(alone, key), abs=1e-4), (number, key)
        assert_same_weights(run, weights(alone), 1e-4)
