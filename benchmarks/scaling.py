"""Two ranks of one thread each, against twice the speed of one such rank.

python benchmarks/scaling.py
"""

import argparse
import tempfile
from pathlib import Path

import runs

LAYOUTS = {
    "one rank": (1, {}),
    "data 2": (2, {}),
    "pipeline 2": (2, {"pipeline_model_parallel_size": 2}),
    "tensor 2": (2, {"tensor_model_parallel_size": 2}),
}
# 16 micro-batches in a step, with the tokens of benchmarks/trainer.py's step.
JOB = {"seq_length": 512, "micro_batch_size": 1, "global_batch_size": 16, "bf16": True}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, alone = Path(name), None
        for label, (ranks, layout) in LAYOUTS.items():
            job = (
                JOB
                | layout
                | {"train_iters": options.steps, "compile": True, "no_save_optim": True}
            )
            steps = runs.train(runs.timed_llama(folder, "56m", **job), folder / label, ranks, 1)
            rate = runs.steady_rate(steps)
            alone = alone or rate
            print(f"{label:12}{rate:8,.1f} tokens/s{rate / ranks / alone:6.0%}", flush=True)


if __name__ == "__main__":
    main()
