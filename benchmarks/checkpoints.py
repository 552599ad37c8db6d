"""How long training stalls for a save, and how much a rank reads to resume on another layout.

    python benchmarks/checkpoints.py

Each layout resumes from the checkpoint of the one before it, and then saves after every step. A
rank has one thread. The bytes are all that Linux says the process read before its first step.
"""

import argparse
import itertools
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import runs

LAYOUTS: dict[str, tuple[int, dict[str, int]]] = {
    "one rank": (1, {}),
    "data 2": (2, {}),
    "tensor 2": (2, {"tensor_model_parallel_size": 2}),
    "ZeRO-3 x 2": (2, {"zero_stage": 3}),
    "tensor 4": (4, {"tensor_model_parallel_size": 4}),
    "data 4": (4, {}),
    "ZeRO-3 x 4": (4, {"zero_stage": 3}),
}
STATE_BYTES = 12  # of a parameter: its master weight and Adam's two moments


def be_rank(jobs_file: Path) -> None:
    """Runs the jobs, and leaves what the ranks measured in each run's folder."""
    from megatron_lite import main as megatron_lite
    from megatron_lite.engine.engine import Engine
    from megatron_lite.training.steps.saving import Saver

    process, train_step, save = psutil.Process(), Engine.train_step, Saver.save
    seen: dict[str, Any] = {}

    def counting_step(engine: Engine, *arguments: Any) -> Any:
        shards = engine.state.shards.by_name.values()
        owned = STATE_BYTES * sum(shard.in_piece.stop - shard.in_piece.start for shard in shards)
        seen.setdefault("read", (process.io_counters().read_chars - seen["before"]) / owned)
        return train_step(engine, *arguments)

    def timed_save(saver: Saver, *arguments: Any, **options: Any) -> None:
        saver.wait()  # A real run's saves are too far apart to wait for each other.
        start = time.perf_counter()
        save(saver, *arguments, **options)
        seen["stalls"].append(time.perf_counter() - start)
        saver.wait()
        seen["on_disk"].append(time.perf_counter() - start)
        (saver.folder / f"rank{saver.mesh.world.rank}.json").write_text(json.dumps(seen))

    Engine.train_step, Saver.save = counting_step, timed_save  # type: ignore[method-assign, assignment]
    for arguments in json.loads(jobs_file.read_text()):
        seen = {"before": process.io_counters().read_chars, "stalls": [], "on_disk": []}
        if status := megatron_lite(["train", *arguments]):
            sys.exit(status)


def slowest(ranks: list[dict[str, Any]], key: str) -> float:
    """The median over saves of the slowest rank's seconds."""
    return statistics.median(map(max, zip(*(rank[key] for rank in ranks), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--size", choices=("tiny", "56m", "1b"), default="56m")
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        return be_rank(options.as_rank)

    with tempfile.TemporaryDirectory() as name:
        folder, previous, alone = Path(name), None, None
        common = {"seq_length": 16, "micro_batch_size": 1, "global_batch_size": 4}
        common |= {"lr_decay_style": "constant", "lr_decay_iters": 10, "train_iters": 1000}
        saving = {"save_interval": 1, "keep_last": 1, "exit_interval": options.saves}
        print(f"{'':12}  stall  of one rank's  on disk after  read of what it owns")
        for count, group in itertools.groupby(LAYOUTS, key=lambda label: LAYOUTS[label][0]):
            labels = list(group)
            # Modules that a first job imports would count as bytes read.
            jobs = [runs.timed_llama(folder, "tiny", **common | {"train_iters": 1})]
            for label in labels:
                places = {"save": folder / label} | ({"load": previous} if previous else {})
                flags = common | saving | places | LAYOUTS[label][1]
                jobs.append(runs.timed_llama(folder, options.size, **flags))
                previous = folder / label
            (folder / "jobs.json").write_text(json.dumps(jobs))
            command = [sys.executable, __file__, "--as-rank", folder / "jobs.json"]
            runs.launch(command, count, {"OMP_NUM_THREADS": "1"})
            for label in labels:
                ranks = [json.loads(path.read_text()) for path in (folder / label).glob("rank*")]
                stall, on_disk = slowest(ranks, "stalls"), slowest(ranks, "on_disk")
                read = f"{max(rank['read'] for rank in ranks):21.3f}x" if alone else ""
                alone = alone or stall
                print(f"{label:11}{stall:6.3f} s{stall / alone:14.2f}x{on_disk:13.2f} s{read}")
                if folder / label != previous:
                    shutil.rmtree(folder / label)


if __name__ == "__main__":
    main()
