import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from megatron_lite.config.options import build
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.data.batch import IGNORED, Batch
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.model.initial_weights import initial_weight
from megatron_lite.model.kernels import linear as matmul
from megatron_lite.model.kv_cache import KeyValueCache
from megatron_lite.model.micro_batch import micro_batch
from megatron_lite.model.recompute import wrap_blocks
from tests.model.architectures import BIASED, GEMMA, HYBRID, LATENT, OLMO, PLAIN_LATENT
from tests.reference import random_decoder
from tests.support import GPT, LLAMA

SMALL = {"vocab_size": 50, "max_position_embeddings": 64}


def small(options):
    return build(ModelConfig, options | SMALL)


CONFIGS = {
    "gpt": ModelConfig(**GPT, **SMALL),
    "llama": ModelConfig(**LLAMA, **SMALL),
    "odd": ModelConfig(
        **LLAMA, **SMALL, qk_layernorm=True, add_qkv_bias=True, sliding_window=4, kv_channels=12,
        rotary_percent=0.5,
    ),
    "gemma": small(GEMMA),
    "olmo": small(OLMO),
    "biased": small(BIASED),
    "latent": small(LATENT),
    "hybrid": small(HYBRID),
    "plain-latent": small(PLAIN_LATENT),
}  # fmt: skip
each_model = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
TOKENS = np.random.default_rng(0).integers(50, size=(2, 12))
PLAIN = Batch(TOKENS, np.roll(TOKENS, -1, axis=1), np.zeros(2))
PACKED = replace(
    PLAIN,
    labels=np.where(TOKENS % 3, PLAIN.labels, IGNORED),
    positions=np.tile([*range(5), *range(7)], (2, 1)),
    documents=np.tile([0] * 5 + [1] * 7, (2, 1)),
)


def on(device, batch):
    return micro_batch(batch, slice(None), torch.device(device))


def gradients(model, batch):
    torch.manual_seed(0)
    return torch.autograd.grad(model(on("cpu", batch)).sums["next_token"], list(model.parameters()))


@each_model
def test_the_cache_gives_the_logits_of_a_full_pass_with_padded_prompts(config):
    model, tokens = random_decoder(config, scale=3).eval(), torch.tensor(TOKENS)
    cache = KeyValueCache(torch.tensor([0, 3]))
    model.logits(tokens[:, :9], cache)
    both = model.logits(tokens[:, 9:11], cache)
    cache.keep([1])
    last = model.logits(tokens[1:, 11:], cache, last_only=True)
    padded = model.logits(tokens[1:, 3:])
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(both[0], model.logits(tokens[:1])[0, 9:11], **close)
    torch.testing.assert_close(torch.cat([both[1:], last], dim=1), padded[:, -3:], **close)


@each_model
def test_a_packed_document_has_the_losses_that_it_has_alone(config):
    model = random_decoder(config, scale=3).eval()
    alone = [
        model(on("cpu", Batch(TOKENS[row, None, part], PACKED.labels[row, None, part], [0])))[1]
        for row in range(2)
        for part in (slice(5), slice(5, None))
    ]
    torch.testing.assert_close(model(on("cpu", PACKED))[1], torch.cat(alone))


@each_model
@pytest.mark.parametrize("batch", [PLAIN, PACKED], ids=["plain", "packed"])
@pytest.mark.parametrize("drawn", [False, True])
def test_a_step_makes_no_tensor_on_the_wrong_device_and_never_reads_one(config, batch, drawn):
    """Meta tensors have no values to read, and do not mix with the host's."""
    model = Decoder(config).to(torch.bfloat16)
    draws = np.zeros(TOKENS.shape, np.float32) if drawn else None
    model(micro_batch(batch, slice(None), torch.device("meta"), draws)).sums[
        "next_token"
    ].backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("granularity", ["full", "selective"])
def test_recomputation_keeps_the_gradients_with_dropout_on_and_stores_less(granularity):
    def stored_by_forward(model):
        with torch.profiler.profile(profile_memory=True) as profile:
            kept = model.transform(torch.tensor(TOKENS))
        assert kept.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.key_averages())

    plain, recomputed = random_decoder(CONFIGS["gpt"]), random_decoder(CONFIGS["gpt"])
    wrap_blocks(recomputed, granularity, None)
    torch.testing.assert_close(gradients(recomputed, PACKED), gradients(plain, PACKED))
    share = {"full": 0.2, "selective": 0.6}[granularity]
    assert stored_by_forward(recomputed) < share * stored_by_forward(plain)


