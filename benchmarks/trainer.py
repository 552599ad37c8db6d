"""Tokens a second and peak memory on one device, beside transformers' Trainer.

    python benchmarks/trainer.py
    python benchmarks/trainer.py --seq-length 4096 --micro-batch-size 1 --packed

Each side trains the same Llama on the same tokens with fused AdamW, in a process of its own, and
the first step is not timed. On a CPU without bf16 instructions Trainer's bf16 takes minutes for one
micro-batch: --peer-seconds then cuts it short, and --peer-precisions bf16 fp32 adds its fp32 run.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import runs

from megatron_lite.config.model import ModelConfig
from megatron_lite.model.tensors import count_parameters

PRECISIONS = ("bf16", "fp32")


def print_matmul_rates() -> None:
    """FLOP/s of PyTorch's own product of large matrices, at its best."""
    import torch

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    size = 1536 if device == "cpu" else 8192
    rates = {}
    for name, dtype in zip(PRECISIONS, (torch.bfloat16, torch.float32), strict=True):
        left, right = torch.randn(2, size, size, device=device).to(dtype)
        seconds = []
        for _ in range(12):
            start = time.perf_counter()
            (left @ right.T)[0, 0].item()
            seconds.append(time.perf_counter() - start)
        rates[name] = 2 * size**3 / min(seconds)
    print(json.dumps(rates))


def flops_per_token(options: argparse.Namespace) -> float:
    """Forward and backward, with attention over the causal half and no embedding look-up."""
    model = ModelConfig(**runs.LLAMA, **runs.SIZES[options.model], vocab_size=runs.VOCAB_SIZE)
    multiplied = count_parameters(model) - model.vocab_size * model.hidden_size
    return 6 * (multiplied + model.num_layers * model.hidden_size * options.seq_length)


def run_ours(options: argparse.Namespace, folder: Path, precision: str) -> tuple[float, float, str]:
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
        reset_attention_mask=options.packed,
        reset_position_ids=options.packed,
    )
    steps = runs.train(arguments, folder / precision)
    last = steps[-1]
    note = f"MFU {last['mfu']:.1%} by Megatron's count" if "mfu" in last else ""
    return runs.steady_rate(steps), last["peak_memory_gb"], note


def run_peer(
    options: argparse.Namespace, folder: Path, precision: str, mode: str
) -> tuple[float, float, str]:
    job = {"folder": str(folder), "precision": precision, "compiled": mode == "compiled"}
    script = Path(__file__).with_name("trainer_peer.py")
    command = [sys.executable, script, json.dumps(vars(options) | job)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return tuple(json.loads((folder / "peer.json").read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", choices=runs.SIZES, default="56m")
    parser.add_argument("--seq-length", type=int, default=512)
    parser.add_argument("--micro-batch-size", type=int, default=4)
    parser.add_argument("--accumulation", type=int, default=4)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--packed", action="store_true", help="keep documents apart")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["bf16"])
    modes = ["eager", "compiled"]
    parser.add_argument("--peers", nargs="*", choices=modes, default=modes)
    parser.add_argument("--peer-precisions", nargs="+", choices=PRECISIONS, default=["bf16"])
    parser.add_argument("--peer-seconds", type=float, default=600)
    parser.add_argument("--matmul-rates", action="store_true", help="only measure those")
    options = parser.parse_args()
    if options.matmul_rates:
        print_matmul_rates()
        return

    rates = json.loads(subprocess.check_output([sys.executable, __file__, "--matmul-rates"]))
    print("matmul:", ", ".join(f"{name} {rate / 1e9:,.1f} GFLOP/s" for name, rate in rates.items()))
    print(f"{'':24}tokens/s  peak GB  of bf16 matmul  of fp32  our speed  our memory")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        peers = itertools.product(options.peer_precisions, options.peers)
        results = itertools.chain(
            ((f"megatron_lite {p}", run_ours(options, folder, p)) for p in options.precisions),
            ((f"Trainer {p} {mode}", run_peer(options, folder, p, mode)) for p, mode in peers),
        )
        ours = None
        for label, (speed, memory, note) in results:
            ours = ours or (speed, memory)
            bf16, fp32 = (speed * flops_per_token(options) / rates[p] for p in PRECISIONS)
            print(
                f"{label:22}{speed:10,.1f}{memory:9.2f}{bf16:16.0%}{fp32:9.0%}"
                f"{ours[0] / speed:10.2f}x{ours[1] / memory:12.0%}  {note}",
                flush=True,
            )


if __name__ == "__main__":
    main()
