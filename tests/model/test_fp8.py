"""fp8 products against a formula, and runs in fp8."""

import math

import numpy as np
import pytest
import torch

from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.config.sections.parallel import PrecisionConfig
from megatron_lite.engine.device import choose_dtype
from megatron_lite.model.kernels.linear import Linear, project
from megatron_lite.parallel.mesh import Group
from megatron_lite.runtime.errors import UserError
from megatron_lite.training.plan.prepare import prepare_run
from tests.engine.layouts import GATHER_EVERYTHING, PIPELINE, SEQUENCE, TENSOR
from tests.support import LLAMA, job, series, train, train_on_ranks, write_corpus

# Bits of the mantissa, the exponent of the least normal number, and the largest number.
E4M3, E5M2 = (3, -6, 448), (2, -14, 57344)
WIDE = LLAMA | {"hidden_size": 64, "ffn_hidden_size": 64}


def rounded(tensor, kind):
    """To the nearest fp8 number times a power of two, without any fp8 type."""
    (bits, least, largest), values = kind, tensor.detach().double().numpy()
    scale = 2.0 ** math.ceil(math.log2(np.abs(values).max() / largest))
    exponents = np.maximum(np.frexp(values / scale)[1] - 1, least)
    steps = scale * 2.0 ** (exponents - bits)
    return torch.tensor(np.round(values / steps) * steps)


def products(rows, weight, bias, gradient, fp8):
    output = project(rows, weight, bias, fp8)
    return output, *torch.autograd.grad(output, [rows, weight, bias], gradient)


def factors(tokens, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = {(tokens, 32): 50.0, (48, 32): 0.02, (48,): 1.0, (tokens, 48): 1e-9}
    return [
        (size * torch.randn(shape) ** 3).to(dtype).requires_grad_()
        for shape, size in shapes.items()
    ]


def check_products(device, fp8, dtype, tolerance, tokens):
    rows, weight, bias, gradient = given = factors(tokens, dtype)
    x, w = rounded(rows, E4M3), rounded(weight, E4M3)
    g = rounded(gradient, E5M2 if fp8 == "hybrid" else E4M3)
    expected = x @ w.T + bias.double(), g @ w, g.T @ x, gradient.double().sum(dim=0)
    results = products(*(tensor.to(device) for tensor in given), fp8)
    for found, wanted in zip(results, expected, strict=True):
        assert found.dtype == dtype
        assert (found.cpu() - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize("fp8", ["e4m3", "hybrid"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 4e-3)])
@pytest.mark.parametrize("tokens", [1, 21, 64])
def test_each_product_is_that_of_the_rounded_factors(fp8, dtype, tolerance, tokens):
    check_products("cpu", fp8, dtype, tolerance, tokens)


@pytest.mark.slow
def test_inductor_rounds_as_the_eager_code_does():
    rows, weight, _, gradient = given = factors(21, torch.bfloat16)
    output = torch.compile(project)(rows, weight, None, "hybrid")
    found = output, *torch.autograd.grad(output, [rows, weight], gradient)
    torch.testing.assert_close(found[1:], products(*given, "hybrid")[1:3], atol=0, rtol=0)
    assert output.equal(project(rows, weight, None, "hybrid"))


def test_zeros_give_zeros_and_an_overflow_is_not_hidden():
    rows, weight, bias, gradient = factors(16)
    assert not any(g.any() for g in products(rows, weight, bias, 0 * gradient, "hybrid")[1:])
    for bad in (math.inf, math.nan):
        broken = gradient.detach().clone()
        broken[3, 5] = bad
        assert not any(g.isfinite().all() for g in products(rows, weight, bias, broken, "e4m3")[1:])


def planned(tmp_path, ranks=1, **options):
    arguments = job(tmp_path / "none", tmp_path / "run", WIDE, **{"data_path": None} | options)
    return prepare_run(read_requests([*arguments, "--dry-run"])[0], ranks)


@pytest.mark.parametrize(
    ("options", "in_fp8"),
    [
        ({}, [0, 1, 2]),
        ({"first_last_layers_bf16": True}, [1]),
        ({"first_last_layers_bf16": True, "num_layers_at_start_in_bf16": 0}, [0, 1]),
        ({"first_last_layers_bf16": True, "num_layers_at_end_in_bf16": 0}, [1, 2]),
    ],
)
def test_the_flags_choose_the_layers(tmp_path, options, in_fp8):
    plan, mesh = planned(tmp_path, fp8_hybrid=True, **options), Group()
    alone = {"pipeline": mesh, "tensor": mesh, "context": mesh, "expert": mesh}
    mesh = type("Mesh", (), alone | {"is_first_stage": True, "is_last_stage": True})
    model = plan.backend.build(plan.config, mesh, torch.float32, None, ())
    for index, layer in model.layers.items():
        formats = {module.fp8 for module in layer.modules() if isinstance(module, Linear)}
        assert formats == {"hybrid" if int(index) in in_fp8 else None}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ffn_hidden_size": 40}, "multiples of 16.*layers.0.mlp.gate.weight is 40 x 64"),
        ({"ffn_hidden_size": 48, **TENSOR}, "multiples of 16.* is 24 x 64"),
        ({"num_experts": 4}, "not supported with --num-experts"),
        ({"first_last_layers_bf16": True, "num_layers": 2}, "leaves no layer"),
        ({"first_last_layers_bf16": True, "fp8_format": None}, "nothing without --fp8-format"),
        ({"fp8_recipe": "blockwise"}, "as in --fp8-recipe tensorwise"),
    ],
)
def test_what_fp8_cannot_do_is_refused_before_the_start(tmp_path, options, words):
    with pytest.raises(UserError, match=words):
        planned(tmp_path, 2, **{"fp8_format": "hybrid"} | options)


def test_an_a100_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    with pytest.raises(UserError, match="A100 cannot compute in fp8"):
        choose_dtype(PrecisionConfig(fp8_format="e4m3"), torch.device("cuda"))


def test_a_run_in_fp8_tracks_fp32_and_is_the_same_under_every_layout(tmp_path, capsys):
    """A rounding that tips over changes a value by 6%, so fp8 has a tolerance of its own."""
    corpus = write_corpus(tmp_path / "corpus")

    def run(name, **options):
        return job(corpus, tmp_path / name, WIDE, **{"fp8_format": "hybrid"} | options)

    layouts = {
        "zero3": {"zero_stage": 3, **GATHER_EVERYTHING},
        "sequence": SEQUENCE | {"recompute_granularity": "selective"},
        "pipeline": PIPELINE | {"micro_batch_size": 4},
    }
    train(run("fp32", fp8_format=None))
    assert "in float32 on" in capsys.readouterr().err
    train(run("one"))
    assert "in float32 and fp8 on" in capsys.readouterr().err
    train_on_ranks(2, [run(name, **layout) for name, layout in layouts.items()], tmp_path / "logs")
    exact, losses = series(tmp_path / "fp32"), series(tmp_path / "one")
    assert losses == pytest.approx(exact, rel=0.01)
    first_norm = series(tmp_path / "one", "grad_norm")[0]
    from_fp32 = abs(first_norm - series(tmp_path / "fp32", "grad_norm")[0])
    assert from_fp32 > 1e-3
    for name in layouts:
        assert series(tmp_path / name) == pytest.approx(losses, rel=0.005), name
        assert abs(series(tmp_path / name, "grad_norm")[0] - first_norm) < from_fp32 / 3, name
