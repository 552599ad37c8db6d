"""`evaluate perplexity` on the families with experts or newer blocks."""

import math

import pytest
import torch

from tests.evaluation.files import scores_of
from tests.formats.models import TINY, hf_model

TEXT = "Now is the winter of our discontent."


@pytest.mark.parametrize("family", TINY)
def test_it_is_that_of_transformers(family, tmp_path):
    model = hf_model(tmp_path / "model", family)
    (tmp_path / "a.txt").write_text(TEXT)
    words = ("perplexity", "--model", tmp_path / "model", "--data", tmp_path / "a.txt")
    tokens = torch.tensor([[*TEXT.encode(), 256]])
    expected = math.exp(model(tokens, labels=tokens).loss.item())
    assert scores_of(tmp_path / "out.json", *words)["perplexity"] == pytest.approx(expected, 1e-5)
