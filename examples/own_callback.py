"""A callback of your own: it watches a weight, and stops the run when validation stops improving.

python examples/own_callback.py FLAGS  # in place of pretrain.py
"""

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_lite import CALLBACKS, Callback, Run, main

PATIENCE = 3  # validations without a new best loss


class Watch(Callback):
    def __init__(self) -> None:
        self.state = {"best_loss": math.inf, "since_best": 0}  # Checkpoints keep this.

    def after_step(self, run: Run) -> None:
        if run.step % 10 == 0:  # A read gathers the tensor from all ranks, so it is not free.
            run.log("largest_weight", float(run.tensor(run.tensor_names[-1]).abs().max()))

    def after_evaluation(self, run: Run, results: Mapping[str, Any]) -> None:
        if "valid_loss" not in results:
            return
        self.state["since_best"] += 1
        if results["valid_loss"] < self.state["best_loss"]:
            self.state = {"best_loss": results["valid_loss"], "since_best": 0}
        run.log("best_loss", self.state["best_loss"])
        if self.state["since_best"] >= PATIENCE:
            run.stop(f"{PATIENCE} validations brought no better loss")

    def after_save(self, run: Run, path: Path) -> None:
        if run.rank == 0:
            run.log("checkpoint_mb", sum(file.stat().st_size for file in path.rglob("*")) / 1e6)


CALLBACKS["watch"] = Watch

if __name__ == "__main__":
    sys.exit(main(["train", "--callbacks", "watch", *sys.argv[1:]]))
