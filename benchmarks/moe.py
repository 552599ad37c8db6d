"""A small Qwen3-MoE with 32 experts, of which a token takes 4.

    python benchmarks/moe.py trainer  # beside transformers' Trainer, in each of its settings
    python benchmarks/moe.py dense    # beside our dense model with equal active parameters
    python benchmarks/moe.py scaling  # expert size 2 against twice one rank, one thread each
    python benchmarks/moe.py balance  # the busiest expert's load, with balancing on and off

The timed jobs train with fused AdamW and a load-balancing loss, and their first step is not timed.
"""

import argparse
import json
import statistics
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import runs
from trainer import HERE, PRECISIONS, best_precision
from turns import Job, take_turns, training_job

EXPERTS, TOPK = 32, 4
ROUTING = {"num_experts": EXPERTS, "moe_router_topk": TOPK}
LOSS = {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.01}
PEERS = ("eager-grouped_mm", "eager-eager", "compiled-grouped_mm", "compiled-eager")
BALANCING = {
    "none": {"moe_aux_loss_coeff": 0},
    "seq_aux_loss 0.01": LOSS,
    "seq_aux_loss 0.1": LOSS | {"moe_aux_loss_coeff": 0.1},
    "expert bias": {
        "moe_aux_loss_coeff": 0,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
    },
}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def our_job(options: argparse.Namespace, run: Path, ranks: int = 0, *, dense: bool = False) -> Job:
    """With `ranks`, each has one thread. A token's experts together are as wide as the MLP."""
    inner = runs.SIZES[options.model]["ffn_hidden_size"] // TOPK
    arguments = runs.timed_llama(
        run.parent,
        options.model,
        **{} if dense else ROUTING | LOSS | {"moe_ffn_hidden_size": inner},
        qk_layernorm=True,
        expert_model_parallel_size=ranks or 1,
        seq_length=options.seq_length,
        micro_batch_size=options.micro_batch_size,
        global_batch_size=options.micro_batch_size * options.accumulation,
        train_iters=options.steps,
        bf16=options.precision == "bf16",
        compile=options.compile,
        no_save_optim=True,
    )
    return training_job(arguments, run, ranks=ranks or 1, environment=ONE_THREAD if ranks else {})


def peer_job(options: argparse.Namespace, folder: Path, peer: str) -> Job:
    layers, width, inner, heads, kv_heads = runs.SIZES[options.model].values()
    mode, experts = peer.split("-")
    config = {
        "model_type": "qwen3_moe",
        "vocab_size": runs.VOCAB_SIZES[options.model],
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_experts": EXPERTS,
        "num_experts_per_tok": TOPK,
        "moe_intermediate_size": inner // TOPK,
        "norm_topk_prob": True,
        "output_router_logits": True,
        "router_aux_loss_coef": LOSS["moe_aux_loss_coeff"] * layers / TOPK,
        "experts_implementation": experts,
        "use_cache": False,
    }
    log = folder / f"{peer}.jsonl"
    job = vars(options) | {"log": str(log), "mode": mode, "documents": "joined", "config": config}
    return Job([sys.executable, HERE / "trainer_peer.py", json.dumps(job)], log)


def compare(options: argparse.Namespace, jobs: dict[str, Job]) -> None:
    take_turns(list(jobs.values()), options.steps)
    tokens = options.seq_length * options.micro_batch_size * options.accumulation
    figures = {
        name: (tokens / job.steady_seconds() / job.ranks, job.lines()[-1]["peak_memory_gb"])
        for name, job in jobs.items()
    }
    speed, memory = next(iter(figures.values()))
    print(f"{'':28}tokens/s a rank  peak GB  first's speed  first's memory")
    for name, (own_speed, own_memory) in figures.items():
        ratios = f"{speed / own_speed:14.2f}x{memory / own_memory:16.0%}"
        print(f"{name:28}{own_speed:15,.0f}{own_memory:9.2f}{ratios}")


def balance(options: argparse.Namespace, folder: Path) -> None:
    """On the bytes of Python's own library, because random tokens are balanced by themselves."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:60]
    texts = (path.read_text("utf-8", "replace") for path in sources)
    corpus = folder / "python.jsonl"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    job: dict[str, Any] = {"preset": "shakespeare-moe", "train_data": corpus, **ROUTING}
    job |= {"num_layers": 2, "moe_ffn_hidden_size": 64, "train_iters": options.balance_steps}
    job |= {"micro_batch_size": 32, "global_batch_size": 32, "lr_warmup_iters": 10}
    job |= {"log_interval": 1, "eval_iters": 0, "data_cache_path": folder / "cache"}

    def last_lines(name: str) -> list[dict[str, Any]]:
        return runs.train(runs.flags(**job | BALANCING[name]), folder / name, threads=1)[-20:]

    print("The busiest expert's load over the mean, in the worst layer, in the last 20 steps")
    print(f"{'balancing':18}{'loss':>6}  in one step  in those steps together  idle experts")
    with ThreadPoolExecutor() as pool:
        for name, lines in zip(BALANCING, pool.map(last_lines, BALANCING), strict=True):
            loss, busiest, idle = (
                statistics.mean(line[key] for line in lines)
                for key in ("loss", "max_expert_load", "idle_experts")
            )
            logged = (line.get("expert_load_percent") for line in lines)
            together = np.mean([[*each.values()] for each in logged if each], axis=0).max() / 100
            print(f"{name:18}{loss:6.3f}{busiest:13.2f}{together:25.2f}{idle:14.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("part", choices=("trainer", "dense", "scaling", "balance"))
    parser.add_argument("--model", choices=runs.SIZES, default="20m", help="the dense equivalent")
    parser.add_argument("--seq-length", type=int, default=512)
    parser.add_argument("--micro-batch-size", type=int, default=4)
    parser.add_argument("--accumulation", type=int, default=4)
    parser.add_argument("--steps", type=int, choices=range(2, 100), metavar="N", default=4)
    parser.add_argument("--balance-steps", type=int, default=300)
    parser.add_argument("--precision", choices=PRECISIONS, default=best_precision())
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS[:3], help="mode-experts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.part == "balance":
            return balance(options, folder)
        if options.part == "scaling":
            jobs = {f"expert size {n}": our_job(options, folder / str(n), n) for n in (2, 1)}
        else:
            jobs = {"megatron_lite": our_job(options, folder / "experts")}
        if options.part == "dense":
            jobs["dense"] = our_job(options, folder / "dense", dense=True)
        for peer in options.peers if options.part == "trainer" else ():
            jobs[f"Trainer {peer}"] = peer_job(options, folder, peer)
        compare(options, jobs)


if __name__ == "__main__":
    main()
