"""Seconds from launch to the end of one step of a small model, beside a bare DeepSpeed script.

python benchmarks/startup.py
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import runs

BARE_SCRIPT = """
import deepspeed, torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
model = torch.nn.Sequential(torch.nn.Embedding(32000, 64), torch.nn.Linear(64, 32000))
settings = {"train_batch_size": 1, "zero_optimization": {"stage": 1}}
optimizer = torch.optim.AdamW(model.parameters())
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
tokens = torch.arange(64, device=engine.device)
engine.backward(torch.nn.functional.cross_entropy(engine(tokens), tokens))
engine.step()
"""
SMALL = {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 128, "seq_length": 64}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        job = runs.timed_llama(Path(folder), "56m", **SMALL, micro_batch_size=1, train_iters=1)
        commands = {"bare DeepSpeed": [sys.executable, "-c", BARE_SCRIPT], "ours": runs.TRAIN + job}
        seconds: dict[str, list[float]] = {label: [] for label in commands}
        for label, command in list(commands.items()) * options.repeats:
            start = time.perf_counter()
            runs.launch(command, 1)
            seconds[label].append(time.perf_counter() - start)
    bare, ours = map(statistics.median, seconds.values())
    print(f"bare DeepSpeed {bare:.2f} s, ours {ours:.2f} s: {ours / bare:.2f}x (exit included)")


if __name__ == "__main__":
    main()
