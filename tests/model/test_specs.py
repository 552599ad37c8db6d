"""The blocks' specs, against the real modules, PyTorch's FLOP counter and what autograd keeps."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron_lite.data.batch import Batch
from megatron_lite.model.blocks.vocabulary_spec import embedding_spec, head_spec
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.decoder_spec import layer_costs, tensor_specs, training_flops
from megatron_lite.model.kernels.attention import visible_keys
from megatron_lite.model.kernels.rope import rotation_at
from megatron_lite.model.micro_batch import micro_batch
from megatron_lite.model.spec import Setting
from megatron_lite.model.tensor_parallel import apply_tensor_parallelism
from megatron_lite.parallel.mesh import Group
from tests.model.test_decoder import CONFIGS, each_model
from tests.reference import random_decoder

LENGTH = 64
COMPILED = CONFIGS | {"experts": replace(CONFIGS["llama"], num_experts=4)}


@each_model
def test_the_tensors_are_those_of_the_modules(config):
    model = Decoder(config)
    shapes = [(name, tuple(piece.shape)) for name, piece in model.pieces().items()]
    assert {piece.parameter for piece in model.pieces().values()} == {*model.parameters()}
    assert shapes == [(name, spec.shape) for name, spec in tensor_specs(config).items()]


@each_model
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_tensor_rank_holds_the_parameters_that_the_specs_count(config, ranks):
    config, setting = replace(config, untie_embeddings_and_output_weights=True), Setting(1, ranks)
    model = Decoder(config)
    apply_tensor_parallelism(model, Group(0, ranks, SimpleNamespace(group_name="tensor")))
    ends = [spec(config, setting).cost for spec in (embedding_spec, head_spec)]
    counted = sum(cost.parameters for cost in (*ends, *layer_costs(config, setting)))
    assert counted == sum(parameter.numel() for parameter in model.parameters())


@each_model
def test_the_flops_are_those_that_pytorch_counts_less_the_masked_scores(config):
    config = replace(config, sliding_window=None, attention_dropout=0, attn_logit_softcapping=None)
    config = replace(config, v_head_dim=config.head_size)  # The kernels' padding is not counted.
    model, tokens = Decoder(config), np.zeros((1, LENGTH), np.int64)
    apply_tensor_parallelism(model, Group())
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        batch = micro_batch(Batch(tokens, tokens, np.zeros(1)), slice(None), torch.device("meta"))
        model(batch).sums["next_token"].backward()
    counts = counter.get_flop_counts()["Global"]
    scores = counts.pop(torch.ops.aten.bmm)  # On `meta`, attention is two plain products.
    costs = enumerate(
        layer_costs(config, Setting(LENGTH))
    )  # The counter cannot see the delta rule.
    unseen = sum(3 * cost.attention_flops for n, cost in costs if config.has_linear_attention(n))
    expected = LENGTH * (training_flops(config, Setting(LENGTH)) - unseen)
    assert expected == sum(counts.values()) + scores / 2


def test_a_layer_with_a_window_costs_less_than_its_neighbour_without():
    config = replace(CONFIGS["llama"], sliding_window=200, full_attention_layers=(1,))
    places, costs = torch.arange(1000), layer_costs(config, Setting(1000))
    for window, cost in zip((200, None, 200), costs, strict=True):
        scores = visible_keys(places, places, window).sum().item() / 1000
        assert cost.attention_flops == pytest.approx(4 * scores * config.hidden_size, rel=0.002)


@each_model
@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("index", range(3))
def test_the_activation_bytes_are_what_autograd_keeps(config, dropout, index):
    config = replace(config, hidden_dropout=dropout, attention_dropout=dropout)
    assert_keeps_what_its_spec_says(config, index)


@pytest.mark.parametrize(
    "name", [n if n == "llama" else pytest.param(n, marks=pytest.mark.slow) for n in COMPILED]
)
def test_a_compiled_layer_keeps_less_as_its_spec_says(name):
    torch.compiler.reset()
    config = replace(COMPILED[name], hidden_dropout=0, attention_dropout=0)
    assert_keeps_what_its_spec_says(config, 2, compiled=True)


def assert_keeps_what_its_spec_says(config, index, compiled=False):
    config, dropout = replace(config, sliding_window=None), config.attention_dropout
    model = random_decoder(config)
    if compiled:  # This backend chooses what to keep as inductor does, and builds no kernels.
        model.compile_parts("aot_eager_decomp_partition")
    layer, kept = model.layers[str(index)], {}
    rotation = rotation_at(config, torch.arange(LENGTH)[None])
    given = {tensor.untyped_storage().data_ptr() for tensor in (*layer.parameters(), *rotation)}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    hidden = torch.randn(1, LENGTH, config.hidden_size, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        layer(hidden, rotation, seed=torch.tensor([0]) if dropout else None)
    measured = sum(storage.nbytes() for place, storage in kept.items() if place not in given)
    expected = (
        LENGTH * layer_costs(config, Setting(LENGTH, compiled=compiled))[index].activation_bytes
    )
    assert measured == pytest.approx(expected, rel=0.1)
