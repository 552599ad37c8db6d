"""Fine-tuning on GSM8K against TRL's SFTTrainer, with and without its recomputation.

    python benchmarks/finetune.py gsm8k-train.jsonl

Each trainer makes one pass over the same --steps x --batch examples, in a process of its own, with
the loss on the answers only. TRL by default pads --batch examples to the longest, and recomputes
activations in the backward pass, which megatron_lite does not. The packed runs take one row a step,
as long as --batch examples are on average. Times are of the training steps; loading and tokenizing
are left out for all.
"""

import argparse
import itertools
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

LEARNING_RATE = 2e-5  # TRL's default
TRL_MODES = ("TRL", "TRL, packed", "TRL, no recomputation", "TRL, packed, no recomputation")


def chat_of(row: dict) -> tuple[list[dict], list[dict]]:
    asked = {"role": "user", "content": row["question"]}
    return [asked], [{"role": "assistant", "content": row["answer"]}]


def train_with_trl(flags: argparse.Namespace, rows: list[dict], folder: Path) -> None:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    times = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    packed = {"packing": True, "max_length": flags.row, "per_device_train_batch_size": 1}
    config = SFTConfig(
        output_dir=str(folder / "trl"),
        num_train_epochs=1,
        bf16=flags.precision == "bf16",
        use_cpu=not torch.accelerator.is_available(),
        model_init_kwargs={"dtype": torch.float32},
        completion_only_loss=True,
        save_strategy="no",
        report_to="none",
        gradient_checkpointing="no recomputation" not in flags.child,
        **(packed if "packed" in flags.child else {"per_device_train_batch_size": flags.batch}),
    )
    pairs = [dict(zip(("prompt", "completion"), chat_of(row), strict=True)) for row in rows]
    data = Dataset.from_list(pairs)
    result = SFTTrainer(flags.model, config, train_dataset=data, callbacks=[Clock()]).train()
    facts = {"seconds": times[-1] - times[0], "steps": result.global_step}
    (folder / "trl.json").write_text(json.dumps(facts | {"loss": result.training_loss}))


def run(command: list, folder: Path) -> float:
    """The process's peak resident memory in GB."""
    with (folder / "log").open("w") as log:
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=subprocess.STDOUT)
        peak = 0
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.2)
    if process.returncode:
        sys.exit((folder / "log").read_text())
    return peak / 2**30


def run_ours(flags: argparse.Namespace, rows: list[dict], folder: Path) -> dict:
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {
        "hf-model": flags.model,
        "train-data": folder / "rows.jsonl",
        "data-cache-path": folder / "cache",
        "split": "100,0,0",
        "eval-iters": 0,
        "seq-length": flags.row,
        "micro-batch-size": 1,
        "epochs": 1,
        "lr": LEARNING_RATE,
        "weight-decay": 0,
        "log-interval": 1,
        "save": folder / "run",
    }
    switches = ["--no-save-optim", "--no-export-hf", *["--bf16"] * (flags.precision == "bf16")]
    words = [f"--{name}={value}" for name, value in options.items()]
    memory = run([sys.executable, "-m", "megatron_lite", "train", *words, *switches], folder)
    lines = (folder / "run/metrics.jsonl").read_text().splitlines()
    steps = [line for line in map(json.loads, lines) if "loss" in line]
    assert sum(step["examples"] for step in steps) == len(rows)
    return {
        "seconds": sum(step["seconds_per_step"] for step in steps),
        "steps": len(steps),
        "loss": sum(step["loss"] for step in steps) / len(steps),
        "memory": memory,
    }


def row_length(flags: argparse.Namespace, rows: list[dict]) -> int:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    chats = [[*prompt, *answer] for prompt, answer in map(chat_of, rows)]
    lengths = list(map(len, tokenizer.apply_chat_template(chats)["input_ids"]))
    # With a little slack, or what is left over from each row would make one more step.
    return max(*lengths, math.ceil(1.04 * sum(lengths) / flags.steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("gsm8k", type=Path, help="JSON Lines with question and answer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=8, help="examples in a step; TRL's default")
    parser.add_argument("--child", choices=TRL_MODES, help=argparse.SUPPRESS)
    parser.add_argument("--row", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    with flags.gsm8k.open() as lines:
        rows = list(map(json.loads, itertools.islice(lines, flags.steps * flags.batch)))
    if flags.child:
        train_with_trl(flags, rows, flags.folder)
        return

    flags.row = row_length(flags, rows)
    print(f"{flags.model}, {flags.precision}, {len(rows)} examples, rows of {flags.row} tokens")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        results = {"megatron_lite": run_ours(flags, rows, folder)}
        for mode in TRL_MODES:
            own = ["--child", mode, "--row", flags.row, "--folder", folder]
            memory = run([sys.executable, __file__, *sys.argv[1:], *own], folder)
            results[mode] = json.loads((folder / "trl.json").read_text()) | {"memory": memory}

    print(f"{'':30}{'examples/s':>11}{'x TRL':>7}{'steps':>7}{'mean loss':>11}{'host GB':>9}")
    for name, result in results.items():
        speed, ratio = len(rows) / result["seconds"], results["TRL"]["seconds"] / result["seconds"]
        print(
            f"{name:30}{speed:11.3f}{ratio:7.2f}{result['steps']:7}{result['loss']:11.3f}"
            f"{result['memory']:9.1f}"
        )
    fastest = min(TRL_MODES, key=lambda mode: results[mode]["seconds"])
    ratio = results[fastest]["seconds"] / results["megatron_lite"]["seconds"]
    print(f"{ratio:.2f}x the speed of TRL at its fastest ({fastest})")


if __name__ == "__main__":
    main()
