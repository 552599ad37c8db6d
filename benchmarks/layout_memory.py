"""A rank's peak memory under each layout while it trains, saves and loads.

    python benchmarks/layout_memory.py

The sequences are short, so that weights and optimizer state make up the memory. Each figure is the
fullest rank's peak since its start, so each includes the phases before it in the same launch.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import runs

LAYOUTS = {
    "one rank": (1, {}),
    "ZeRO-1 x 2": (2, {}),
    "ZeRO-3 x 2": (2, {"zero_stage": 3}),
    "pipeline 2": (2, {"pipeline_model_parallel_size": 2}),
    "tensor 2": (2, {"tensor_model_parallel_size": 2}),
    "ZeRO-3 x 4": (4, {"zero_stage": 3}),
    "pipeline 2 x tensor 2": (
        4,
        {"pipeline_model_parallel_size": 2, "tensor_model_parallel_size": 2},
    ),
}
TINY = {"num_layers": 1, "hidden_size": 16, "ffn_hidden_size": 16}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, run = Path(name), Path(name, "run")
        job = {"num_layers": options.layers, "seq_length": 16, "micro_batch_size": 1}
        job |= {"global_batch_size": 4, "lr_decay_style": "constant", "lr_decay_iters": 10}
        tiny = runs.timed_llama(folder, "56m", **job | TINY, train_iters=1)
        idle = runs.train(tiny, folder / "tiny")[-1]["peak_memory_gb"]
        print(
            f"GB above the {idle:.2f} of a rank with a tiny model, and as a share of the first row"
        )
        print(f"{'':24}training      saving     loading")

        alone = None
        for label in options.layouts:
            ranks, layout = LAYOUTS[label]
            common = runs.timed_llama(folder, "56m", **job, **layout)
            first = runs.flags(train_iters=3, save_interval=2)  # The first save overlaps step 3.
            runs.train([*common, *first], run, ranks)
            steps = runs.train([*common, *runs.flags(train_iters=4)], run, ranks)
            peaks = [step["peak_memory_gb"] - idle for step in steps[1:]]
            alone = alone or peaks
            cells = (
                f"{peak:6.2f} {peak / one:5.0%}" for peak, one in zip(peaks, alone, strict=True)
            )
            print(f"{label:21}{''.join(cells)}", flush=True)
            shutil.rmtree(run)


if __name__ == "__main__":
    main()
