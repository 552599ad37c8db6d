"""The step that an H100 would run, traced on fake tensors, which have shapes and no values.

Autograd needs a real driver for tensors on `cuda`. So the traced device is `meta`, and the model's
questions about its device get an H100's answers.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.data.batch import IGNORED, Batch
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.kernels import nvidia
from megatron_lite.model.micro_batch import micro_batch
from megatron_lite.model.recompute import wrap_blocks
from megatron_lite.model.tensor_parallel import apply_tensor_parallelism
from megatron_lite.parallel.mesh import Group
from tests.support import LLAMA

CONFIG = ModelConfig(**LLAMA, vocab_size=50, hidden_dropout=0, attention_dropout=0)
DEVICE = torch.device("meta")


@pytest.fixture(autouse=True)
def h100(monkeypatch):
    monkeypatch.setattr(nvidia, "_is_cuda", lambda tensor: tensor.is_meta)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    if torch.__version__ < "2.12":  # There, addmm with `out_dtype` runs on real tensors only.
        monkeypatch.setattr(nvidia, "multiplies_into_fp32", lambda _: False)
    torch.compiler.reset()
    counters.clear()


def packed_batches(count):
    """From one document a row to one a token, with a loss mask that differs too."""
    random = np.random.default_rng(0)
    for share in np.linspace(0, 1, count):
        tokens = random.integers(50, size=(2, 32))
        documents = (random.random(tokens.shape) < share).cumsum(axis=1)
        labels = np.where(random.random(tokens.shape) < 0.2, IGNORED, tokens)
        yield Batch(tokens, labels, np.zeros(2), positions=tokens % 32, documents=documents)


def traced_graphs(config, recompute, batches, tensor_size=1):
    """The operators of each forward and backward graph. Reading a value on the host would raise."""
    graphs = {"forward": [], "backward": []}

    def recorder(kind):
        def record(graph, _):
            graphs[kind].append([str(node.target) for node in graph.graph.nodes])
            return make_boxed_func(graph.forward)

        return record

    backend = aot_autograd(
        fw_compiler=recorder("forward"),
        bw_compiler=recorder("backward"),
        partition_fn=min_cut_rematerialization_partition,
    )
    model = Decoder(config).to(torch.bfloat16)
    apply_tensor_parallelism(model, Group(0, tensor_size, SimpleNamespace(group_name="tensor")))
    model.head.output.cross_entropy.ranks = Group()  # Its collectives would need real ranks.
    wrap_blocks(model, recompute, backend)
    for batch in batches:
        model(micro_batch(batch, slice(None), DEVICE)).sums["next_token"].backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert not counters["graph_break"]
    return graphs


def with_operator(graphs, name):
    return [graph for graph in graphs if any(name in operator for operator in graph)]


@pytest.mark.parametrize("recompute", [None, "selective", "full"])
def test_fifty_packed_batches_share_one_graph_of_a_layer_with_the_kernel_inside(recompute):
    graphs = traced_graphs(CONFIG, recompute, packed_batches(50))
    [forward] = with_operator(graphs["forward"], "aten.mm")
    [backward] = graphs["backward"]
    assert "torch_attn._varlen_attn.default" in forward
    assert "torch_attn._varlen_attn_backward.default" in backward
    assert ("torch_attn._varlen_attn.default" in backward) == (recompute == "selective")
    assert "aten.expand.default" not in forward, "keys and values are not copied for each query"
    assert len(graphs["forward"]) <= 5  # and two parts of the loss, for one length and for any


@pytest.mark.parametrize(
    ("options", "kernel"),
    [({"sliding_window": 8}, "_varlen_attn"), ({"attention_dropout": 0.1}, "attention_in_pieces")],
)
def test_a_tensor_parallel_layer_is_one_graph_with_a_window_or_dropout(options, kernel):
    graphs = traced_graphs(replace(CONFIG, **options), "selective", packed_batches(3), 2)
    [forward] = with_operator(graphs["forward"], "aten.mm")
    assert with_operator([forward], kernel) and with_operator([forward], "all_reduce")
