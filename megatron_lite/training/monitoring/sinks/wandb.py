"""Weights & Biases, under Megatron-DeepSpeed's keys."""

import os
from pathlib import Path

from megatron_lite.config.options import flatten
from megatron_lite.config.train import TrainConfig
from megatron_lite.training.monitoring.sinks.entry import Entry, Sink

KEYS = {
    "loss": ("loss/lm loss", "lm-loss-training/lm loss"),
    "loss_avg": ("loss/lm loss_avg",),
    "grad_norm": ("loss/grad_norm", "training/grad-norm"),
    "loss_scale": ("loss/loss_scale",),
    "params_norm": ("loss/params_norm", "training/params-norm"),
    "exp_avg_norm": ("optimizer/momentum_l2",),
    "exp_avg_sq_norm": ("optimizer/variance_l2",),
    "lr": ("learning-rate/learning-rate",),
    "batch_size": ("training/batch_size",),
    "examples": ("training/examples",),
    "skipped_steps": ("training/skiped_iterations",),  # Megatron's spelling
    "nan_steps": ("training/nan_iterations",),
    "seconds_per_step": ("training/iteration_time", "throughput/iteration-time"),
    "samples_per_second": ("throughput/samples_per_sec",),
    "tokens_per_second": ("throughput/tokens_per_sec",),
    "tokens_per_second_per_rank": ("throughput/tokens_per_gpu_per_sec",),
    "tflops": ("throughput/tflops-lm",),
    "mfu": ("throughput/mfu",),
    "peak_memory_gb": ("memory/peak_gb",),
    "seconds": ("timers",),
    "slowest_rank": ("timers/slowest_rank",),
    "valid_loss": ("val/lm loss",),
    "valid_ppl": ("val/ppl_lm loss",),
    "valid_loss_by_corpus": ("val/by_corpus",),
    "test_loss": ("test/lm loss",),
    "test_ppl": ("test/ppl_lm loss",),
    "test_loss_by_corpus": ("test/by_corpus",),
}


class WandbSink(Sink):
    def __init__(self, config: TrainConfig, run_id: str) -> None:
        import wandb

        options, save = config.logging, config.checkpoint.save
        folder = options.wandb_save_dir or os.environ.get("WANDB_DIR") or save or "."
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._run = wandb.init(
            project=options.wandb_project,
            entity=options.wandb_entity,
            name=options.wandb_exp_name or (Path(save).resolve().name if save else None),
            id=os.environ.get("WANDB_RUN_ID", run_id),
            resume="allow",
            dir=folder,
            config=flatten(config),
            # Its capture of stdout would break the progress bar.
            settings=wandb.Settings(console="off", quiet=True),
        )
        # W&B's own step may never go back, as ours does on a resume.
        self._run.define_metric("*", step_metric="iteration")

    def write(self, entry: Entry) -> None:
        if entry.kind == "tick":
            return
        row: dict[str, float] = {
            "training/consumed_samples": entry.consumed_samples,
            "training/consumed_tokens": entry.consumed_tokens,
            "lm-loss-training/consumed_train_tokens": entry.consumed_tokens,
        }
        for key, value in entry.numbers().items():
            head, slash, rest = key.partition("/")
            row |= {name + slash + rest: value for name in KEYS.get(head, ())}
        for key, value in entry.extras.items():
            row |= dict.fromkeys(KEYS.get(key, (key,)), value)
        groups = {key.partition("/")[0] for key in row if "/" in key}
        axes = ["iteration", *(f"{group}/iteration" for group in sorted(groups))]
        self._run.log(row | dict.fromkeys(axes, entry.iteration))

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
