"""Tokens a second and peak memory on one device, beside transformers' Trainer.

    python benchmarks/trainer.py
    python benchmarks/trainer.py --seq-length 4096 --micro-batch-size 1 --documents joined apart

Each side trains the same Llama on the same tokens with fused AdamW, in a process of its own, and
the first step is not timed. On a CPU without bf16 instructions Trainer is several times faster in
fp32, so pass --peer-precisions fp32; without AVX-512 its bf16 takes minutes for one micro-batch.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

import runs
from turns import Job, take_turns, training_job

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.decoder_spec import count_parameters

HERE = Path(__file__).parent
PRECISIONS, MODES, DOCUMENTS = ("bf16", "fp32"), ("eager", "compiled"), ("joined", "apart")


def flops_per_token(options: argparse.Namespace) -> float:
    """Forward and backward, with attention over the causal half and no embedding look-up."""
    sizes = runs.SIZES[options.model] | {"vocab_size": runs.VOCAB_SIZES[options.model]}
    model = ModelConfig(**runs.LLAMA, **sizes)
    multiplied = count_parameters(model) - model.vocab_size * model.hidden_size
    return 6 * (multiplied + model.num_layers * model.hidden_size * options.seq_length)


def our_job(options: argparse.Namespace, folder: Path, precision: str, documents: str) -> Job:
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
    return training_job(arguments, folder / f"{precision}-{documents}")


def peer_job(
    options: argparse.Namespace, folder: Path, precision: str, documents: str, mode: str
) -> Job:
    log = folder / f"{precision}-{documents}-{mode}.jsonl"
    job = {"log": str(log), "precision": precision, "documents": documents, "mode": mode}
    return Job([sys.executable, HERE / "trainer_peer.py", json.dumps(vars(options) | job)], log)


def print_table(options: argparse.Namespace, matmul: Job, jobs: dict[str, Job]) -> None:
    rates = {p: [rate for line in matmul.lines() for rate in line[p]] for p in PRECISIONS}
    for precision, found in rates.items():
        median, best = statistics.median(found) / 1e9, max(found) / 1e9
        print(f"{precision} matmul: median {median:,.0f} GFLOP/s, best {best:,.0f}")
    print(f"{'':32}tokens/s  peak GB  of median bf16  of fp32  first's speed  first's memory")
    tokens = options.seq_length * options.micro_batch_size * options.accumulation
    first = None
    for label, job in jobs.items():
        last = job.lines()[-1]
        speed, memory = tokens / job.steady_seconds(), last["peak_memory_gb"]
        first = first or (speed, memory)
        flops = speed * flops_per_token(options)
        bf16, fp32 = (flops / statistics.median(rates[p]) for p in PRECISIONS)
        note = f"  MFU {last['mfu']:.1%} by NVIDIA's count" if "mfu" in last else ""
        print(
            f"{label:30}{speed:10,.0f}{memory:9.2f}{bf16:16.0%}{fp32:9.0%}"
            f"{first[0] / speed:14.2f}x{first[1] / memory:16.0%}{note}"
        )
        print(f"  steps of {', '.join(f'{seconds:.1f}' for seconds in job.seconds[1:])} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", choices=runs.SIZES, default="56m")
    parser.add_argument("--seq-length", type=int, default=512)
    parser.add_argument("--micro-batch-size", type=int, default=4)
    parser.add_argument("--accumulation", type=int, default=4)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument(
        "--documents",
        nargs="+",
        choices=DOCUMENTS,
        default=["joined"],
        help="whether attention crosses the ends of a sequence's documents",
    )
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["bf16"])
    parser.add_argument("--peer-precisions", nargs="+", choices=PRECISIONS, default=["bf16"])
    parser.add_argument("--peers", nargs="*", choices=MODES, default=MODES)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, because the first is not timed")

    with tempfile.TemporaryDirectory() as name:
        folder, jobs = Path(name), {}
        for kind in itertools.product(options.precisions, options.documents):
            jobs[" ".join(["megatron_lite", *kind])] = our_job(options, folder, *kind)
        for kind in itertools.product(options.peer_precisions, options.documents, options.peers):
            jobs[" ".join(["Trainer", *kind])] = peer_job(options, folder, *kind)
        log = folder / "matmul.jsonl"
        matmul = Job([sys.executable, HERE / "matmul_rates.py", log, str(options.steps)], log)
        take_turns([matmul, *jobs.values()], options.steps)
        print_table(options, matmul, jobs)


if __name__ == "__main__":
    main()
