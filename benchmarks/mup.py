"""The best learning rate at each of four widths, with muP and without.

    python benchmarks/mup.py tinyshakespeare.txt [--optimizer muon]

A small Llama trains on the text's bytes at every width and at every rate of a grid with steps of a
factor 2. The narrowest model is muP's base. All runs share this process. It exits with status 1
unless every best rate lies inside the grid, and they stay within a factor of 2 only with muP.
"""

import argparse
import contextlib
import io
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import runs

import megatron_lite

HEAD_SIZE = 16
JOB = runs.LLAMA | {
    "tokenizer_type": "ByteTokenizer",
    "split": "90,10,0",
    "num_layers": 2,
    "seq_length": 32,
    "micro_batch_size": 16,
    "lr_decay_style": "linear",
    "lr_warmup_fraction": 0.1,
    "adam_beta2": 0.95,
    "weight_decay": 0,
    "eval_iters": 16,
    "compile": False,
    "export_hf": False,
}


def final_loss(job: dict[str, Any]) -> float:
    """On the validation text. A run that diverges has none."""
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
        with contextlib.redirect_stderr(io.StringIO()) as log:
            status = megatron_lite.main(["train", *runs.flags(**job), "--save", run])
        if status not in (0, 1):
            sys.exit(log.getvalue())
        records = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        losses = [record["valid_loss"] for record in records if "valid_loss" in record]
    return losses[-1] if status == 0 else math.inf


def fitted_optimum(losses: list[float]) -> float:
    """In steps of the grid: the lowest point of the parabola through the best three losses."""
    best = losses.index(min(losses))
    if best in (0, len(losses) - 1):
        return math.nan
    left, middle, right = losses[best - 1 : best + 2]
    return best + (0 if right == math.inf else (left - right) / (2 * (left - 2 * middle + right)))


def mup_options(optimizer: str, base: int) -> dict[str, Any]:
    options = {"use_mup": True, "mup_base_hidden_size": base, "mup_base_head_dim": HEAD_SIZE}
    if optimizer == "muon":  # The factor gives the base model's square matrices the usual update.
        options |= {"muon_scale_mode": "unit_rms_norm", "muon_extra_scale_factor": 0.2 * base**0.5}
    return options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("text")
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw")
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 64, 128, 256])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lowest-rate", type=float, default=5e-4)
    parser.add_argument("--rates", type=int, default=8)
    parser.add_argument("--seed", type=int, default=1234)
    options = parser.parse_args()
    rates = [options.lowest_rate * 2**power for power in range(options.rates)]
    shared = JOB | {"train_data": options.text, "optimizer": options.optimizer}
    shared |= dict.fromkeys(("train_iters", "eval_interval", "log_interval"), options.steps)
    sides = {"muP": mup_options(options.optimizer, min(options.widths)), "standard": {}}

    print(f"{'':8} width", *(f"{rate:7g}" for rate in rates), "   best  fitted")
    drifts = {}
    for side, own in sides.items():
        optima = []
        for width in options.widths:
            job = shared | own | {"hidden_size": width, "ffn_hidden_size": 3 * width}
            job |= {"num_attention_heads": width // HEAD_SIZE, "seed": options.seed}
            losses = [final_loss(job | {"lr": rate}) for rate in rates]
            optima.append(rates[0] * 2 ** fitted_optimum(losses))
            best = f"{rates[losses.index(min(losses))]:7g} {optima[-1]:7.2g}"
            print(f"{side:8} {width:5}", *(f"{loss:7.3f}" for loss in losses), best, flush=True)
        if any(map(math.isnan, optima)):
            sys.exit("A best rate lies at an end of the grid. Change --lowest-rate or --rates.")
        drifts[side] = max(optima) / min(optima)
        print(f"{side}: the fitted best rates span a factor of {drifts[side]:.2f}")
    sys.exit(not drifts["muP"] <= 2 < drifts["standard"])


if __name__ == "__main__":
    main()
