import numpy as np
import pytest
import torch

from megatron_lite.data.batch import Batch
from megatron_lite.model import attention, matmul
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

    ours = attention.causal_attention(*parts, documents, window, 0.0).float()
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


@pytest.mark.parametrize("packed", [False, True])
def test_a_cpu_without_16_bit_instructions_attends_in_fp32_and_keeps_16_bits(packed, monkeypatch):
    monkeypatch.setattr(matmul, "cpu_multiplies", lambda _: False)
    check_attention(torch.device("cpu"), torch.float16, packed, None, 1e-2)

    kept = []
    heads = torch.randn(2, 20, 4, 16).bfloat16().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        attention.causal_attention(heads, heads, heads, None, None, 0.0)
    assert [tensor.dtype for tensor in kept if tensor.ndim == 4] == [torch.bfloat16] * 4


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("packed", [False, True])
def test_the_variable_length_kernel_takes_our_call_in_both_passes(packed, window, monkeypatch):
    """Without a card only shapes can be checked, on meta tensors."""
    monkeypatch.setattr(attention.nvidia, "has_variable_length_kernel", lambda _: True)
    sizes = [(2, 20, heads, 16) for heads in (4, 2, 2)]
    parts = [torch.empty(s, device="meta", dtype=torch.bfloat16, requires_grad=True) for s in sizes]
    batch = Batch(DOCUMENTS, DOCUMENTS, np.zeros(2), documents=DOCUMENTS if packed else None)
    documents = micro_batch(batch, slice(None), torch.device("meta")).documents
    attended = attention.causal_attention(*parts, documents, window, 0.0)
    assert [gradient.shape for gradient in torch.autograd.grad(attended.sum(), parts)] == sizes


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 3e-2)])
def test_the_accelerators_kernels_do_the_same(packed, window, dtype, tolerance):
    check_attention(torch.accelerator.current_accelerator(), dtype, packed, window, tolerance)
