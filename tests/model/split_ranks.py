"""A rank that checks its part of a split decoder against the whole one, without an engine."""

import json
import re
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from megatron_lite.data.batch import IGNORED, Batch
from megatron_lite.engine.gloo import wait_for_idle_workers
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.decoder_spec import layer_costs
from megatron_lite.model.kernels import parallel_linear
from megatron_lite.model.kernels.rope import rotation_at
from megatron_lite.model.micro_batch import micro_batch
from megatron_lite.model.recompute import wrap_blocks
from megatron_lite.model.spec import Setting
from megatron_lite.model.tensor_parallel import apply_tensor_parallelism
from megatron_lite.parallel import collectives
from megatron_lite.parallel.axes import CONTEXT, PIPELINE, TENSOR
from megatron_lite.parallel.mesh import Mesh, build_mesh
from tests.model import test_decoder
from tests.support import LLAMA

EXPERTS = {"num_experts": 4, "moe_shared_expert_intermediate_size": 8, "moe_aux_loss_coeff": [0.1]}
EXPERTS |= {"moe_router_load_balancing_type": ["seq_aux_loss"], "moe_shared_expert_gate": True}
CONFIGS = test_decoder.CONFIGS | {"experts": test_decoder.small(LLAMA | EXPERTS)}
LENGTH = 16
_random = np.random.default_rng(0)
TOKENS = _random.integers(50, size=(2, LENGTH))
DRAWS = _random.random(TOKENS.shape, np.float32)
PACKED = Batch(
    TOKENS,
    np.where(TOKENS % 3, np.roll(TOKENS, -1, axis=1), IGNORED),
    np.zeros(2),
    positions=np.array([[*range(5), *range(11)], [*range(10), *range(6)]]),
    documents=np.array([[0] * 5 + [1] * 11, [0] * 10 + [1] * 6]),
)
# As in fine-tuning: the first context rank has nothing to predict.
ANSWERS = Batch(TOKENS, np.where(np.arange(LENGTH) > 12, TOKENS, IGNORED), np.zeros(2))


def cut_like(whole, spec, shape, mesh):
    if (dimension := spec.split.get(TENSOR)) is None:
        return whole
    padded = torch.cat([whole, *[torch.zeros_like(whole)] * 16], dimension)
    return padded.narrow(dimension, mesh.tensor.rank * shape[dimension], shape[dimension])


def build(config, mesh, sequence_parallel=False):
    model = Decoder(config)
    apply_tensor_parallelism(model, mesh.tensor, mesh.context, sequence_parallel)
    shapes = {name: piece.shape for name, piece in model.pieces().items()}

    def read(name):
        spec, draw = model.specs[name], torch.Generator().manual_seed(sum(name.encode()))
        whole = spec.initial_mean + 0.2 * torch.randn(spec.shape, generator=draw)
        return cut_like(whole, spec, shapes.get(name), mesh).clone()

    return model.load(read).train()


def step(model, mesh, batch, draws=None):
    """The loss terms and the gradients, summed over the context ranks."""
    run = LENGTH // mesh.context.size
    scored = slice(mesh.context.rank * run, (mesh.context.rank + 1) * run)
    model.zero_grad()
    sums = model(micro_batch(batch, slice(None), mesh.device, draws, scored)).sums
    sum(sums.values()).backward()
    found = sums | {name: p.of(p.parameter.grad) for name, p in model.pieces().items()}
    return {name: mesh.context.sum_(found[name].detach().clone()) for name in sorted(found)}


def check_gradients(config, mesh, sequence_parallel, backend=None):
    whole, part = (build(config, Mesh()), build(config, mesh, sequence_parallel))
    wrap_blocks(part, None, backend)
    for batch in ((PACKED, None), (ANSWERS, None), (PACKED, DRAWS))[: 1 if backend else 3]:
        expected, found = step(whole, Mesh(), *batch), step(part, mesh, *batch)
        largest = max(float(expected[name].abs().max()) for name in whole.pieces())
        for name, wanted in expected.items():
            if name in whole.specs:
                wanted = cut_like(wanted, whole.specs[name], found[name].shape, mesh)
            torch.testing.assert_close(
                found[name], wanted, atol=1e-5 * largest, rtol=1e-5, msg=f"{name}: {{}}".format
            )
    assert not counters["graph_break"]


