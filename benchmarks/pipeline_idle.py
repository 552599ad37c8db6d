"""A pipeline's idle time over its busy time, beside (stages - 1) / (chunks x micro-batches).

    python benchmarks/pipeline_idle.py

Real training on four ranks, but each layer sleeps, twice as long backward as forward, so that two
cores are enough. The figure is from the step with the median share, the first left out.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import runs

LAYERS_ON_A_RANK = 4


def be_rank(seconds: float, arguments: list[str]) -> None:
    from megatron_lite import main as command
    from megatron_lite.engine.pipeline import PipelineForwardBackward
    from megatron_lite.model.blocks.layer import TransformerLayer

    plain_forward, plain_run = TransformerLayer.forward, PipelineForwardBackward._run
    shares = []

    def forward(layer: Any, *inputs: Any) -> Any:
        hidden, sums = plain_forward(layer, *inputs)
        time.sleep(seconds)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: time.sleep(2 * seconds))
        return hidden, sums

    def run(self: Any, *inputs: Any) -> Any:
        if not self.model.training:
            return plain_run(self, *inputs)
        ranks = self.mesh.pipeline
        self.mesh.total([0], ranks)  # All start together.
        self.tracer.take_seconds()
        began = time.perf_counter()
        outputs = plain_run(self, *inputs)
        elapsed, spans = time.perf_counter() - began, self.tracer.take_seconds()
        elapsed, busy = zip(
            *ranks.gather_objects((elapsed, spans["forward"] + spans["backward"])), strict=True
        )
        shares.append(max(elapsed) / statistics.mean(busy) - 1)
        if ranks.rank == 0:
            Path(self.config.checkpoint.save, "idle.json").write_text(json.dumps(shares))
        return outputs

    TransformerLayer.forward, PipelineForwardBackward._run = forward, run
    sys.exit(command(["train", *arguments]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--stages", type=int, default=4)
    parser.add_argument("--chunks", type=int, nargs="+", default=[1, 2, 4], choices=[1, 2, 4])
    parser.add_argument("--micro-batches", type=int, default=8)
    parser.add_argument("--layer-seconds", type=float, default=0.05, help="of its forward pass")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--as-rank", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        be_rank(options.layer_seconds, options.as_rank)

    print(f"{'chunks':>6}{'idle':>8}{'formula':>9}{'ratio':>7}")
    for chunks in options.chunks:
        with tempfile.TemporaryDirectory() as folder:
            words = runs.timed_llama(
                Path(folder),
                "tiny",
                num_layers=LAYERS_ON_A_RANK * options.stages,
                seq_length=16,
                micro_batch_size=1,
                global_batch_size=options.micro_batches,
                train_iters=options.steps,
                compile=False,
                pipeline_model_parallel_size=options.stages,
                num_layers_per_virtual_pipeline_stage=LAYERS_ON_A_RANK // chunks,
                save=Path(folder, "run"),
            )
            own = ["--layer-seconds", str(options.layer_seconds), "--as-rank", *words]
            runs.launch([sys.executable, __file__, *own], options.stages, {"OMP_NUM_THREADS": "1"})
            idle = statistics.median(json.loads(Path(folder, "run", "idle.json").read_text())[1:])
        formula = (options.stages - 1) / (chunks * options.micro_batches)
        print(f"{chunks:6}{idle:8.1%}{formula:9.1%}{idle / formula:7.2f}", flush=True)


if __name__ == "__main__":
    main()
