"""A small Qwen3.5 at sequence length 4,096: tokens a second and peak memory beside Trainer.

    python benchmarks/hybrid.py
    python benchmarks/hybrid.py --peers eager compiled  # compiling Trainer's loop takes long

Three Gated DeltaNet layers precede each layer of gated attention. Both sides build the model from
one transformers config, and train it with fused AdamW. The first step is not timed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import runs
from trainer import HERE, MODES, PRECISIONS, best_precision
from transformers import AutoConfig
from turns import Job, take_turns, training_job

from megatron_lite.config.options import flatten
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families.registry import read_config

SIZES = {"small": (512, "56m"), "tiny": (32, "tiny")}  # the width, and the corpus


def qwen(size: str, length: int) -> dict:
    width, corpus = SIZES[size]
    return {
        "model_type": "qwen3_5_text",
        "vocab_size": runs.VOCAB_SIZES[corpus],
        "max_position_embeddings": length,
        "num_hidden_layers": 4,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": width // 4,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": width // 8,
        "linear_value_head_dim": width // 8,
        "tie_word_embeddings": True,
        "use_cache": False,
    }


def our_job(options: argparse.Namespace, folder: Path, config: dict) -> Job:
    model = flatten(read_config(AutoConfig.for_model(**config).to_dict(), "the benchmark"))
    defaults = flatten(ModelConfig(**runs.LLAMA))
    del model["vocab_size"]  # The tokenizer gives it.
    arguments = runs.timed_llama(
        folder,
        SIZES[options.model][1],
        **{name: value for name, value in model.items() if value not in (None, defaults[name])},
        seq_length=options.seq_length,
        micro_batch_size=1,
        train_iters=options.steps,
        bf16=options.precision == "bf16",
        compile=options.mode == "compiled",
        no_save_optim=True,
    )
    return training_job(arguments, folder / "run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", choices=SIZES, default="small")
    parser.add_argument("--seq-length", type=int, default=4096)
    parser.add_argument("--steps", type=int, choices=range(2, 100), metavar="N", default=4)
    parser.add_argument("--precision", choices=PRECISIONS, default=best_precision())
    parser.add_argument("--mode", choices=MODES, default="compiled", help="ours")
    parser.add_argument("--peers", nargs="*", choices=MODES, default=["eager"], help="Trainer's")
    options = parser.parse_args()
    config = qwen(options.model, options.seq_length)
    with tempfile.TemporaryDirectory() as name:
        jobs = {"megatron_lite": our_job(options, Path(name), config)}
        for mode in options.peers:
            log = Path(name) / f"{mode}.jsonl"
            job = vars(options) | {"log": str(log), "mode": mode, "config": config}
            job["model"] = SIZES[options.model][1]
            job |= {"micro_batch_size": 1, "accumulation": 1, "documents": "joined"}
            command = [sys.executable, HERE / "trainer_peer.py", json.dumps(job)]
            jobs[f"Trainer {mode}"] = Job(command, log)
        take_turns(list(jobs.values()), options.steps)
        figures = {
            n: (j.steady_seconds(), j.lines()[-1]["peak_memory_gb"]) for n, j in jobs.items()
        }
    print(f"{'':18}tokens/s  peak GB  our speed  our memory")
    our_seconds, our_memory = figures["megatron_lite"]
    for side, (seconds, memory) in figures.items():
        print(
            f"{side:16}{options.seq_length / seconds:10,.0f}{memory:9.2f}"
            f"{seconds / our_seconds:10.2f}x{our_memory / memory:12.0%}"
        )


if __name__ == "__main__":
    main()
