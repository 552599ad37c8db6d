"""The memory that --dry-run predicts for a rank, beside the peak that a real run then reaches.

    python benchmarks/planner_memory.py

Trains one Llama for a few steps under each layout, on the CPU, in a process for each rank. Memory
does not depend on what else the machine is doing. Flags that it does not know go to `train`.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import runs

from megatron_lite.data.indexed.file import IndexedWriter

LAYOUTS = {
    "one-rank": (1, ""),
    "zero-1": (2, ""),
    "zero-2": (2, "--zero-stage 2"),
    "zero-3": (2, "--zero-stage 3 --recompute-granularity full"),
    "pipeline": (2, "--pipeline-model-parallel-size 2"),
    "tensor": (2, "--tensor-model-parallel-size 2"),
    "chunks": (2, "--pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 3"),
    "sequence": (2, "--tensor-model-parallel-size 2 --sequence-parallel"),
    "context": (2, "--context-parallel-size 2"),
    "expert": (2, "--num-experts 8 --moe-ffn-hidden-size 256 --expert-model-parallel-size 2"),
}


def training_flags(options: argparse.Namespace, corpus: Path) -> list[str]:
    sizes = f"""--preset llama-1b --no-bf16 --num-layers {options.layers}
        --hidden-size {options.width} --ffn-hidden-size {options.width * 11 // 4}
        --num-attention-heads 8 --num-key-value-heads 4 --vocab-size {options.vocab_size}
        --seq-length {options.seq_length} --micro-batch-size 1 --global-batch-size 4
        --train-iters {options.steps} --lr-warmup-iters 0 --log-interval 1 --eval-iters 0
        --no-compile"""
    return [*sizes.split(), "--data-path", str(corpus)]


def estimated_gb(flags: list[str], ranks: int) -> float:
    command = [*runs.TRAIN, *flags, "--dry-run", "--json", "--world-size", str(ranks)]
    return json.loads(subprocess.check_output(command))["memory_per_rank_gb"]


def measured_gb(flags: list[str], ranks: int) -> float:
    with tempfile.TemporaryDirectory() as run:
        return runs.train([*flags, "--no-save-optim"], Path(run), ranks)[-1]["peak_memory_gb"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--vocab-size", type=int, default=16000)
    parser.add_argument("--seq-length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=2)
    os.environ["DS_ACCELERATOR"] = "cpu"
    options, further = parser.parse_known_args()

    print(f"{'layout':10}{'ranks':>6}{'estimated GB':>14}{'measured GB':>13}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus")
        with IndexedWriter(corpus, np.dtype(np.int32)) as writer:
            writer.add_document(np.random.default_rng(0).integers(options.vocab_size, size=10**6))
        for name in options.layouts:
            ranks, layout = LAYOUTS[name]
            flags = [*training_flags(options, corpus), *layout.split(), *further]
            estimate, peak = estimated_gb(flags, ranks), measured_gb(flags, ranks)
            print(
                f"{name:10}{ranks:6}{estimate:14.2f}{peak:13.2f}{estimate / peak:7.2f}", flush=True
            )


if __name__ == "__main__":
    main()
