"""Gated DeltaNet, against its recurrence and against transformers' Qwen3.5."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from megatron_lite.config.layer_pattern import layer_pattern
from megatron_lite.data.batch import Batch
from megatron_lite.model.blocks.delta_net import GatedDeltaNet
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.kernels import nvidia
from megatron_lite.model.kernels.delta_rule import delta_rule
from megatron_lite.model.kv_cache import KeyValueCache
from tests.model.architectures import HYBRID
from tests.model.test_decoder import CONFIGS, TOKENS, on, small
from tests.model.test_recipes import faults
from tests.reference import random_decoder, tensors_of

LENGTH = 150
# Documents of one token, that end with a chunk, that span chunks, and several within one.
NUMBERS = np.stack([np.repeat(range(4), [1, 63, 70, 16]), np.repeat(range(4), [3, 4, 5, 138])])


def documents_of(numbers):
    return on("cpu", Batch(numbers, numbers, np.zeros(2), documents=numbers)).documents


def random_inputs(strength):
    torch.manual_seed(0)
    query, key = F.normalize(torch.randn(2, 2, LENGTH, 2, 8), dim=-1)
    log_decay, beta = -strength * (torch.rand(2, LENGTH, 4) + 0.5), torch.randn(2, LENGTH, 4)
    parts = query, key, torch.randn(2, LENGTH, 4, 6), log_decay, beta
    return [part.clone().requires_grad_() for part in parts]


def recurrence(query, key, value, log_decay, beta, numbers):
    query, key = (part.double().repeat_interleave(2, dim=2)[..., None] for part in (query, key))
    goes_on = torch.tensor(np.diff(numbers, prepend=-1) == 0)
    kept = (log_decay.double().exp() * goes_on[..., None])[..., None, None]
    rate, state, results = beta.double().sigmoid()[..., None, None], 0, []
    for q, k, v, a, b in zip(*(t.unbind(1) for t in (query, key, value, kept, rate)), strict=True):
        state = a * state
        state = state + b * k * (v - (k * state).sum(dim=-2))[..., None, :]
        results.append((q * state).sum(dim=-2))
    return torch.stack(results, dim=1).float()


@pytest.mark.parametrize("strength", [0.02, 1, 15])
@pytest.mark.parametrize("packed", [False, True])
def test_chunks_give_the_result_and_gradients_of_the_recurrence(strength, packed):
    inputs = random_inputs(strength)
    found = delta_rule(*inputs, documents_of(NUMBERS) if packed else None)
    expected = recurrence(*inputs, NUMBERS * packed)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    pull = torch.randn_like(found)
    gradients = (torch.autograd.grad(result, inputs, pull) for result in (found, expected))
    for ours, exact in zip(*gradients, strict=True):  # A strong decay's is tiny, and still right.
        assert (ours - exact).norm() < 1e-4 * exact.norm()


def test_the_block_equals_that_of_transformers():
    config = CONFIGS["hybrid"]
    keys = {name: value for name, value in HYBRID.items() if name.endswith(("_heads", "_dim"))}
    theirs = qwen.Qwen3_5GatedDeltaNet(
        qwen.Qwen3_5TextConfig(hidden_size=32, rms_norm_eps=1e-5, **keys), 0
    )
    torch.manual_seed(0)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    names = {
        "in_proj_qkv.weight": [f"{name}.weight" for name in ("query", "key", "value")],
        "conv1d.weight": [f"convolution.{name}.weight" for name in ("query", "key", "value")],
        "in_proj_z.weight": ["gate.weight"],
        "in_proj_b.weight": ["beta.weight"],
        "in_proj_a.weight": ["decay.weight"],
        "A_log": ["decay_log_rate"],
        "dt_bias": ["decay_bias"],
        "norm.weight": ["norm.weight"],
        "out_proj.weight": ["output.weight"],
    }
    model = random_decoder(config)
    tensors = tensors_of(model)
    parts = {key: [tensors[f"layers.0.attention.{n}"] for n in own] for key, own in names.items()}
    for name, parameter in theirs.named_parameters():
        sizes = [len(part) for part in parts[name]]
        for part, values in zip(parts[name], parameter.detach().split(sizes), strict=True):
            part.copy_(values)
    hidden, pull = torch.randn(2, 2, LENGTH, 32)
    found, expected = model.layers["0"].attention(hidden, None, None, None, None), theirs(hidden)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.autograd.backward([found, expected], [pull, pull])
    tensors_of(model, tensors)
    for name, parameter in theirs.named_parameters():
        ours = torch.cat([part.grad for part in parts[name]])
        assert (ours - parameter.grad).norm() < 1e-4 * parameter.grad.norm(), name


def slowly_decaying():
    """New weights forget within a token or two, which would hide a state that leaks."""
    model = random_decoder(CONFIGS["hybrid"], scale=3).eval()
    for name, tensor in tensors_of(model).items():
        if name.endswith("decay_log_rate"):
            tensor.fill_(-5)
    return model


def test_state_and_convolution_start_afresh_in_each_document():
    block, hidden = slowly_decaying().layers["0"].attention, torch.randn(2, LENGTH, 32)
    alone = [
        block(row[None, numbers == number], None, None, None, None)
        for row, numbers in zip(hidden, NUMBERS, strict=True)
        for number in range(4)
    ]
    found = block(hidden, None, documents_of(NUMBERS), None, None)
    torch.testing.assert_close(found, torch.cat(alone, dim=1).view_as(found))


def test_generation_carries_a_state_of_fixed_size_past_left_padding():
    model, tokens = slowly_decaying(), torch.tensor(np.tile(TOKENS, 6))
    cache = KeyValueCache(torch.tensor([0, 66]))
    model.logits(tokens[:, :67], cache)
    found = torch.cat([model.logits(token, cache) for token in tokens[:, 67:].split(1, 1)], dim=1)
    expected = [model.logits(tokens[:1])[:, 67:], model.logits(tokens[1:, 66:])[:, 1:]]
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=1e-4)
    assert [part.shape[1] for part in cache.layers[model.layers["0"].attention]] == [4, 3, 3, 3]


@pytest.mark.parametrize("packed", [False, True])
def test_fla_is_called_as_its_kernel_expects(packed, monkeypatch):
    """transformers' reference stands in for the kernel, whose arguments it shares."""

    def kernel(q, k, v, g, beta, scale=None, cu_seqlens=None, cu_seqlens_cpu=None):
        assert q.shape[2] == v.shape[2] and (cu_seqlens is not None) == packed
        lengths = LENGTH
        if packed:
            assert len(q) == 1 and cu_seqlens.dtype == cu_seqlens_cpu.dtype == torch.long
            lengths = cu_seqlens.diff().tolist()
        q = q * scale * q.shape[-1] ** 0.5
        pieces = zip(*(part.split(lengths, dim=1) for part in (q, k, v, g, beta)), strict=True)
        return torch.cat([qwen.torch_chunk_gated_delta_rule(*p)[0] for p in pieces], dim=1), None

    inputs, documents = random_inputs(0.1), documents_of(NUMBERS) if packed else None
    expected = delta_rule(*inputs, documents)
    module = SimpleNamespace(chunk_gated_delta_rule=kernel)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
    monkeypatch.setattr(nvidia, "has_delta_rule_kernel", lambda _: True)
    torch.testing.assert_close(delta_rule(*inputs, documents), expected)


