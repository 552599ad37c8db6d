"""A step with a loss for each of 16 corpora and 100,000 excluded documents, against a plain one.

python benchmarks/exclusion.py

The plain run reads the same files as one corpus. The excluded documents have one token each and
lie between all the others: nearly every sample is cut, but hardly any work is saved by that.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import runs
import turns

from megatron_lite.data.indexed.file import IndexedWriter

CORPORA = 16


def write_data(folder: Path, excluded: int, end: int) -> None:
    random, each = np.random.default_rng(0), -(-excluded // CORPORA)
    prefixes = [folder / f"part-{number}" for number in range(CORPORA)]
    for prefix in prefixes:
        lengths = random.integers(1, 1000, 2 * each)
        lengths[1::2] = 1
        tokens = random.integers(end, size=lengths.sum())
        tokens[lengths.cumsum() - 1] = end
        with IndexedWriter(prefix, np.dtype(np.uint16)) as writer:
            writer.add_tokens(tokens)
            writer.add_index(lengths, np.arange(len(lengths) + 1))
    records = [{"file": str(p), "document": 2 * n + 1} for p in prefixes for n in range(each)]
    (folder / "excluded.jsonl").write_text("".join(f"{json.dumps(one)}\n" for one in records))
    (folder / "one.txt").write_text("".join(f"1 {p.name} all\n" for p in prefixes))
    (folder / "many.txt").write_text("".join(f"1 {p.name} {p.name}\n" for p in prefixes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--size", choices=("20m", "56m", "tiny"), default="20m")
    parser.add_argument("--excluded", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()
    end = runs.VOCAB_SIZES[options.size] - 1
    common = runs.LLAMA | runs.SIZES[options.size] | {"tokenizer_type": "NullTokenizer"}
    common |= {"vocab_size": end, "split": "1,0,0", "eval_iters": 0, "lr": 3e-4, "log_interval": 1}
    common |= {"seq_length": 1024, "micro_batch_size": 1, "global_batch_size": 2 * options.ranks}
    common |= {"train_iters": options.steps + 1, "compile": False}  # The last step would save.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data(folder, options.excluded, end)
        sides = {
            "plain": {"data_file_list": folder / "one.txt"},
            "excluding": {
                "data_file_list": folder / "many.txt",
                "exclude_documents": folder / "excluded.jsonl",
            },
        }
        jobs = [
            turns.training_job(runs.flags(**common | data), folder / side, ranks=options.ranks)
            for side, data in sides.items()
        ]
        turns.take_turns(jobs, options.steps)
    plain, excluding = jobs
    for side, job in zip(sides, jobs, strict=True):
        print(f"{side:10}{job.steady_seconds():8.3f} s a step")
    ratios = np.divide(excluding.seconds[1:], plain.seconds[1:])
    error = ratios.std(ddof=1) / len(ratios) ** 0.5
    print(f"ratio     {excluding.steady_seconds() / plain.steady_seconds():8.3f} +- {error:.3f}")


if __name__ == "__main__":
    main()
