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
from megatron_lite.model.kernels.linear import use_fp8
from megatron_lite.model.kernels.main_grad import give_main_grad
from megatron_lite.model.micro_batch import micro_batch
from megatron_lite.model.recompute import wrap_blocks
from megatron_lite.model.tensor_parallel import apply_tensor_parallelism
from megatron_lite.parallel.mesh import Group
from tests.model.architectures import HYBRID, LATENT
from tests.model.test_decoder import small
from tests.model.test_experts import ALL_LOSSES, DEEPSEEK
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


class Operators(list):
    """The names of a graph's operators, with the graph."""

    def __init__(self, graph):
        super().__init__(str(node.target) for node in graph.nodes)
        self.graph = graph


def traced_graphs(config, recompute, batches, tensor_size=1, fp8=None, sequence_parallel=False):
    """Each forward and backward graph under ZeRO-1. Reading a value on the host would raise."""
    graphs = {"forward": [], "backward": []}

    def recorder(kind):
        def record(graph, _):
            graphs[kind].append(Operators(graph.graph))
            return make_boxed_func(graph.forward)

        return record

    backend = aot_autograd(
        fw_compiler=recorder("forward"),
        bw_compiler=recorder("backward"),
        partition_fn=min_cut_rematerialization_partition,
    )
    model = Decoder(config).to(torch.bfloat16)
    ranks = Group(0, tensor_size, SimpleNamespace(group_name="tensor"))
    apply_tensor_parallelism(model, ranks, sequence_parallel=sequence_parallel)
    model.head.output.cross_entropy.ranks = Group()  # Its collectives would need real ranks.
    use_fp8(model.layers, fp8)
    wrap_blocks(model, recompute, backend)
    for parameter in model.parameters():
        give_main_grad(parameter, torch.empty_like(parameter, dtype=torch.float32))
    for batch in batches:
        sent = replace(micro_batch(batch, slice(None), DEVICE), factors={"next_token": 1.0})
        model(sent).sums["next_token"].backward()
    for name, parameter in model.named_parameters():
        is_matrix = parameter.ndim >= 2 and "router" not in name and "convolution" not in name
        is_added_at_once = is_matrix and not (fp8 and name.startswith("layers."))
        assert (parameter.grad is None) == is_added_at_once, name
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
    assert forward.count("aten.mm.default") == backward.count("aten.mm.default") == 4
    assert backward.count("megatron_lite.add_weight_gradient.default") == 4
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


@pytest.mark.parametrize(("recompute", "tensor_size"), [(None, 1), ("selective", 2)])
def test_an_expert_layer_is_one_graph_that_routes_and_multiplies_once(recompute, tensor_size):
    config = replace(CONFIG, **DEEPSEEK, **ALL_LOSSES, num_experts=8)
    graphs = traced_graphs(config, recompute, packed_batches(3), tensor_size)
    [forward], [backward] = with_operator(graphs["forward"], "aten.mm"), graphs["backward"]
    grouped = "megatron_lite.grouped_product.default"
    assert forward.count(grouped) == backward.count(grouped) == 2
    assert backward.count("megatron_lite.add_grouped_gradient.default") == 2
    assert with_operator([forward], "topk") and not with_operator([backward], "topk")


@pytest.mark.parametrize(("recompute", "tensor_size"), [(None, 1), ("selective", 2)])
def test_fp8_products_get_what_cublas_asks_for_and_no_fp8_weight_is_kept(recompute, tensor_size):
    config = replace(CONFIG, hidden_size=192, ffn_hidden_size=448)
    tokens = np.zeros((1, 24), np.int64)  # no multiple of 16
    batch = Batch(tokens, tokens, np.zeros(1), documents=tokens)
    graphs = traced_graphs(config, recompute, [batch], tensor_size, "hybrid")
    [forward], [backward] = (with_operator(graphs[kind], "_scaled_mm") for kind in graphs)
    for graph, count, dtype in ((forward, 4, "e4m3fn"), (backward, 8, "e5m2")):
        products = graph.graph.find_nodes(
            op="call_function", target=torch.ops.aten._scaled_mm.default
        )
        assert len(products) == count and "aten.mm.default" not in graph
        for node in products:
            left, right, *scales = (given.meta["val"] for given in node.args[:4])
            assert (str(left.dtype), right.dtype) == (f"torch.float8_{dtype}", torch.float8_e4m3fn)
            assert left.is_contiguous() and right.T.is_contiguous()
            assert right.shape[0] % 16 == right.shape[1] % 16 == 0
            assert [(scale.shape, scale.dtype) for scale in scales] == [((), torch.float32)] * 2
            assert node.meta["val"].dtype == torch.bfloat16
    kept = [node.meta["val"] for node in backward.graph.find_nodes(op="placeholder")]
    in_fp8 = [t for t in kept if isinstance(t, torch.Tensor) and t.dtype == torch.float8_e4m3fn]
    assert all(min(tensor.shape) <= 32 for tensor in in_fp8), "only tokens are so few"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        (LATENT | {"qk_head_dim": 12}, "_varlen_attn"),
        (HYBRID | {"linear_attention_freq": "[1]*3"}, "delta_rule"),
        (LLAMA | {"attn_logit_softcapping": 5}, "capped_attention"),
    ],
)
def test_other_blocks_have_one_graph_for_any_documents(options, kernel):
    config = small(options | {"hidden_dropout": 0, "attention_dropout": 0})
    [forward] = with_operator(traced_graphs(config, None, packed_batches(4))["forward"], "aten.mm")
    assert with_operator([forward], kernel)


def test_sequence_parallelism_gathers_its_inputs_again_inside_the_backward_graph():
    """A column-parallel layer's backward pass is one operator, with a gather and a reduction."""
    graphs = traced_graphs(CONFIG, None, packed_batches(2), 2, sequence_parallel=True)
    [forward], [backward] = with_operator(graphs["forward"], "aten.mm"), graphs["backward"]
    kinds = ("all_gather", "reduce_scatter", "column_parallel_backward")
    for graph, expected in ((forward, [2, 2, 0]), (backward, [2, 0, 2])):
        assert [sum(kind in operator for operator in graph) for kind in kinds] == expected
    for node in (n for n in backward.graph.nodes if kinds[2] in str(n.target)):
        assert node.args[1].meta["val"].shape[1] == 32 // 2, "it is given own tokens only"
