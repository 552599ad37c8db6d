"""Multi-token prediction, against its formula worked out for each document alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from megatron_lite.data.batch import IGNORED
from megatron_lite.model.blocks.layer import TransformerLayer
from megatron_lite.model.blocks.multi_token import shifted
from megatron_lite.model.decoder_spec import (
    layer_costs,
    multi_token_cost,
    tensor_specs,
    training_flops,
)
from megatron_lite.model.kernels.rope import rotation_at
from megatron_lite.model.recompute import wrap_blocks
from megatron_lite.model.spec import Setting
from tests.model.architectures import BIASED, GEMMA, LATENT, MULTI_TOKEN
from tests.model.test_decoder import PACKED, PLAIN, on, small
from tests.reference import random_decoder


def objective(model, batch):
    ahead = tuple(on("cpu", shifted(batch, depth)) for depth in (1, 2))
    output = model(replace(on("cpu", batch), ahead=ahead))
    return output.weighted_sum({t.name: t.weight / t.count(batch) for t in model.loss_terms})


def losses_of_document(model, tokens, labels):
    """By depth. Depth k at place i joins token i + k, and predicts label i + k."""
    hidden = model.head.norm(model.transform(tokens))
    places, config = torch.arange(tokens.shape[1])[None], model.config
    for depth in range(3):
        if depth:
            layer = model.layers[str(config.num_layers + depth - 1)]
            embedded = layer.embedding_norm(model.embedding(tokens[:, depth:], places[:, depth:]))
            joined = torch.cat([embedded, layer.hidden_norm(hidden[:, :-1])], dim=-1)
            rotation = None
            if config.use_rotary_position_embeddings:
                rotation = rotation_at(config, places[:, depth:], bool(config.sliding_window))
            hidden, _ = TransformerLayer.forward(layer, layer.projection(joined), rotation)
            hidden = layer.final_norm(hidden)
        logits, cap = hidden[0] @ model.head.output.weight.T, config.final_logit_softcapping
        logits = cap * (logits / cap).tanh() if cap else logits
        yield F.cross_entropy(logits, labels[depth:], reduction="none")[labels[depth:] != IGNORED]


@pytest.mark.parametrize("options", [LATENT, GEMMA, BIASED], ids=["latent", "gemma", "biased"])
@pytest.mark.parametrize("batch", [PLAIN, PACKED], ids=["plain", "packed"])
def test_the_loss_and_gradients_are_megatrons_and_stay_within_documents(options, batch):
    model = random_decoder(small(options | MULTI_TOKEN), scale=3).eval()
    parts = [slice(None)] if batch.documents is None else [slice(5), slice(5, None)]
    tokens, labels = torch.tensor(batch.tokens), torch.tensor(batch.labels)
    documents = [
        losses_of_document(model, tokens[row, None, part], labels[row, part])
        for row in range(2)
        for part in parts
    ]
    main, *further = (torch.cat(losses).mean() for losses in zip(*documents, strict=True))
    expected, found = main + 0.3 * sum(further) / 2, objective(model, batch)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(loss, [*model.parameters()]) for loss in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_a_document_shorter_than_the_depth_counts_nothing():
    batch = replace(PLAIN, documents=np.tile(np.arange(12) // 2, (2, 1)))
    model = random_decoder(small(LATENT | MULTI_TOKEN))
    assert [term.count(batch) for term in model.loss_terms] == [24, 12, 0]


def test_compiled_and_recomputed_layers_give_the_same_gradients():
    config = small(LATENT | MULTI_TOKEN | {"hidden_dropout": 0, "attention_dropout": 0})
    models = [random_decoder(config), random_decoder(config)]
    torch.compiler.reset()
    wrap_blocks(models[0], "selective", "aot_eager")
    gradients = (torch.autograd.grad(objective(m, PACKED), [*m.parameters()]) for m in models)
    torch.testing.assert_close(*gradients)


def test_the_spec_has_the_tensors_and_the_flops_of_the_modules():
    config, setting = small(LATENT | MULTI_TOKEN | {"attention_dropout": 0}), Setting(12)
    model = random_decoder(config)
    shapes = {name: tuple(piece.shape) for name, piece in model.pieces().items()}
    assert shapes == {name: spec.shape for name, spec in tensor_specs(config).items()}
    cost = multi_token_cost(config, setting)
    assert cost.parameters == sum(p.numel() for p in model.layers["3"].parameters())
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        batch = on("cpu", PLAIN)
        sum(model(replace(batch, ahead=(batch, batch))).sums.values()).backward()
    counts = counter.get_flop_counts()["Global"]
    products = sum(counts.get(kind, 0) for kind in (torch.ops.aten.mm, torch.ops.aten.addmm_))
    scores = 3 * 5 * layer_costs(config, setting)[0].attention_flops
    unpadded = replace(config, make_vocab_size_divisible_by=1)
    assert products == 24 * (training_flops(unpadded, setting) - scores)
