"""The expert layer against a token-by-token formula, and its losses against Megatron's."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.data.batch import IGNORED, Batch
from megatron_lite.formats.sources import open_source
from megatron_lite.model.balancing import TERMS
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.decoder_spec import layer_costs, training_flops
from megatron_lite.model.expert_parallel import apply_expert_parallelism
from megatron_lite.model.kernels import grouped
from megatron_lite.model.kernels.main_grad import give_main_grad
from megatron_lite.model.micro_batch import micro_batch, padded
from megatron_lite.model.recompute import wrap_blocks
from megatron_lite.model.spec import Setting
from megatron_lite.parallel.mesh import Group, Mesh
from megatron_lite.tokenizer import load_tokenizer
from tests.model import test_decoder, test_specs
from tests.reference import random_decoder, tensors_of
from tests.support import LLAMA

CPU = torch.device("cpu")
BASE = ModelConfig(
    **LLAMA, vocab_size=50, hidden_dropout=0, attention_dropout=0, num_experts=8,
    moe_ffn_hidden_size=12,
)  # fmt: skip
ALL_LOSSES = {
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss"),
    "moe_aux_loss_coeff": (1.0, 1.0, 1.0),
    "moe_z_loss_coeff": 1.0,
}
DEEPSEEK = {
    "moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True,
    "moe_router_topk": 4, "moe_router_num_groups": 4, "moe_router_group_topk": 2,
    "moe_router_topk_scaling_factor": 2.5, "moe_shared_expert_intermediate_size": 10,
}  # fmt: skip
LOADS = [(0, 5, 0, 0, 3, 0), (0, 0), (1, 1, 7)]
VARIANTS = {
    "renormalized": {},
    "top-1-gelu": {"moe_router_pre_softmax": True, "moe_router_topk": 1, "swiglu": False},
    "deepseek": DEEPSEEK,
    "softmax-groups": {"moe_router_num_groups": 2, "moe_router_group_topk": 1},
    "gated-shared": {"moe_shared_expert_intermediate_size": 10, "moe_shared_expert_gate": True},
    "sqrtsoftplus": {"moe_router_score_function": "sqrtsoftplus"},
}


def random_batch(seed=0, shape=(4, 12)):
    tokens = np.random.default_rng(seed).integers(50, size=shape)
    return Batch(tokens, np.roll(tokens, -1, axis=1), np.zeros(len(tokens)))


def sums_of(model, batch, rows=slice(None)):
    return model(micro_batch(batch, rows, CPU)).sums


def one_token(config, weights, bias, token):
    def expert(name):
        up = weights[f"{name}.up.weight"] @ token
        inner = F.silu(weights[f"{name}.gate.weight"] @ token) * up if config.swiglu else F.gelu(up)
        return weights[f"{name}.down.weight"] @ inner

    logits, kind = weights["router.weight"] @ token, config.moe_router_score_function
    scores = {
        "softmax": logits.softmax(0),
        "sigmoid": logits.sigmoid(),
        "sqrtsoftplus": logits.exp().log1p().sqrt(),
    }[kind]
    renormalized = not config.moe_router_pre_softmax
    rank = (logits if kind == "softmax" and renormalized else scores + bias).tolist()
    allowed, topk = range(config.num_experts), config.moe_router_topk
    if kept := config.moe_router_group_topk:
        groups = np.split(np.array(allowed), config.moe_router_num_groups)
        groups.sort(key=lambda group: sum(sorted(rank[n] for n in group)[-topk // kept :]))
        allowed = np.concatenate(groups[-kept:]).tolist()
    chosen = sorted(allowed, key=rank.__getitem__)[-topk:]
    scale = config.moe_router_topk_scaling_factor / (scores[chosen].sum() if renormalized else 1)
    output = sum(scale * scores[n] * expert(f"experts.{n}") for n in chosen)
    if config.moe_shared_expert_gate:
        return output + expert("shared") * (weights["shared_gate.weight"] @ token).sigmoid()
    return output + expert("shared") if config.moe_shared_expert_intermediate_size else output


@pytest.mark.parametrize("tokens", [1, 14], ids=["idle-experts", "many-tokens"])
@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_the_layer_and_its_gradients_are_the_formula_for_each_token(options, tokens):
    torch.manual_seed(0)
    config = replace(BASE, **options)
    model, prefix = random_decoder(config, scale=10), "layers.0.mlp."
    block, bias = model.layers["0"].mlp, 0
    if config.moe_router_enable_expert_bias:
        bias = block.router.expert_bias.normal_(std=0.3)
    hidden, direction = torch.randn(1, tokens, 32, requires_grad=True), torch.randn(tokens, 32)
    output = block(hidden)[0][0]
    (output * direction).sum().backward()

    ours = {n.removeprefix(prefix): t for n, t in tensors_of(model).items() if prefix in n}
    weights = {name: tensor.clone().requires_grad_() for name, tensor in ours.items()}
    expected = torch.stack([one_token(config, weights, bias, token) for token in hidden[0]])
    wanted = torch.autograd.grad(
        expected, [hidden, *weights.values()], direction, materialize_grads=True
    )
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close([hidden.grad, *(t.grad for t in ours.values())], list(wanted))


@pytest.mark.parametrize("in_one_kernel", [False, True], ids=["loop", "gpu-path"])
@pytest.mark.parametrize("into_sum", [False, True])
@pytest.mark.parametrize("loads", LOADS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_products_with_empty_groups(monkeypatch, in_one_kernel, into_sum, loads, dtype):
    monkeypatch.setattr(grouped, "has_grouped_kernel", lambda _: in_one_kernel)
    check_grouped_product(CPU, into_sum, loads, dtype)


def check_grouped_product(device, into_sum, loads, dtype):
    def draw(*shape):  # Their products and sums are exact.
        return torch.randint(-3, 4, shape).to(device, dtype).requires_grad_()

    torch.manual_seed(0)
    rows, weight = draw(sum(loads), 8), draw(len(loads), 16, 8)
    total, loads = torch.ones(weight.shape, device=device), torch.tensor(loads, device=device)
    if into_sum:
        give_main_grad(weight, total)
    output = grouped.grouped_project(rows, weight, loads.cumsum(0, dtype=torch.int32))
    direction = draw(*output.shape).detach()
    output.backward(direction)
    expected = (weight.repeat_interleave(loads, dim=0) * rows[:, None]).sum(dim=-1)
    wanted = torch.autograd.grad(expected, [rows, weight], direction)
    found = (total - 1).to(dtype) if into_sum else weight.grad
    torch.testing.assert_close((output, rows.grad, found), (expected, *wanted), rtol=0, atol=0)


def test_a_bf16_model_routes_in_fp32():
    router = random_decoder(BASE, scale=10).layers["0"].mlp.router.bfloat16()
    hidden = torch.randn(2, 5, 32).bfloat16()
    weights, routing = router(hidden)
    assert weights.dtype == torch.float32
    torch.testing.assert_close(routing.logits, (hidden.double() @ router.weight.double().T).float())


@pytest.mark.parametrize("name", ["mcore-mixtral-ep2", "mcore-deepseek", "mcore-deepseek-gqa"])
def test_the_losses_and_router_gradients_are_megatrons(reference_data, name):
    folder = reference_data / "megatron-moe" / name
    tokenizer = TokenizerConfig(tokenizer_model=str(reference_data / "megatron/tokenizer.model"))
    source = open_source(str(folder), tokenizer=load_tokenizer(tokenizer))
    expected = load_file(folder / "expected.safetensors")
    config = replace(source.model_config, **ALL_LOSSES, hidden_dropout=0, attention_dropout=0)
    model, ids = Decoder(config).load(source.weight).train(), expected["input_ids"].numpy()
    batch = Batch(ids[:, :-1], ids[:, 1:], np.zeros(2))
    sums = sums_of(model, batch)
    means = {term.name: sums[term.name] / term.count(batch) for term in model.loss_terms}
    sum(term.weight * means[term.name] for term in model.loss_terms).backward()

    assert means["next_token"].item() == pytest.approx(expected["lm_loss"].item(), abs=1e-5)
    for kind, term in TERMS.items():
        theirs = np.mean([expected[f"{kind}.{layer}"].item() for layer in config.expert_layers])
        assert means[term].item() == pytest.approx(theirs, rel=1e-5), kind
    for layer, router in model.balancing.routers.items():
        theirs = expected[f"router_grad.{layer}"]
        torch.testing.assert_close(router.weight.grad, theirs, rtol=1e-4, atol=1e-5)


def test_global_aux_loss_takes_its_shares_from_the_steps_micro_batches_so_far():
    model, batch = (
        random_decoder(replace(BASE, **ALL_LOSSES, num_layers=1), scale=10),
        random_batch(),
    )
    seen = []
    model.layers["0"].mlp.router.register_forward_hook(lambda *call: seen.append(call[2][1]))
    sums_of(model, random_batch(1))  # an earlier step
    first, second = sums_of(model, batch, slice(0, 2)), sums_of(model, batch, slice(2, 4))
    assert first["global_load_balancing"] == first["load_balancing"]
    shares = torch.cat([routing.chosen.flatten() for routing in seen[1:]]).bincount() / 96
    expected = 8 * seen[2].logits.softmax(dim=-1).sum(dim=(0, 1)) @ shares
    torch.testing.assert_close(second["global_load_balancing"], expected)


@pytest.mark.parametrize("recompute", [None, "full", "selective"])
def test_the_bias_moves_against_the_loads_of_the_steps_own_passes(recompute):
    config = replace(BASE, **DEEPSEEK, moe_layer_freq="[0,1,0]", moe_router_bias_update_rate=0.25)
    model, batch, seen = random_decoder(config, scale=10), random_batch(), []
    router = model.layers["1"].mlp.router
    hook = router.register_forward_hook(lambda *call: seen.append(call[2][1].chosen))
    model.logits(torch.tensor(batch.tokens))
    hook.remove()
    loads = seen[0].flatten().bincount(minlength=8)

    wrap_blocks(model, recompute, None)
    sums_of(model, random_batch(1))  # as a rehearsal, a skipped step or Sophia's pass
    for rows in (slice(0, 1), slice(1, 4)):
        sums_of(model.train(), batch, rows)["next_token"].backward()
        sums_of(model.eval(), random_batch(2))
    assert model.finish_step() == {1: loads.tolist()}
    assert router.expert_bias.tolist() == (0.25 * (loads.float().mean() - loads).sign()).tolist()


def test_packed_examples_have_the_losses_and_loads_that_they_have_alone_without_padding():
    config = replace(BASE, **DEEPSEEK, **ALL_LOSSES, moe_router_bias_update_rate=0)
    model, plain = random_decoder(config, scale=10), random_batch(shape=(2, 12))
    places = [(0, slice(0, 5)), (0, slice(5, 12)), (1, slice(0, 4))]
    labels = np.where(np.arange(12) < [[12], [4]], plain.labels, IGNORED)
    labels[:, 0] = IGNORED  # A prompt is routed, and so it counts.
    positions = np.array([[*range(5), *range(7)], [*range(12)]])
    documents = np.array([[0] * 5 + [1] * 7, [0] * 12])
    packed = Batch(plain.tokens, labels, np.zeros(2), positions, documents, examples=3)

    alone, loads = [], 0
    for row, run in places:
        alone.append(
            sums_of(model, Batch(plain.tokens[row, None, run], labels[row, None, run], []))
        )
        loads += np.array(model.finish_step()[2])
    for batch in (packed, padded(packed, 5)):
        sums = sums_of(model, batch)
        for name in ("seq_load_balancing", "router_z"):
            torch.testing.assert_close(sums[name], sum(each[name] for each in alone))
        assert model.finish_step()[2] == loads.tolist()
        assert model.loss_terms[-1].count(batch) == 3 * 16


@pytest.mark.parametrize("name", ["renormalized", "deepseek", "gated-shared"])
def test_the_cache_and_the_spec_hold_for_experts(name):
    config = replace(BASE, **VARIANTS[name])
    test_decoder.test_the_cache_gives_the_logits_of_a_full_pass_with_padded_prompts(config)
    test_specs.assert_keeps_what_its_spec_says(config, 0)


def test_flops_count_the_chosen_experts_and_an_expert_rank_holds_its_share():
    dense = replace(BASE, num_experts=1, ffn_hidden_size=2 * 12)
    routers = 3 * 3 * 2 * 8 * 32  # passes x layers x a product of 8 by 32
    assert training_flops(BASE, Setting(16, 2)) == training_flops(dense, Setting(16, 2)) + routers
    model, ranks = Decoder(BASE), Group(1, 4, SimpleNamespace(group_name="expert"))
    apply_expert_parallelism(model, Mesh(expert=ranks))
    layer, cost = model.layers["0"], layer_costs(BASE, Setting(16, expert_size=4))[0]
    assert cost.parameters == sum(parameter.numel() for parameter in layer.parameters())
    assert cost.expert_parameters == 2 * 3 * 12 * 32
    assert {name.split(".")[4] for name in model.pieces() if ".experts." in name} == {"2", "3"}


@pytest.mark.parametrize("recompute", [pytest.param(None, marks=pytest.mark.slow), "selective"])
def test_one_graph_serves_every_layer_and_load_with_the_eager_gradients(recompute):
    torch.compiler.reset()
    counters.clear()
    config = replace(BASE, **DEEPSEEK, **ALL_LOSSES, moe_router_bias_update_rate=2)
    plain, compiled = random_decoder(config, scale=3), random_decoder(config, scale=3)
    compiler = CompileCounterWithBackend("aot_eager")
    compiled.head.output.cross_entropy.compile = lambda _: None
    wrap_blocks(compiled, recompute, compiler)
    idle = 0
    for seed in range(3):
        gradients = []
        for model in (plain, compiled):
            total = sum(sums_of(model, random_batch(seed)).values())
            gradients.append(torch.autograd.grad(total, list(model.parameters())))
            idle += model.finish_step()[0].count(0)
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert idle, "the bias has left an expert idle"
    assert compiler.frame_count == 1 and not counters["graph_break"]