@pytest.mark.parametrize(
    ("name", "recompute", "batch", "dropout"),
    [
        ("llama", None, PLAIN, 0),
        ("gpt", "full", PLAIN, 0),
        ("llama", "selective", PLAIN, 0),
        ("odd", None, PACKED, 0),
        ("gpt", "full", PACKED, 0.1),
        ("llama", "selective", PACKED, 0.1),
    ],
)
def test_all_layers_compile_to_one_graph_without_a_break(name, recompute, batch, dropout):
    config = replace(CONFIGS[name], openai_gelu=True, hidden_dropout=0, attention_dropout=dropout)
    compiled, counter = random_decoder(config), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    wrap_blocks(compiled, recompute, counter)
    torch.testing.assert_close(gradients(compiled, batch), gradients(random_decoder(config), batch))
    assert counter.frame_count == 3  # the layer, and the two element-wise parts of the loss


@pytest.mark.parametrize("training", [False, True])
def test_both_forms_of_the_tanh_gelu_are_pytorchs(training):
    gelu = Decoder(replace(CONFIGS["gpt"], openai_gelu=True)).layers["0"].mlp.activation
    inputs = torch.linspace(-6, 6, 99, requires_grad=training)
    torch.testing.assert_close(
        gelu(None, inputs), torch.nn.functional.gelu(inputs, approximate="tanh")
    )


def test_a_projection_has_the_gradients_of_pytorchs_linear():
    parts = [torch.randn(shape, requires_grad=True) for shape in [(2, 5, 16), (7, 16), (7,)]]
    results = [
        layer(*parts).square().sum() for layer in (matmul.project, torch.nn.functional.linear)
    ]
    torch.testing.assert_close(*(torch.autograd.grad(result, parts) for result in results))


def test_widened_products_equal_pytorchs_own_bf16_ones(monkeypatch):
    results = []
    for native in (True, False):
        monkeypatch.setattr(matmul, "cpu_multiplies", lambda _, native=native: native)
        torch.manual_seed(0)
        parts = [torch.randn(shape).bfloat16().requires_grad_() for shape in [(2, 5, 16), (7, 16)]]
        product = matmul.project(*parts)
        results.append([product, *torch.autograd.grad(product.sum(), parts)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("adjusted", [False, True])
def test_initial_weights_have_megatrons_deviations(adjusted):
    config = replace(
        CONFIGS["llama"],
        init_method_std=0.1,
        adjust_word_embedding_init=adjusted,
        word_embedding_init_std=0.6,
    )
    specs = tensor_specs(
        replace(config, hidden_size=400, vocab_size=200, normalization="layernorm")
    )
    for name, deviation in {
        "embedding.words.weight": 0.6 if adjusted else 0.1,
        "head.output.weight": 0.1,
        "layers.0.mlp.up.weight": 0.1,
        "layers.0.mlp.down.weight": 0.1 / math.sqrt(6),
        "layers.2.attention.output.weight": 0.1 / math.sqrt(6),
    }.items():
        assert initial_weight(specs[name], 1, name).std() == pytest.approx(deviation, 0.02)
    for name, value in {"head.norm.weight": 1, "head.norm.bias": 0}.items():
        assert initial_weight(specs[name], 1, name).tolist() == [value] * 400
    spec = specs["head.output.weight"]
    draws = [initial_weight(spec, s, n)[0, 0] for s, n in [(1, "a"), (1, "b"), (2, "a")]]
    assert len(set(map(float, draws))) == 3


@pytest.mark.parametrize(
    ("name", "recompute"),
    [("gemma", "selective"), ("olmo", "full"), ("latent", None), ("hybrid", "selective")],
)
def test_each_kind_of_block_compiles_without_a_break(name, recompute):
    config = replace(CONFIGS[name], hidden_dropout=0, attention_dropout=0)
    compiled = random_decoder(config)
    torch.compiler.reset()
    counters.clear()
    wrap_blocks(compiled, recompute, "aot_eager")
    expected = gradients(random_decoder(config), PACKED)
    torch.testing.assert_close(gradients(compiled, PACKED), expected)
    assert counters["aot_autograd"]["ok"] and not counters["graph_break"]
