"""A rank's activation memory under tensor, sequence and context parallelism, against one rank's.

    python benchmarks/activation_memory.py

It is the growth of the peak resident memory of a forward and backward pass when the micro-batch
doubles. So it counts what waits for the backward pass, temporaries and what is on its way between
ranks, but no weights, gradients or buffers of a fixed size. It needs Linux.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import runs
import torch
import torch.distributed as dist

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.data.batch import Batch
from megatron_lite.engine.gloo import wait_for_idle_workers
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.micro_batch import micro_batch
from megatron_lite.model.recompute import wrap_blocks
from megatron_lite.model.tensor_parallel import apply_tensor_parallelism
from megatron_lite.parallel.axes import CONTEXT, PIPELINE, TENSOR
from megatron_lite.parallel.mesh import Mesh, build_mesh

# The tensor size, the context size, and sequence parallelism.
LAYOUTS = {
    "one rank": (1, 1, False),
    "tensor 2": (2, 1, False),
    "tensor 2, sequence parallel": (2, 1, True),
    "context 2": (1, 2, False),
}
# The benchmark Llama at half its width.
SIZES = runs.SIZES["56m"] | {"hidden_size": 256, "ffn_hidden_size": 704}
CONFIG = ModelConfig(**runs.LLAMA, **SIZES, vocab_size=runs.VOCAB_SIZE)
# Freed tensors then go back to the system, and leave no holes in the heap.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "16384", "OMP_NUM_THREADS": "1"}


def resident_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0])


def peak_of_pass(model: Decoder, mesh: Mesh, rows: int, length: int) -> int:
    tokens = np.random.default_rng(0).integers(CONFIG.vocab_size, size=(rows, length))
    run = length // mesh.context.size
    scored = slice(mesh.context.rank * run, (mesh.context.rank + 1) * run)
    batch = micro_batch(Batch(tokens, tokens, tokens[:, 0]), slice(None), mesh.device, None, scored)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = resident_bytes("VmRSS")
    model(batch).sums["next_token"].backward()
    return resident_bytes("VmHWM") - before


def bytes_per_token(mesh: Mesh, sequence_parallel: bool, options: argparse.Namespace) -> float:
    model, length = Decoder(CONFIG), options.seq_length
    apply_tensor_parallelism(model, mesh.tensor, mesh.context, sequence_parallel)
    pieces = model.pieces()
    model.load(lambda name: 0.02 * torch.randn(pieces[name].shape)).train()
    torch.compiler.reset()
    wrap_blocks(model, None, "inductor" if options.compile else None)
    for warm_up in [(1, length), (2, length)] if options.compile else [(1, 16)]:
        peak_of_pass(model, mesh, *warm_up)  # It compiles, and allocates the gradients.
    one, two = (peak_of_pass(model, mesh, rows, length) for rows in (1, 2))
    return (two - one) / length


def be_rank(options: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    alone = None
    for label, (tensor, context, sequence_parallel) in LAYOUTS.items():
        mesh = build_mesh(torch.device("cpu"), {PIPELINE: 1, TENSOR: tensor, CONTEXT: context})
        own = 0 if mesh.batch.rank else bytes_per_token(mesh, sequence_parallel, options)
        most = max(mesh.world.gather_objects(own))
        alone = alone or most
        if mesh.world.rank == 0:
            print(f"{label:28}{most / 1e3:6.0f} kB a token{most / alone:8.1%}", flush=True)
    dist.destroy_process_group()
    wait_for_idle_workers()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seq-length", type=int, default=1024)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    if "RANK" in os.environ:
        be_rank(options)
        return
    with runs.Ranks([sys.executable, *sys.argv], 2, ENVIRONMENT) as ranks:
        ranks.wait()
        ranks.exit_if_failed()
        print(ranks.output(), end="")


if __name__ == "__main__":
    main()
