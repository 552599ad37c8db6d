"""Tokens a second and peak memory on one device, beside a release and transformers' Trainer.

    python benchmarks/trainer.py
    python benchmarks/trainer.py --seq-length 4096 --micro-batch-size 1 --documents joined apart

Each side trains the same Llama on the same tokens with fused AdamW, in a process of its own, and
the first step is not timed. Time outside the products is a step's time, less its FLOPs divided by
the rate of one large product. It is left out for documents apart, where the sides compute different
attention scores. Without bf16 instructions, a CPU needs minutes for Trainer's bf16.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

import runs
import torch
from turns import Job, take_turns, training_job

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.decoder_spec import count_parameters
from megatron_lite.model.kernels.linear import cpu_multiplies

HERE = Path(__file__).parent
PRECISIONS, MODES, DOCUMENTS = ("bf16", "fp32"), ("eager", "compiled"), ("joined", "apart")
RELEASE = "5254720"
Kind = tuple[str, str, str]  # the side, its precision and its documents


def best_precision() -> str:
    return "bf16" if torch.accelerator.is_available() or cpu_multiplies(torch.bfloat16) else "fp32"


def flops_per_token(options: argparse.Namespace) -> float:
    """Forward and backward, with attention over the causal half and no embedding look-up."""
    sizes = runs.SIZES[options.model] | {"vocab_size": runs.VOCAB_SIZES[options.model]}
    model = ModelConfig(**runs.LLAMA, **sizes)
    multiplied = count_parameters(model) - model.vocab_size * model.hidden_size
    return 6 * (multiplied + model.num_layers * model.hidden_size * options.seq_length)


def our_job(
    options: argparse.Namespace, folder: Path, root: Path, precision: str, documents: str
) -> Job:
    """Of the package in `root`."""
    arguments = runs.timed_llama(
        folder,
        options.model,
        seq_length=options.seq_length,
        micro_batch_size=options.micro_batch_size,
        global_batch_size=options.micro_batch_size * options.accumulation,
        train_iters=options.steps,
        bf16=precision == "bf16",
        compile=True,
        no_save_optim=True,
        reset_attention_mask=documents == "apart",
        reset_position_ids=documents == "apart",
    )
    run = folder / f"{root == runs.ROOT}-{precision}-{documents}"
    # Without the second variable, Python would prefer a package in the working directory.
    return training_job(
        arguments, run, environment={"PYTHONPATH": str(root), "PYTHONSAFEPATH": "1"}
    )


def peer_job(
    options: argparse.Namespace, folder: Path, precision: str, documents: str, mode: str
) -> Job:
    log = folder / f"{precision}-{documents}-{mode}.jsonl"
    job = {"log": str(log), "precision": precision, "documents": documents, "mode": mode}
    return Job([sys.executable, HERE / "trainer_peer.py", json.dumps(vars(options) | job)], log)


def print_table(options: argparse.Namespace, matmul: Job, jobs: dict[Kind, Job]) -> None:
    """The first line of `matmul` is left out like every job's first step: it ran by itself."""
    rates = {}
    for precision in options.precisions:
        found = [rate for line in matmul.lines()[1:] for rate in line[precision]]
        rates[precision] = statistics.median(found)
        print(f"{precision} matmul: median {rates[precision] / 1e9:,.0f} GFLOP/s of {len(found)}")
    tokens = options.seq_length * options.micro_batch_size * options.accumulation
    print(f"{'':30}  tokens/s  peak GB  of matmul rate  s outside the products  steps in s")
    figures = {}
    for kind, job in jobs.items():
        seconds, memory = job.steady_seconds(), job.lines()[-1]["peak_memory_gb"]
        products = tokens * flops_per_token(options) / rates[kind[1]]
        figures[kind] = seconds, seconds - products, memory
        use = f"{products / seconds:16.0%}{seconds - products:24.2f}" * (kind[2] == "joined")
        print(
            f"{' '.join(kind):30}{tokens / seconds:10,.0f}{memory:9.2f}{use:40}"
            f"  {' '.join(f'{step:.1f}' for step in job.seconds[1:])}"
        )
    for (side, *setting), (seconds, outside, memory) in figures.items():
        ours = figures["megatron_lite", *setting]
        if side != "megatron_lite":
            rest = f"{ours[1] / outside:.0%} of the time outside the products, "
            print(
                f"Against {side} {' '.join(setting)}: {seconds / ours[0]:.2f}x the speed, "
                f"{rest * (setting[1] == 'joined')}{ours[2] / memory:.0%} of the memory"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", choices=runs.SIZES, default="56m")
    parser.add_argument("--seq-length", type=int, default=512)
    parser.add_argument("--micro-batch-size", type=int, default=4)
    parser.add_argument("--accumulation", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument(
        "--documents",
        nargs="+",
        choices=DOCUMENTS,
        default=["joined"],
        help="whether attention crosses the ends of a sequence's documents",
    )
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=[best_precision()])
    parser.add_argument("--peers", nargs="*", choices=MODES, default=["compiled"], help="Trainer's")
    parser.add_argument("--release", default=RELEASE, help="a git revision, a checkout, or ''")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, because the first is not timed")

    with tempfile.TemporaryDirectory() as name:
        folder, jobs = Path(name), {}
        roots = {"megatron_lite": runs.ROOT}
        if options.release:
            roots["release"] = runs.checkout(options.release, folder)
        for side, *kind in itertools.product(roots, options.precisions, options.documents):
            jobs[side, *kind] = our_job(options, folder, roots[side], *kind)
        for mode, *kind in itertools.product(options.peers, options.precisions, options.documents):
            jobs[f"Trainer {mode}", *kind] = peer_job(options, folder, *kind, mode)
        log = folder / "matmul.jsonl"
        rates = [sys.executable, HERE / "matmul_rates.py", log, str(options.steps)]
        matmul = Job([*rates, *options.precisions], log)
        take_turns([matmul, *jobs.values()], options.steps)
        print_table(options, matmul, jobs)


if __name__ == "__main__":
    main()