@contextmanager
def recording(mesh):
    """The order of collectives and products, and the bytes that this rank sends, by group."""
    groups = {g.process_group.group_name: g for g in (mesh.tensor, mesh.context) if g.size > 1}
    record = SimpleNamespace(order=[], sent=Counter(), dtypes=set())

    def recorded(name, function):
        def call(tensor, *arguments):
            record.order.append(name)
            if name.startswith(("all_", "reduce_")):
                group = groups[arguments[-1]]
                times = {"all_reduce": 2, "all_gather_into_tensor": group.size}.get(name, 1)
                record.sent[group] += times * tensor.nbytes * (group.size - 1) / group.size
                record.dtypes.add(tensor.dtype)
            return function(tensor, *arguments)

        return call

    names = ("all_reduce", "all_gather_into_tensor", "all_to_all_single", "wait_tensor")
    operators = {name: recorded(name, getattr(collectives._ops, name)) for name in names}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collectives, "_ops", SimpleNamespace(**operators))
        for name in ("input_gradient", "weight_gradient"):
            patch.setattr(parallel_linear, name, recorded(name, getattr(parallel_linear, name)))
        yield record


def check_costs(config, mesh, sequence_parallel, backend=None):
    """What a layer keeps and sends is what its spec says."""
    config, length = replace(config, sliding_window=None), 1024
    model = build(config, mesh, sequence_parallel)
    wrap_blocks(model, None, backend)
    layer, kept = model.layers["0"], {}
    rotation = rotation_at(config, torch.arange(length)[None])
    given = {tensor.untyped_storage().data_ptr() for tensor in (*layer.parameters(), *rotation)}

    def keep(tensor):
        if tensor.untyped_storage().data_ptr() not in given:
            kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    hidden = torch.randn(1, length // model.split.parts, config.hidden_size, requires_grad=True)
    if backend:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            layer(hidden, rotation)
        whole = [t.shape for t in kept.values() if t.numel() == length * config.hidden_size]
        assert not whole, "the compiler keeps a gathered input"
        return
    with recording(mesh) as recorder:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            output = layer(hidden, rotation)[0]
        output.sum().backward()
    sizes = {"context_size": mesh.context.size, "sequence_parallel": sequence_parallel}
    cost = layer_costs(config, Setting(length, mesh.tensor.size, **sizes))[0]
    tokens = length // mesh.context.size
    measured = sum(tensor.untyped_storage().nbytes() for tensor in kept.values())
    found = [measured, recorder.sent[mesh.tensor], recorder.sent[mesh.context]]
    stated = [tokens * n for n in (cost.activation_bytes, cost.tensor_bytes, cost.context_bytes)]
    assert found[0] == pytest.approx(stated[0], rel=0.1), (found, stated)
    assert found[1:] == pytest.approx(stated[1:], rel=0.05), (found, stated)


def check_transport(config, mesh, sequence_parallel):
    """All of it is in the compute precision, and a column-parallel layer's is beside products."""
    model = build(config, mesh, sequence_parallel).bfloat16()
    with recording(mesh) as recorder:
        step(model, mesh, ANSWERS)
    assert recorder.dtypes == {torch.bfloat16}
    overlapped = "input_gradient all_reduce weight_gradient wait_tensor"
    if sequence_parallel:
        overlapped = (
            "all_gather_into_tensor input_gradient all_to_all_single "
            "wait_tensor weight_gradient wait_tensor"
        )
    assert " ".join(recorder.order).count(overlapped) == 2 * 3 * (mesh.tensor.size > 1)


def check_compiled_overlap(config, mesh, sequence_parallel, backend):
    """The compiler leaves a product between each sum of an input's gradient and its wait."""
    model = build(config, mesh, sequence_parallel)
    wrap_blocks(model, None, backend)
    step(model, mesh, PACKED)
    with torch.profiler.profile() as profile:
        step(model, mesh, PACKED)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    names = [e.name for e in events if e.name == "aten::mm" or "_functional::" in e.name]
    order = " ".join(name.split("::")[1] for name in names)
    started = "all_to_all_single wait_tensor" if sequence_parallel else "all_reduce_?"
    assert len(re.findall(f"mm {started} mm wait_tensor", order)) >= 2 * config.num_layers, order


def main():
    dist.init_process_group("gloo")
    for tensor, context, sequence_parallel, backend, *only in json.loads(
        Path(sys.argv[1]).read_text()
    ):
        mesh = build_mesh(torch.device("cpu"), {PIPELINE: 1, TENSOR: tensor, CONTEXT: context})
        for name, config in CONFIGS.items():
            if only and name not in only:
                continue
            print("checking", name, tensor, context, sequence_parallel, backend, flush=True)
            config = replace(config, hidden_dropout=0, attention_dropout=0)
            torch.compiler.reset()
            check_gradients(config, mesh, sequence_parallel, backend=backend)
            if not backend or (sequence_parallel and name == "llama"):
                check_costs(config, mesh, sequence_parallel, backend)
        plain = replace(CONFIGS["llama"], hidden_dropout=0, attention_dropout=0)
        if not backend:
            check_transport(plain, mesh, sequence_parallel)
        elif backend == "inductor" and tensor > 1:
            check_compiled_overlap(plain, mesh, sequence_parallel, backend)
    dist.destroy_process_group()
    wait_for_idle_workers()


if __name__ == "__main__":
    main()
