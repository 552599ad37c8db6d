"""Peak memory as the sequence grows, with recomputation, beside as many tokens in short rows.

    python benchmarks/long_context.py

Memory is linear in the sequence if one long row costs no more than the short ones.
"""

import argparse
import tempfile
from pathlib import Path

import runs

SHORT_ROW = 512
JOB = {"train_iters": 1, "auto_precision": True, "recompute_granularity": "full", "compile": False}


def peak_gb(folder: Path, layers: int, rows: int, length: int) -> float:
    shape = {"num_layers": layers, "micro_batch_size": rows, "seq_length": length}
    arguments = runs.timed_llama(folder, "56m", **JOB, **shape, no_save_optim=True)
    with tempfile.TemporaryDirectory() as run:
        return runs.train(arguments, Path(run))[-1]["peak_memory_gb"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 8192, 16384, 32768])
    parser.add_argument("--layers", type=int, default=2)
    options = parser.parse_args()
    print(f" tokens  GB in one row  in rows of {SHORT_ROW}  ratio")
    with tempfile.TemporaryDirectory() as name:
        for length in options.lengths:
            long = peak_gb(Path(name), options.layers, 1, length)
            short = peak_gb(Path(name), options.layers, length // SHORT_ROW, SHORT_ROW)
            print(f"{length:7,}{long:15.2f}{short:16.2f}{long / short:7.2f}", flush=True)


if __name__ == "__main__":
    main()
