"""Tokens and time that AdamW, Sophia and Muon need to reach AdamW's final validation loss.

    python benchmarks/optimizers.py tinyshakespeare.txt --plot optimizers.png

Each trains the same small Llama on the text's bytes, for the same steps, at each of the same number
of learning rates, a factor of 3 apart. Runs have one thread, and as many run at once as there are
cores. Times leave out start-up and validation.
"""

import argparse
import itertools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import runs

import megatron_lite

JOB = runs.LLAMA | {
    "tokenizer_type": "ByteTokenizer",
    "split": "90,10,0",
    "num_layers": 4,
    "hidden_size": 96,
    "num_attention_heads": 4,
    "seq_length": 64,
    "micro_batch_size": 32,
    "lr_decay_style": "linear",
    "lr_warmup_fraction": 0.1,
    "weight_decay": 0.1,
    "eval_iters": 4,
    "eval_interval": 10,
    "log_interval": 10,
    "compile": False,
}
# The lowest rate tried, and the settings that each optimizer's authors advise.
OPTIMIZERS = {
    "adamw": (1e-3, {"adam_beta2": 0.95}),
    "sophiag": (3e-4, {"sophiag_beta1": 0.965, "sophiag_beta2": 0.99, "sophiag_rho": 0.05}),
    "muon": (3e-3, {"adam_beta2": 0.95, "muon_ns_steps": 5}),
}


def curve(records: list[dict[str, Any]]) -> list[tuple[float, int, float]]:
    """The validation loss, tokens and training seconds at each validation."""
    points, tokens, seconds = [], 0, 0.0
    for record in records:
        if "tokens_per_second" in record:
            seconds += (record["consumed_tokens"] - tokens) / record["tokens_per_second"]
            tokens = record["consumed_tokens"]
        elif "valid_loss" in record:
            points.append((record["valid_loss"], tokens, seconds))
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("text")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rates", type=int, default=3)
    parser.add_argument("--plot", help="a picture of each optimizer's best run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:

        def run(trial: tuple[str, float]) -> list[dict[str, Any]]:
            name, lr = trial
            job = JOB | OPTIMIZERS[name][1] | {"optimizer": name, "lr": lr}
            job |= {"train_data": options.text, "train_iters": options.steps}
            return runs.train(runs.flags(**job), Path(folder, f"{name} {lr:g}"), threads=1)

        grid = itertools.product(range(options.rates), OPTIMIZERS.items())
        trials = [(name, lowest * 3**power) for power, (name, (lowest, _)) in grid]
        results = dict(zip(trials, pool.map(run, trials), strict=True))
        curves = {trial: curve(records) for trial, records in results.items()}
        best = {}
        for name in OPTIMIZERS:
            finals = {lr: points[-1][0] for (kind, lr), points in curves.items() if kind == name}
            best[name] = min(finals, key=finals.__getitem__)
            print(f"{name:8}", "  ".join(f"lr {lr:g}: {loss:.3f}" for lr, loss in finals.items()))

        goal, all_tokens, all_seconds = curves["adamw", best["adamw"]][-1]
        for name, lr in best.items():
            reached = next((point for point in curves[name, lr] if point[0] <= goal), None)
            outcome = "never"
            if reached:
                _, tokens, seconds = reached
                outcome = f"after {tokens:,} tokens ({tokens / all_tokens:.0%})"
                outcome += f" and {seconds:.1f} s ({seconds / all_seconds:.0%})"
            memory = max(record.get("peak_memory_gb", 0) for record in results[name, lr])
            cost = f"a step costs {curves[name, lr][-1][2] / all_seconds:.2f}x; {memory:.2f} GB"
            print(f"{name:8} reaches {goal:.3f} {outcome}; {cost}")
        if options.plot:
            folders = [f"{folder}/{name} {lr:g}" for name, lr in best.items()]
            megatron_lite.main(["plot", *folders, "--x-axis", "time", "--output", options.plot])


if __name__ == "__main__":
    main()
