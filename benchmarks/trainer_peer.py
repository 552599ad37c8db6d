"""transformers' Trainer on the benchmark Llama. benchmarks/trainer.py runs it in a process."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from runs import SIZES, VOCAB_SIZE
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from megatron_lite.data.indexed import IndexedFile

ON_CPU = not torch.accelerator.is_available()


class OutOfTime(Exception):
    pass


class Clock(TrainerCallback):
    """The time at the start, and at the end of each micro-batch."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.times: list[float] = []

    def tick(self, *_: object, **__: object) -> None:
        if not ON_CPU:
            torch.accelerator.synchronize()
        self.times.append(time.perf_counter())
        if self.times[-1] - self.times[0] > self.limit:
            raise OutOfTime

    def on_train_begin(self, *_: object, model: Any, optimizer: Any, **__: object) -> None:
        """Gradients and Adam's state exist from the start, as they do at any later step's peak.
        So a run that is cut short still shows its memory."""
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        self.tick()

    on_substep_end = on_step_end = tick


def rows(job: dict) -> list[dict[str, torch.Tensor]]:
    length = job["seq_length"]
    count = job["steps"] * job["accumulation"] * job["micro_batch_size"]
    tokens = IndexedFile(Path(job["folder"], "corpus")).tokens(0, count * length).astype("int64")
    found = []
    for ids in torch.from_numpy(tokens).view(count, length):
        row = {"input_ids": ids, "labels": ids}
        if job["packed"]:  # transformers keeps documents apart where the positions start again.
            places = torch.arange(length)
            starts = torch.where((ids == VOCAB_SIZE - 1).roll(1), places, 0)
            row["position_ids"] = places - starts.cummax(0).values
        found.append(row)
    return found


def peak_memory_gb() -> float:
    if not ON_CPU:
        return torch.accelerator.max_memory_allocated() / 2**30
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20


def main(job: dict) -> None:
    layers, width, inner, heads, kv_heads = SIZES[job["model"]].values()
    config = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=job["seq_length"],
        tie_word_embeddings=False,
        use_cache=False,
    )
    arguments = TrainingArguments(
        output_dir=f"{job['folder']}/trainer",
        per_device_train_batch_size=job["micro_batch_size"],
        gradient_accumulation_steps=job["accumulation"],
        max_steps=job["steps"],
        learning_rate=3e-4,
        optim="adamw_torch_fused",
        bf16=job["precision"] == "bf16",
        torch_compile=job["compiled"],
        use_cpu=ON_CPU,
        save_strategy="no",
        report_to="none",
    )
    clock, note = Clock(job["peer_seconds"]), ""
    try:
        Trainer(
            LlamaForCausalLM(config), arguments, train_dataset=rows(job), callbacks=[clock]
        ).train()
        timed = clock.times[job["accumulation"] :]
    except OutOfTime:
        done = len(clock.times) - 1
        timed = clock.times[1:] if done > 1 else clock.times
        note = f"stopped after {done} micro-batches" + (", warm-up included" if done == 1 else "")
    tokens = (len(timed) - 1) * job["micro_batch_size"] * job["seq_length"]
    result = [tokens / (timed[-1] - timed[0]), peak_memory_gb(), note]
    Path(job["folder"], "peer.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
