"""Peak memory as the sequence grows, with recomputation. A constant cost per token is linear.

python benchmarks/long_context.py
"""

import argparse
import tempfile
from pathlib import Path

import runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 8192, 16384, 32768])
    parser.add_argument("--layers", type=int, default=2)
    options = parser.parse_args()
    job = {"num_layers": options.layers, "micro_batch_size": 1, "train_iters": 1, "bf16": True}
    job |= {"recompute_granularity": "full", "no_save_optim": True, "compile": False}
    with tempfile.TemporaryDirectory() as name:
        previous = None
        for length in options.lengths:
            arguments = runs.timed_llama(Path(name), "56m", **job, seq_length=length)
            peak = runs.train(arguments, Path(name, str(length)))[-1]["peak_memory_gb"]
            line = f"{length:7,} tokens {peak:6.2f} GB"
            if previous:
                slope = (peak - previous[1]) * 2**20 / (length - previous[0])
                line += f"{slope:7.1f} KB a further token"
            print(line, flush=True)
            previous = length, peak


if __name__ == "__main__":
    main()
