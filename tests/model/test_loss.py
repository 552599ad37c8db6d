import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_lite.model.kernels import cross_entropy as loss
from megatron_lite.model.kernels import linear as matmul
from megatron_lite.model.kernels.cross_entropy import ChunkedCrossEntropy

VOCABULARY, PADDED, WIDTH = 37, 48, 8


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(loss, "logits_chunk_bytes", lambda on_cpu: 1)
    monkeypatch.setattr(loss, "SHORTEST_CHUNK", 16)
    torch.manual_seed(0)


def inputs(tokens, dtype=torch.float32):
    hidden = torch.randn(tokens, WIDTH).to(dtype).requires_grad_()
    weight = torch.randn(PADDED, WIDTH).to(dtype).requires_grad_()
    return hidden, weight, torch.randint(VOCABULARY, (tokens,))


@pytest.mark.parametrize("tokens", [1, 16, 70])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize("native", [False, True])
def test_losses_and_gradients_equal_plain_cross_entropy(
    tokens, dtype, tolerance, native, monkeypatch
):
    monkeypatch.setattr(matmul, "cpu_multiplies", lambda _: native)
    hidden, weight, labels = inputs(tokens, dtype)
    total, by_token, _ = ChunkedCrossEntropy(VOCABULARY)(hidden, weight, labels)
    logits = hidden.float() @ weight.float()[:VOCABULARY].T
    expected = F.cross_entropy(logits, labels, reduction="none")

    close = {"atol": tolerance, "rtol": tolerance}
    torch.testing.assert_close(by_token, expected, **close)
    ours = torch.autograd.grad(total * 0.3, [hidden, weight])
    torch.testing.assert_close(
        ours, torch.autograd.grad(expected.sum() * 0.3, [hidden, weight]), **close
    )
    assert not ours[1][VOCABULARY:].any()


def test_no_counted_token_gives_zero_and_no_nan():
    hidden, weight, labels = inputs(0)
    total, *_ = ChunkedCrossEntropy(VOCABULARY)(hidden, weight, labels)
    total.backward()
    assert total == 0
    assert not weight.grad.any()


def test_full_logits_never_exist():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, weight, labels = inputs(64)
    with Sizes():
        ChunkedCrossEntropy(VOCABULARY)(hidden, weight, labels)[0].backward()
    assert max(sizes) == 16 * PADDED


def test_drawn_labels_follow_the_prediction_so_their_mean_loss_is_its_entropy():
    hidden, weight, _ = inputs(1)
    draws = (torch.arange(4000) + 0.5) / 4000
    unused = torch.zeros(4000, dtype=torch.long)
    total, *_ = ChunkedCrossEntropy(VOCABULARY)(hidden.expand(4000, -1), weight, unused, draws)
    entropy = torch.distributions.Categorical(logits=hidden @ weight[:VOCABULARY].T).entropy()
    assert total.item() / 4000 == pytest.approx(entropy.item(), abs=0.01)