@pytest.mark.parametrize(
    ("text", "linear"), [("3", [0, 1]), ("2", [0, 2]), ("[0]+2*([1])", [1, 2])]
)
def test_the_frequency_chooses_megatrons_layers(text, linear):
    layers = Decoder(replace(CONFIGS["hybrid"], linear_attention_freq=text)).blocks()
    assert [n for n in range(3) if isinstance(layers[n].attention, GatedDeltaNet)] == linear


@pytest.mark.parametrize("text", ["[2]", "[1]*10**9", "[1]*999999999999", "exit()", "[1", "[[1]]"])
def test_a_pattern_is_only_lists_sums_and_repeats(text):
    assert layer_pattern(text) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"linear_attention_freq": None}, "needs --linear-attention-freq"),
        ({"linear_attention_freq": "[1,0]"}, "a list of 3 zeros and ones"),
        ({"linear_attention_freq": "1"}, "leaves no DeltaNet layer"),
        ({"experimental_attention_variant": None}, "does nothing without --experimental-"),
        ({"linear_num_value_heads": 3}, "must divide --linear-num-value-heads 3"),
        ({"linear_num_key_heads": 1, "tensor_model_parallel_size": 2}, "--linear-num-key-heads 1"),
    ],
)
def test_a_hybrid_that_cannot_be_built_is_refused(options, message):
    assert message in faults(HYBRID | options)


def test_the_convolutions_are_left_to_adamw_under_muon():
    model = Decoder(small(HYBRID))
    assert model.is_embedding("layers.0.attention.convolution.key.weight")
    assert not model.is_embedding("layers.0.attention.key.weight")
