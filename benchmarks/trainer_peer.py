"""transformers' Trainer on a benchmark's model, which the benchmark runs in a process."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from runs import SIZES, VOCAB_SIZES, random_corpus
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    LlamaConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from megatron_lite.data.indexed.file import IndexedFile

ON_CPU = not torch.accelerator.is_available()


def peak_memory_gb() -> float:
    """As megatron_lite reads its own, but without DeepSpeed, whose import would count."""
    if not ON_CPU:
        torch.accelerator.synchronize()
        return torch.accelerator.max_memory_allocated() / 2**30
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20


class StepLog(TrainerCallback):
    def __init__(self, path: Path) -> None:
        self.path, self.last = path, time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        line = {"peak_memory_gb": peak_memory_gb()}  # which waits for the device
        before, self.last = self.last, time.perf_counter()
        with self.path.open("a") as log:
            print(json.dumps(line | {"seconds_per_step": self.last - before}), file=log)


def rows(job: dict) -> list[dict[str, torch.Tensor]]:
    length = job["seq_length"]
    count = job["steps"] * job["accumulation"] * job["micro_batch_size"]
    corpus = IndexedFile(random_corpus(Path(job["log"]).parent, job["model"]))
    tokens = corpus.tokens(0, count * length).astype("int64")
    found = []
    for ids in torch.from_numpy(tokens).view(count, length):
        row = {"input_ids": ids, "labels": ids}
        if job["documents"] == "apart":  # transformers does that where positions start again.
            places = torch.arange(length)
            starts = torch.where((ids == VOCAB_SIZES[job["model"]] - 1).roll(1), places, 0)
            row["position_ids"] = places - starts.cummax(0).values
        found.append(row)
    return found


def main(job: dict) -> None:
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # or Trainer would wrap its one rank in DDP
        os.environ.pop(name, None)
    log = Path(job["log"])
    layers, width, inner, heads, kv_heads = SIZES[job["model"]].values()
    config = LlamaConfig(
        vocab_size=VOCAB_SIZES[job["model"]],
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=job.get("layers", layers),
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=job["seq_length"],
        tie_word_embeddings=False,
        use_cache=False,
    )
    if "config" in job:  # another model than the Llama
        config = AutoConfig.for_model(**job["config"])
    arguments = TrainingArguments(
        output_dir=str(log.with_suffix("")),
        per_device_train_batch_size=job["micro_batch_size"],
        gradient_accumulation_steps=job["accumulation"],
        max_steps=job["steps"],
        learning_rate=3e-4,
        optim="adamw_torch_fused",
        bf16=job["precision"] == "bf16",
        torch_compile=job["mode"] == "compiled",
        use_cpu=ON_CPU,
        save_strategy="no",
        report_to="none",
    )
    with torch.device("cpu" if ON_CPU else torch.accelerator.current_accelerator()):
        model = AutoModelForCausalLM.from_config(config)
    Trainer(model, arguments, train_dataset=rows(job), callbacks=[StepLog(log)]).train()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
