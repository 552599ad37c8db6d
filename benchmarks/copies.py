"""Bytes that a step on an H100 only copies, casts or zeroes, counted on tensors without values.

    python benchmarks/copies.py
    python benchmarks/copies.py --baseline 2688d9e

The model is compiled and trains in bf16 under ZeRO-1. Reads and writes both count. Inside a
compiled graph a copy counts only where no element-wise kernel beside it could do it on the way. The
engine needs real tensors, so its passes are counted from sizes: it zeroes the fp32 sums, adds to
them what arrives in `.grad`, and casts the master weights back.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import runs
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.data.batch import Batch
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.kernels import nvidia
from megatron_lite.model.micro_batch import micro_batch
from megatron_lite.model.recompute import wrap_blocks

MICRO_BATCHES = 8
SHAPES = {"1b": (8, 2048), "llama3-8b": (1, 8192)}  # of a micro-batch, as in scripts/gpu_check.sh
COPIES = {"copy_", "_to_copy", "clone", "cat", "stack", "index_select", "constant_pad_nd"}
FILLS = {"zero_", "fill_", "zeros", "zeros_like", "new_zeros", "embedding_dense_backward"}
KERNELS = ("mm", "attn", "attention", "gradient")  # in the names of what nothing fuses with
counted: Counter[str] = Counter()


def size(*values: Any) -> int:
    return sum(value.nbytes for value in tree_leaves(values) if isinstance(value, torch.Tensor))


def name_of(operator: Any) -> str:
    return operator.__name__.split(".")[0]


def moved(operator: Any, inputs: Any, output: Any) -> int:
    name = name_of(operator)
    if name in FILLS:
        return size(output)
    if name == "index_select":
        return 2 * size(output)
    if name == "add_embedding_gradient":  # It casts its rows to fp32.
        return 3 * size(inputs[2])
    return size(inputs[1:] if name == "copy_" else inputs, output) if name in COPIES else 0


class EagerCopies(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, _: Any, inputs: Any = (), options: Any = None):
        output = operator(*inputs, **options or {})
        if not self.is_in_graph:
            counted["embedding, head and loss"] += moved(operator, inputs, output)
        return output

    is_in_graph = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def users(node: Node) -> list[Node]:
    return list(node.users)


def sources(node: Node) -> list[Node]:
    return node.all_input_nodes[name_of(node.target) == "copy_" :]


def fuses(neighbour: Node, onward: Callable[[Node], list[Node]]) -> bool:
    """Whether this is element-wise arithmetic, or leads to it through views and other copies."""
    if neighbour.op != "call_function":
        return False
    name = name_of(neighbour.target)
    if name in (*COPIES, "getitem", "_unsafe_view") or neighbour.target.is_view:
        return bool(onward(neighbour)) and all(fuses(node, onward) for node in onward(neighbour))
    return not any(part in name for part in KERNELS)


def copies_in(graph: GraphModule) -> int:
    total = 0
    for node in graph.graph.nodes:
        if node.op != "call_function" or name_of(node.target) not in COPIES:
            continue
        if not users(node) or not all(fuses(user, users) for user in users(node)):
            for source in sources(node):
                values = source.meta["val"]
                if not fuses(source, sources):
                    total += values.nbytes + values.numel() * node.meta["val"].itemsize
    return total


def counting_compiler(graph: GraphModule, _: Any) -> Any:
    copies = copies_in(graph)

    def run(*inputs: Any) -> Any:
        counted["compiled layers"] += copies
        EagerCopies.is_in_graph = True
        outputs = graph.forward(*inputs)
        EagerCopies.is_in_graph = False
        return outputs

    return make_boxed_func(run)


def count(name: str) -> dict[str, int]:
    torch.compiler.reset()
    nvidia._is_cuda = lambda tensor: tensor.is_meta
    torch.cuda.get_device_capability = lambda: (9, 0)
    torch.backends.cuda.is_flash_attention_available = lambda: True
    # On `meta` plain attention would be spelled out. One document a row takes a fused kernel.
    tokens = np.zeros(SHAPES[name], np.int64)
    rows = Batch(tokens, tokens, np.zeros(len(tokens)), documents=tokens)
    batch = micro_batch(rows, slice(None), torch.device("meta"))
    config = ModelConfig(**runs.LLAMA, **runs.SIZES[name], vocab_size=runs.VOCAB_SIZES[name])
    model = Decoder(config).to(torch.bfloat16)
    compiler = aot_autograd(
        fw_compiler=counting_compiler,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,  # as Inductor does
    )
    wrap_blocks(model, None, compiler)
    if find_spec("megatron_lite.model.kernels.main_grad"):  # which a baseline may lack
        from megatron_lite.model.kernels.main_grad import give_main_grad

        batch = replace(batch, factors={"next_token": 1.0})
        for parameter in model.parameters():
            give_main_grad(parameter, torch.empty_like(parameter, dtype=torch.float32))

    model(batch).sums["next_token"].backward()  # It compiles.
    model.zero_grad()
    counted.clear()
    with EagerCopies():
        model(batch).sums["next_token"].backward()
    added = sum(p.numel() for p in model.parameters() if p.grad is not None)
    counted["adding gradients to their sums"] = added * (2 + 4 + 4)
    step = {kind: MICRO_BATCHES * value for kind, value in counted.items()}
    elements = sum(parameter.numel() for parameter in model.parameters())
    return step | {"zeroing the sums, and casting the weights": elements * (4 + 4 + 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--baseline", default="2688d9e", help="a git revision, or a checkout")
    parser.add_argument("--count-only", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.count_only:
        print(json.dumps({name: count(name) for name in SHAPES}))
        return
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--count-only"]
        before, now = (
            json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(root)}))
            for root in (runs.checkout(options.baseline, Path(folder)), runs.ROOT)
        )
    for name in SHAPES:
        print(f"{f'{name}: GB in a step':46}{options.baseline[-12:]:>12}{'now':>9}")
        for kind in before[name]:
            print(f"  {kind:44}{before[name][kind] / 1e9:12.1f}{now[name][kind] / 1e9:9.1f}")
        old, new = (sum(side[name].values()) / 1e9 for side in (before, now))
        print(f"  {'all':44}{old:12.1f}{new:9.1f}{new / old:7.0%}")


if __name__ == "__main__":
    main()
