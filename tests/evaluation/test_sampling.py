import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from megatron_lite.evaluation.config import SamplingConfig
from megatron_lite.evaluation.generation import choose_tokens, seeded_generator


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1.0), (0.5, 0, 1.0), (2.0, 3, 1.0), (1.0, 0, 0.8), (2.0, 4, 0.7), (1.0, 99, 0.0)],
)
def test_draws_follow_the_distribution_that_transformers_defines(temperature, top_k, top_p):
    logits = torch.tensor([[0.3, 2.0, -1.0, 1.2, 0.0, 0.9]])
    scores = TemperatureLogitsWarper(temperature)(None, logits)
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 6)(None, scores))
    expected = scores.softmax(-1)[0]

    draws = 6000
    generators = [seeded_generator(0, str(n), logits.device) for n in range(draws)]
    config = SamplingConfig(top_k=top_k, top_p=top_p)
    tokens = choose_tokens(logits.expand(draws, -1), generators, temperature, config)
    shares = tokens.bincount(minlength=6) / draws
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()


def test_a_draw_of_zero_cannot_choose_a_token_that_was_ruled_out(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda self, generator: self.zero_())
    logits = torch.tensor([[0.0, 9.0, 1.0]])
    assert choose_tokens(logits, [None], 1.0, SamplingConfig(top_p=0.9)).tolist() == [1]
