"""A rank's activation memory under tensor, sequence and context parallelism, against one rank's.

    python benchmarks/activation_memory.py

It is the growth of the fullest rank's peak in a real run when the micro-batch doubles. So it counts
what waits for the backward pass and what is on its way between ranks, and no weights or state.
"""

import argparse
import os
import tempfile
from pathlib import Path

import runs

from megatron_lite.training.state_memory import GB

TENSOR = {"tensor_model_parallel_size": 2}
LAYOUTS = {
    "one rank": (1, {}),
    "tensor 2": (2, TENSOR),
    "tensor 2, sequence parallel": (2, TENSOR | {"sequence_parallel": True}),
    "context 2": (2, {"context_parallel_size": 2}),
}
# Half as wide as the benchmark Llama, so that the peak lies in the passes and not in the update.
JOB = {"hidden_size": 256, "ffn_hidden_size": 704, "optimizer": "sgd", "train_iters": 1}
ROWS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seq-length", type=int, default=1024)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # Freed tensors then leave no holes in the heap.
    with tempfile.TemporaryDirectory() as name:
        folder, alone = Path(name), None
        for label, (ranks, layout) in LAYOUTS.items():
            peaks = []
            for rows in (ROWS, 2 * ROWS):
                sizes = {"micro_batch_size": rows, "global_batch_size": rows}
                words = runs.timed_llama(folder, "56m", **JOB | layout | sizes | vars(options))
                steps = runs.train(words, folder / f"{label} {rows}", ranks, threads=1)
                peaks.append(steps[-1]["peak_memory_gb"])
            per_token = (peaks[1] - peaks[0]) * GB / (ROWS * options.seq_length)
            alone = alone or per_token
            print(
                f"{label:28}{per_token / 1e3:6.0f} kB a token{per_token / alone:8.1%}", flush=True
            )


if __name__ == "__main__":
    main()
