"""Two ranks of one thread each, against twice the speed of one such rank.

python benchmarks/scaling.py
"""

import argparse
import tempfile
from pathlib import Path

import runs
from trainer import PRECISIONS, best_precision
from turns import take_turns, training_job

LAYOUTS = {
    "one rank": (1, {}),
    "two apart": (2, {}),  # Two jobs of one rank show what the machine itself allows.
    "data 2": (2, {}),
    "pipeline 2": (2, {"pipeline_model_parallel_size": 2}),
    "2 chunks": (2, {"pipeline_model_parallel_size": 2, "num_virtual_stages_per_pipeline_rank": 2}),
    "tensor 2": (2, {"tensor_model_parallel_size": 2}),
    "sequence 2": (2, {"tensor_model_parallel_size": 2, "sequence_parallel": True}),
    "context 2": (2, {"context_parallel_size": 2}),
}
# 16 micro-batches in a step, with the tokens of benchmarks/trainer.py's step.
JOB = {"seq_length": 512, "micro_batch_size": 1, "global_batch_size": 16}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--precision", choices=PRECISIONS, default=best_precision())
    options = parser.parse_args()
    common = JOB | {"train_iters": options.steps, "compile": True, "no_save_optim": True}
    common["bf16"] = options.precision == "bf16"
    with tempfile.TemporaryDirectory() as name:
        folder, jobs = Path(name), {}
        for label in dict.fromkeys(["one rank", *options.layouts]):
            ranks, layout = LAYOUTS[label]
            words = runs.timed_llama(folder, "56m", **common | layout)
            jobs[label] = training_job(words, folder / label, ranks=ranks, environment=ONE_THREAD)
            if label == "two apart":  # Each adds its rank to the name of its folder.
                alone = 'exec env RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1 "$@$RANK"'
                jobs[label].command = ["sh", "-c", alone, "sh", *jobs[label].command]
                jobs[label].log = folder / f"{label}0" / "metrics.jsonl"
        take_turns(list(jobs.values()), options.steps)
    for label, job in jobs.items():
        seconds = job.steady_seconds() / (2 if label == "two apart" else 1)
        speed = JOB["seq_length"] * JOB["global_batch_size"] / seconds
        share = jobs["one rank"].steady_seconds() / seconds / job.ranks
        steps = ", ".join(f"{step:.1f}" for step in job.seconds[1:])
        print(f"{label:12}{speed:8,.0f} tokens/s{share:6.0%}   steps of {steps} s")


if __name__ == "__main__":
    main()
