import numpy as np
import pytest
import torch

from megatron_lite.data.batch import Batch
from megatron_lite.model.kernels import attention
from megatron_lite.model.kv_cache import KeyValueCache
from megatron_lite.model.micro_batch import micro_batch

DOCUMENTS = np.array([[0] * 5 + [1] * 1 + [2] * 14, [2] * 11 + [3] * 9])


def by_the_formula(query, key, value, documents, window):
    places = torch.arange(query.shape[1], device=query.device)
    back = places[:, None] - places
    visible = (back >= 0) & (back < (window or 10**9))
    visible = visible & (documents[:, :, None] == documents[:, None, :])
    key, value = (part.repeat_interleave(2, dim=2) for part in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
    weights = scores.masked_fill(~visible[:, None], float("-inf")).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, value)


def check_attention(device, dtype, packed, window, tolerance):
    torch.manual_seed(0)
    parts = [
        torch.randn(2, 20, heads, 16).to(device, dtype).requires_grad_() for heads in (4, 2, 2)
    ]
    batch = Batch(DOCUMENTS, DOCUMENTS, np.zeros(2), documents=DOCUMENTS if packed else None)
    documents = micro_batch(batch, slice(None), device).documents

    ours = attention.causal_attention(*parts, documents, window).float()
    numbers = torch.tensor(DOCUMENTS * packed, device=device)
    expected = by_the_formula(*(part.float() for part in parts), numbers, window)
    close = {"atol": tolerance, "rtol": tolerance}
    torch.testing.assert_close(ours, expected, **close)
    gradients = [torch.autograd.grad(result.square().sum(), parts) for result in (ours, expected)]
    torch.testing.assert_close(*gradients, **close)


@pytest.mark.parametrize("window", [None, 1, 6, 20])
@pytest.mark.parametrize("packed", [False, True])
def test_attention_sees_only_its_own_document_and_window(packed, window, monkeypatch):
    monkeypatch.setattr(attention, "WINDOW_BLOCK", 8)
    check_attention(torch.device("cpu"), torch.float32, packed, window, 1e-5)


def dropped(seed, tensor_rank=None, packed=True):
    """Attention's weights [queries, keys] after dropout, and the values' gradient."""
    query = torch.zeros(2, 20, 1, 20)
    value = torch.eye(20)[None, :, None].repeat(2, 1, 1, 1).requires_grad_()
    batch = Batch(DOCUMENTS, DOCUMENTS, np.zeros(2), documents=DOCUMENTS if packed else None)
    documents = micro_batch(batch, slice(None), torch.device("cpu")).documents
    dropout = attention.Dropout(0.5, torch.tensor([seed]), tensor_rank)
    weights = attention.causal_attention(query, query, value, documents, None, dropout)
    return weights[:, :, 0], torch.autograd.grad(weights.sum(), value)[0][:, :, 0, 0]


@pytest.mark.parametrize(("packed", "tensor_rank"), [(True, None), (False, 0)])
def test_dropout_has_one_mask_in_both_passes_and_another_on_each_tensor_rank(packed, tensor_rank):
    stream = torch.get_rng_state()
    weights, gradient = dropped(1, tensor_rank, packed)
    assert torch.equal(torch.get_rng_state(), stream)
    torch.testing.assert_close(gradient, weights.sum(dim=1))
    assert weights.sum(dim=2).mean().item() == pytest.approx(1, abs=0.2)
    assert torch.equal(dropped(1, tensor_rank, packed)[0], weights)
    assert not torch.equal(dropped(7, tensor_rank, packed)[0], weights)
    assert not torch.equal(dropped(1, 1, packed)[0], weights)


def test_cudnn_never_gets_a_mask_or_the_length_of_a_document(monkeypatch):
    allowed, kernel = [], attention.F.scaled_dot_product_attention

    def watched(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return kernel(*arguments, **options)

    torch.backends.cuda.enable_cudnn_sdp(True)  # as a pretraining run does
    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", watched)
    check_attention(torch.device("cpu"), torch.float32, True, None, 1e-5)
    check_attention(torch.device("cpu"), torch.float32, False, 6, 1e-5)
    cache, heads = KeyValueCache(torch.zeros(2)), torch.zeros(2, 20, 4, 16)
    cache.advance(20)
    cache.attend(None, heads, heads, heads, None, None)
    assert allowed and not any(allowed)
    check_attention(torch.device("cpu"), torch.float32, False, None, 1e-5)
    assert allowed[-1]
