"""What only a real GPU can show. scripts/gpu_check.sh runs these, and rehearses them on a CPU."""

import math
from dataclasses import replace

import pytest
import torch

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.kernels.main_grad import add_product, give_main_grad
from megatron_lite.model.kernels.nvidia import multiplies_in_fp8
from megatron_lite.model.micro_batch import micro_batch
from tests.engine.layouts import allow_fp16
from tests.model.test_attention import check_attention
from tests.model.test_decoder import CONFIGS, PACKED, PLAIN
from tests.model.test_experts import ALL_LOSSES, LOADS, check_grouped_product
from tests.model.test_fp8 import check_products
from tests.reference import random_decoder, train_plainly
from tests.support import LLAMA, VOCAB_SIZE, job, series, train, write_corpus

pytestmark = pytest.mark.gpu
APART = {"reset_attention_mask": True, "reset_position_ids": True}
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@pytest.fixture(autouse=True)
def device_is_the_one_asked_for(request, monkeypatch):
    assert (DEVICE.type != "cpu") == request.config.getoption("--on-gpu")
    allow_fp16(monkeypatch)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("data") / "corpus")


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-4),
        ({"zero_stage": 3, "offload_optimizer": True, "offload_param": True}, 1e-4),
        ({"bf16": True}, 0.01),
        ({"bf16": True, "zero_stage": 2, "optimizer": "muon"}, 0.01),
        ({"bf16": True, "compile": True, "recompute_granularity": "selective", **APART}, 0.01),
        ({"fp16": True, "loss_scale": 128}, 0.01),
    ],
    ids=str,
)
def test_a_resumed_run_equals_plain_pytorch_on_the_cpu(corpus, tmp_path, options, tolerance):
    arguments = job(corpus, tmp_path, exit_interval=6, **options)
    expected = train_plainly(arguments)
    for _ in range(2):
        train(arguments)
    assert series(tmp_path) == pytest.approx(expected["loss"], abs=tolerance)


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 3e-2)])
def test_the_attention_kernels_follow_the_formula(packed, window, dtype, tolerance):
    check_attention(DEVICE, dtype, packed, window, tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_device_adds_16_bit_products_to_an_fp32_sum(dtype):
    left, right = torch.randint(-2, 3, (2, 16, 16)).float()  # Their products are exact.
    total = torch.full((16, 16), 2.0**20, device=DEVICE)
    add_product(total, left.to(DEVICE, dtype).T, right.to(DEVICE, dtype))
    assert torch.equal(total.cpu(), 2.0**20 + left.T @ right)


@pytest.mark.parametrize("fp8", ["e4m3", "hybrid"])
@pytest.mark.parametrize("tokens", [21, 64])
def test_fp8_products_follow_the_formula(fp8, tokens):
    if DEVICE.type != "cpu" and not multiplies_in_fp8(DEVICE):
        pytest.skip("this GPU has no fp8")
    check_products(DEVICE, fp8, torch.bfloat16, 4e-3, tokens)


@pytest.mark.parametrize("into_sum", [False, True])
@pytest.mark.parametrize("loads", LOADS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_products_are_right_for_experts_that_get_no_token(into_sum, loads, dtype):
    check_grouped_product(DEVICE, into_sum, loads, dtype)


def test_a_compiled_mixture_with_idle_experts_equals_plain_pytorch(corpus, tmp_path):
    """A step makes 256 choices among 256 experts, so many get no token."""
    model = LLAMA | {"num_experts": 256, "num_layers": 1, "moe_ffn_hidden_size": 16}
    arguments = job(corpus, tmp_path, model, bf16=True, compile=DEVICE.type != "cpu")
    expected = train_plainly(arguments)
    train(arguments)
    assert min(series(tmp_path, "idle_experts")) > 0
    assert series(tmp_path) == pytest.approx(expected["loss"], abs=0.01)


def test_8_bit_adamw_follows_adamw_across_a_resume(corpus, tmp_path):
    pytest.importorskip("bitsandbytes")
    expected = train_plainly(job(corpus, tmp_path, optimizer="adamw"))
    for _ in range(2):
        train(job(corpus, tmp_path, optimizer="adamw8bit", exit_interval=6))
    assert series(tmp_path) == pytest.approx(expected["loss"], abs=0.01)


def test_fp16_overflows_then_learns(corpus, tmp_path):
    train(job(corpus, tmp_path, fp16=True, initial_loss_scale=2**24, train_iters=30))
    assert series(tmp_path, "loss_scale")[-1] < 2**24
    assert series(tmp_path, "valid_loss")[-1] < math.log(VOCAB_SIZE) - 0.1


@pytest.mark.parametrize("batch", [PLAIN, PACKED], ids=["plain", "packed"])
@pytest.mark.parametrize("experts", [{}, {"num_experts": 8, **ALL_LOSSES}], ids=["dense", "moe"])
def test_forward_and_backward_never_wait_for_the_device(batch, experts):
    if not torch.cuda.is_available():
        pytest.skip("only CUDA can report a synchronization")
    if experts and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("PyTorch's grouped product is one kernel only on Hopper and Blackwell")
    config = ModelConfig(**LLAMA, **experts, vocab_size=50, attention_dropout=0)
    model = random_decoder(config).to("cuda", torch.bfloat16)
    for parameter in model.parameters():
        give_main_grad(parameter, torch.zeros_like(parameter, dtype=torch.float32))
    torch.cuda.set_sync_debug_mode("error")
    try:
        sent = micro_batch(batch, slice(None), torch.device("cuda"))
        total = model(replace(sent, factors={"next_token": 1.0})).sums["next_token"]
        total.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert total.isfinite()


@pytest.mark.parametrize("name", ["gemma", "latent", "hybrid"])
def test_each_kind_of_block_has_the_cpus_gradients_in_bf16(name):
    """For the hybrid this checks fla's kernel, where that is installed."""
    sizes = {"qk_head_dim": 12, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    config, found = replace(CONFIGS[name], **sizes), []
    for device, dtype in ((DEVICE, torch.bfloat16), (torch.device("cpu"), torch.float32)):
        model = random_decoder(config).to(device, dtype).eval()
        model(micro_batch(PACKED, slice(None), device)).sums["next_token"].backward()
        found.append(torch.cat([p.grad.flatten().float().cpu() for p in model.layers.parameters()]))
    assert (found[0] - found[1]).norm() < 0.05 * found[1].norm()
