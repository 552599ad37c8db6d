import pytest
import torch

from megatron_lite.config.sections.optimizer import OptimizerConfig
from tests.support import job, series, train, write_corpus

adamw8bit = pytest.importorskip("megatron_lite.optim.adamw8bit", reason="needs bitsandbytes")


def stepped(make, size):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(size))
    optimizer = make([{"params": [weight], "lr": 0.01, "weight_decay": 0.5}])
    for _ in range(5):
        weight.grad = torch.randn(size)
        optimizer.step()
    return weight, optimizer


@pytest.mark.parametrize(("size", "stored"), [(10_001, torch.uint8), (100, torch.float32)])
def test_it_follows_adamw_and_unpacks_to_its_state(size, stored):
    config = OptimizerConfig(adam_beta1=0.8, adam_beta2=0.9)
    weight, optimizer = stepped(lambda groups: adamw8bit.PortableAdamW8bit(groups, config), size)
    expected, plain = stepped(lambda groups: torch.optim.AdamW(groups, betas=(0.8, 0.9)), size)
    assert (weight - expected).abs().mean() < 5e-4  # of a change of about 0.03
    assert [state["state1"].dtype for state in optimizer._inner.state.values()] == [stored]
    state = optimizer.unpacked_state(weight)
    assert state["step"] == 5
    for key in ("exp_avg", "exp_avg_sq"):
        assert (state[key] - plain.state[expected][key]).norm() < 0.03 * state[key].norm()


def test_a_partition_past_the_kernels_reach_is_stepped_in_pieces_to_the_same_result(monkeypatch):
    def make(groups):
        return adamw8bit.PortableAdamW8bit(groups, OptimizerConfig())

    expected, whole = stepped(make, 13_000)
    expected_state = whole.unpacked_state(expected)
    assert adamw8bit.PIECE_ELEMENTS < 2**31
    monkeypatch.setattr(adamw8bit, "PIECE_ELEMENTS", 8192)
    weight, optimizer = stepped(make, 13_000)
    assert [len(piece) for piece in optimizer._inner.state] == [8192, 4808]
    torch.testing.assert_close(weight, expected)
    torch.testing.assert_close(optimizer.unpacked_state(weight), expected_state)


def test_packing_undoes_unpacking_bit_for_bit():
    def make(groups):
        return adamw8bit.PortableAdamW8bit(groups, OptimizerConfig())

    weight, optimizer = stepped(make, 1_000_000)
    state = optimizer.unpacked_state(weight)
    optimizer.load_unpacked_state(weight, state)
    torch.testing.assert_close(optimizer.unpacked_state(weight), state, rtol=0, atol=0)


def test_a_resume_goes_on_as_if_unbroken(tmp_path, monkeypatch):
    monkeypatch.setattr(adamw8bit, "PIECE_ELEMENTS", 8192)
    corpus = write_corpus(tmp_path / "corpus")
    train(job(corpus, tmp_path / "whole", optimizer="adamw8bit"))
    for _ in range(2):
        train(job(corpus, tmp_path / "broken", optimizer="adamw8bit", exit_interval=5))
    assert series(tmp_path / "broken") == series(tmp_path / "whole")
    assert series(tmp_path / "whole")[-1] < series(tmp_path / "whole")[0] - 0.1
