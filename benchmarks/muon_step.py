"""The busiest rank's share of Muon's step on four ranks, against one rank that does it alone.

python benchmarks/muon_step.py
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import runs
from torch.utils.flop_counter import FlopCounterMode

LAYOUTS = {
    "one rank": {},
    "ZeRO-1": {},
    "ZeRO-3": {"zero_stage": 3},
    "tensor 2 x ZeRO-1": {"tensor_model_parallel_size": 2},
}


def count_on_this_rank(jobs: list[list[str]]) -> None:
    """Write each job's totals over the optimizer's calls to <run>.<rank>.json."""
    from megatron_lite import main
    from megatron_lite.optim.muon import Muon

    def counted(optimizer: Muon, step: Any = Muon.step) -> None:
        with FlopCounterMode(display=False) as counter:
            start = time.thread_time()
            step(optimizer)
            totals["seconds"] += time.thread_time() - start
        totals["flops"] += counter.get_total_flops()

    Muon.step = counted  # type: ignore[method-assign, assignment]
    for words in jobs:
        totals = {"flops": 0.0, "seconds": 0.0}
        if status := main(["train", *words]):
            sys.exit(status)
        Path(f"{words[-1]}.{os.environ['RANK']}.json").write_text(json.dumps(totals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--size", choices=("56m", "tiny"), default="56m")
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    common = {"optimizer": "muon", "seq_length": 16, "micro_batch_size": 1, "global_batch_size": 4}
    common |= {"train_iters": options.steps, "lr_decay_style": "constant", "no_save_optim": True}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        jobs = [
            runs.timed_llama(folder, options.size, **common | layout, save=folder / str(index))
            for index, layout in enumerate(LAYOUTS.values())
        ]
        for ranks, some in ((1, jobs[:1]), (4, jobs[1:])):
            environment = {"COUNTS_MUON": "1", "OMP_NUM_THREADS": "1"}
            runs.launch([sys.executable, __file__, json.dumps(some)], ranks, environment)
        alone = json.loads((folder / "0.0.json").read_text())
        print(f"{'':20}FLOPs, all ranks  FLOPs, busiest  CPU time, busiest")
        for index, label in enumerate(LAYOUTS):
            totals = [json.loads(path.read_text()) for path in folder.glob(f"{index}.*.json")]
            flops = [rank["flops"] / alone["flops"] for rank in totals]
            seconds = max(rank["seconds"] for rank in totals) / alone["seconds"]
            print(f"{label:20}{sum(flops):16.1%}{max(flops):16.1%}{seconds:19.1%}")


if __name__ == "__main__":
    if "COUNTS_MUON" in os.environ:
        count_on_this_rank(json.loads(sys.argv[1]))
    else:
        main()
