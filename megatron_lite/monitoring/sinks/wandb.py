"""Weights & Biases, under Megatron-DeepSpeed's keys."""

import json
import logging
import math
import os
from pathlib import Path

from megatron_lite.config.train import TrainConfig
from megatron_lite.formats.launches_file import rollbacks
from megatron_lite.formats.metrics_file import FORMAT_VERSION, read_metrics
from megatron_lite.monitoring.sinks.append import AppendFile
from megatron_lite.monitoring.sinks.entry import DIAGNOSTIC_NAMES, LogEntry, Sink, printable_options
from megatron_lite.runtime.atomic import write_text
from megatron_lite.runtime.errors import printable

logger = logging.getLogger(__name__)

SENT_FILE = "wandb_sent.jsonl"
SAME_LOSS = 1e-3  # relative; another layout, or a GPU's kernels, move a loss by less
KEYS: dict[str, str | tuple[str, ...]] = {
    "loss": ("loss/lm loss", "lm-loss-training/lm loss"),
    "loss_avg": "loss/lm loss_avg",
    "loss_by_corpus": "loss/by_corpus",
    "grad_norm": ("loss/grad_norm", "training/grad-norm"),
    "loss_scale": "loss/loss_scale",
    "params_norm": ("loss/params_norm", "training/params-norm"),
    "exp_avg_norm": "optimizer/momentum_l2",
    "exp_avg_sq_norm": "optimizer/variance_l2",
    "lr": "learning-rate/learning-rate",
    "batch_size": "training/batch_size",
    "examples": "training/examples",
    "skipped_steps": "training/skiped_iterations",  # Megatron's spelling
    "nan_steps": "training/nan_iterations",
    "seconds_per_step": ("training/iteration_time", "throughput/iteration-time"),
    "samples_per_second": "throughput/samples_per_sec",
    "tokens_per_second": "throughput/tokens_per_sec",
    "tokens_per_second_per_rank": "throughput/tokens_per_gpu_per_sec",
    "tflops": "throughput/tflops-lm",
    "mfu": "throughput/mfu",
    "peak_memory_gb": "memory/peak_gb",
    "max_expert_load": "experts/max_load",
    "idle_experts": "experts/idle",
    "max_expert_load_by_layer": "experts-max-load-by-layer",
    "idle_experts_by_layer": "experts-idle-by-layer",
    **DIAGNOSTIC_NAMES,
    "seconds": "timers",
    "slowest_rank": "timers/slowest_rank",
    "slowest_rank_margin": "timers/slowest_rank_margin",
    "valid_loss": "val/lm loss",
    "valid_ppl": "val/ppl_lm loss",
    "valid_loss_by_corpus": "val/by_corpus",
    "valid_bits_per_byte": "val/bits_per_byte",
    "tasks": "tasks",
    "test_bits_per_byte": "test/bits_per_byte",
    "test_loss": "test/lm loss",
    "test_ppl": "test/ppl_lm loss",
    "test_loss_by_corpus": "test/by_corpus",
}


class WandbSink(Sink):
    def __init__(self, config: TrainConfig, run_id: str, start_iteration: int) -> None:
        import wandb

        options, save = config.logging, config.checkpoint.save
        folder = options.wandb_save_dir or os.environ.get("WANDB_DIR") or save or "."
        Path(folder).mkdir(parents=True, exist_ok=True)
        if save and (earlier := rollbacks(Path(save))):  # W&B cannot take the later points back.
            run_id += f"-rollback{earlier[-1]['number']}"
        run_id = os.environ.get("WANDB_RUN_ID", run_id)
        self._run = wandb.init(
            project=options.wandb_project,
            entity=options.wandb_entity,
            name=options.wandb_exp_name or (printable(Path(save).resolve().name) if save else None),
            id=run_id,
            resume="allow",
            dir=folder,
            config=printable_options(config),
            # Its capture of stdout would break the progress bar.
            settings=wandb.Settings(console="off", quiet=True),
        )
        # W&B's own step may never go back, as ours does on a resume.
        self._run.define_metric("*", step_metric="iteration")
        address = f"{options.wandb_entity or ''}/{options.wandb_project}/{run_id}"
        self._sent = SentPoints(Path(save, SENT_FILE), address, start_iteration) if save else None

    def write(self, entry: LogEntry) -> None:
        if entry.kind == "tick" or (self._sent and self._sent.has(entry)):
            return
        row: dict[str, float] = {
            "training/consumed_samples": entry.consumed_samples,
            "training/consumed_tokens": entry.consumed_tokens,
            "lm-loss-training/consumed_train_tokens": entry.consumed_tokens,
            **entry.named(KEYS),
        }
        groups = {key.partition("/")[0] for key in row if "/" in key}
        axes = ["iteration", *(f"{group}/iteration" for group in sorted(groups))]
        self._run.log(row | dict.fromkeys(axes, entry.iteration))
        if self._sent:
            self._sent.add(entry)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
        if self._sent:
            self._sent.close()


class SentPoints:
    """What earlier launches gave W&B, which cannot take back the steps after a checkpoint."""

    def __init__(self, path: Path, address: str, start_iteration: int) -> None:
        self._address = address
        rows = [row for row, _ in read_metrics(path)] if path.exists() else []
        self._losses = {
            (row["iteration"], row.get("kind")): row.get("loss")
            for row in rows
            if row.get("run") == address and row["iteration"] >= start_iteration
        }
        write_text(path, "".join(json.dumps(row) + "\n" for row in rows))  # without a torn line
        self._file = AppendFile(path, path.stat().st_size)

    def has(self, entry: LogEntry) -> bool:
        """Judged by the loss: a run that takes another course must not hide behind the old one."""
        place = (entry.iteration, entry.kind)
        if place not in self._losses:
            return False
        old, new = self._losses[place], _loss_of(entry)
        if old is None and new is None:  # Nothing to judge by.
            return False
        if old is not None and new is not None and math.isclose(old, new, rel_tol=SAME_LOSS):
            return True
        logger.info(
            "From step %d the losses differ from an earlier launch's, and W&B shows both.",
            entry.iteration,
        )
        self._losses.clear()
        return False

    def add(self, entry: LogEntry) -> None:
        row = {
            "iteration": entry.iteration,
            "kind": entry.kind,
            "loss": _loss_of(entry),
            "run": self._address,
            "format_version": FORMAT_VERSION,
        }
        self._file.append(json.dumps(row).encode() + b"\n")

    def close(self) -> None:
        self._file.close()


def _loss_of(entry: LogEntry) -> float | None:
    key = "loss" if entry.kind == "step" else f"{entry.kind}_loss"
    loss = entry.extras.get(key, entry.values.get(key))
    return loss if loss is not None and math.isfinite(loss) else None
