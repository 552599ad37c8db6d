"""Gradients that go straight into their fp32 sums, against autograd's own."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.autograd.graph import get_gradient_edge

from megatron_lite.model.kernels.main_grad import give_main_grad
from megatron_lite.model.recompute import wrap_blocks
from tests.model.test_decoder import CONFIGS, PACKED, PLAIN, on
from tests.reference import random_decoder

FACTOR = 0.3


def model_with_sums(name):
    """The sums are views of one buffer, at odd offsets, and start at 1."""
    model = random_decoder(replace(CONFIGS[name], hidden_dropout=0, attention_dropout=0))
    sizes = [parameter.numel() for parameter in model.parameters()]
    sums = torch.ones(1 + sum(sizes))[1:].split(sizes)
    for parameter, total in zip(model.parameters(), sums, strict=True):
        give_main_grad(parameter, total.view(parameter.shape))
    return model


def loss_of(model, batch, factor=FACTOR):
    output = model(replace(on("cpu", batch), factors={"next_token": FACTOR}))
    return output.weighted_sum({"next_token": factor})


@pytest.mark.parametrize(
    ("name", "recompute", "compiler"),
    [
        ("gpt", None, None),
        ("gpt", "selective", None),
        ("llama", "full", None),
        ("gpt", "full", "aot_eager"),
        ("llama", "selective", "aot_eager"),
        pytest.param("llama", None, "inductor", marks=pytest.mark.slow),
    ],
)
def test_matrices_get_their_gradients_in_the_sums_alone(name, recompute, compiler):
    model, passes = model_with_sums(name), Counter()
    plain = random_decoder(model.config)
    torch.compiler.reset()
    wrap_blocks(model, recompute, compiler)
    nodes = {parameter: get_gradient_edge(parameter).node for parameter in model.parameters()}
    for parameter, node in nodes.items():  # This is how ZeRO learns that a sum is final.
        node.register_hook(lambda *_, parameter=parameter: passes.update([parameter]))
    batches = [PLAIN, replace(PLAIN, tokens=PLAIN.tokens[::-1])] if compiler else [PLAIN, PACKED]
    for side in (model, plain):
        for loss in [loss_of(side, batch) for batch in batches]:  # Both in flight, as in 1F1B.
            loss.backward()

    for parameter, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert (parameter.grad is None) == (parameter.ndim == 2)
        assert passes[parameter] == 2
        found = parameter.main_grad - 1 if parameter.grad is None else parameter.grad
        torch.testing.assert_close(found, expected.grad)


def test_a_pass_with_factors_of_zero_changes_no_sum_as_a_pipelines_rehearsal_needs():
    model, factors = model_with_sums("llama"), {"next_token": 0.0}
    model(replace(on("cpu", PLAIN), factors=factors)).weighted_sum(factors).backward()
    with torch.no_grad():
        loss_of(model, PLAIN)
    assert all((parameter.main_grad == 1).all() for parameter in model.parameters())


def test_a_backward_pass_with_another_factor_than_was_promised_fails():
    with pytest.raises(RuntimeError, match="not weighted by the factor"):
        loss_of(model_with_sums("llama"), PLAIN, 2 * FACTOR).backward()
