"""Every block's gradients, memory and traffic under tensor, sequence and context parallelism."""

from pathlib import Path

import pytest

from tests.support import train_on_ranks

SLOW = pytest.mark.slow
# The tensor size, the context size, sequence parallelism, the compiler's backend, and the models
# (by default all).
EAGER = [(2, 1, False, None), (2, 1, True, None), (1, 2, False, None)]


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        pytest.param(2, EAGER, id="two"),
        pytest.param(4, [(2, 2, False, None), (2, 2, True, None)], id="four", marks=SLOW),
        pytest.param(
            2,
            [(*each[:3], "aot_eager", "gpt", "latent") for each in EAGER],
            id="traced",
            marks=SLOW,
        ),
        pytest.param(
            2, [(*each[:3], "inductor", "llama") for each in EAGER], id="compiled", marks=SLOW
        ),
    ],
)
def test_split_models_equal_whole_ones_and_cost_what_their_specs_say(tmp_path, ranks, layouts):
    train_on_ranks(ranks, layouts, tmp_path, Path(__file__).with_name("split_ranks.py"))
