"""What a run reports, and where."""

from dataclasses import dataclass

from megatron_lite.config.options import option


@dataclass(frozen=True)
class LoggingConfig:
    """Logging."""

    log_interval: int = option(100, "Steps between lines of the log and metrics.jsonl.", minimum=1)
    tensorboard_dir: str | None = option(
        None, "Where TensorBoard events go. Default: <save>/tensorboard."
    )
    tensorboard_log_interval: int = option(
        1, "Steps between TensorBoard's points, besides the logged steps.", minimum=1
    )
    wandb_project: str | None = option(None, "Log to this Weights & Biases project.")
    wandb_exp_name: str | None = option(None, "The W&B run's name. Default: that of --save.")
    wandb_entity: str | None = option(None, "The W&B team or user.")
    wandb_save_dir: str | None = option(None, "Where W&B keeps its files. Default: --save.")
    log_params_norm: bool = option(False, "Log the norm of the weights.")
    log_optimizer_states_to_tensorboard: bool = option(False, "Log norms of the optimizer's state.")
    log_layer_stats: int = option(
        0,
        "Every this many steps, log each layer's gradient norm, update-to-weight ratio, activation "
        "RMS and largest attention logit; 0 is never.",
        minimum=0,
    )
    log_max_attention_logit: bool = option(False, "Add those statistics to every logged line.")
    callbacks: tuple[str, ...] = option((), "Which of your own CALLBACKS to run.", repeatable=True)
    log_straggler: bool = option(False, "Log every rank's times, besides the slowest rank.")
    peak_tflops: float | None = option(
        None, "One device's peak TFLOP/s, for MFU. Default: that of a known GPU.", minimum=1e-6
    )
    trace_dir: str | None = option(None, "Write a Perfetto trace per rank here.")
    profile_steps: tuple[int, ...] = option(
        (), "FIRST LAST: run the torch profiler over these steps, into --trace-dir.", minimum=1
    )
    profile: bool = option(False, "Mark some steps for `nsys --capture-range=cudaProfilerApi`.")
    profile_step_start: int = option(10, "--profile begins after this step.", minimum=0)
    profile_step_end: int = option(12, "--profile ends after this step.", minimum=1)
    use_pytorch_profiler: bool = option(False, "Make --profile run the torch profiler instead.")
    profile_ranks: tuple[int, ...] = option(
        (), "Ranks to profile. Default: all for --profile, and 0 for --profile-steps.", minimum=0
    )

    def wants_layer_stats(self, iteration: int) -> bool:
        intervals = (self.log_layer_stats, self.log_interval * self.log_max_attention_logit)
        return any(interval and iteration % interval == 0 for interval in intervals)
