"""What a run reports, and where."""

from dataclasses import dataclass

from megatron_lite.config.options import option


@dataclass(frozen=True)
class LoggingConfig:
    """Logging."""

    log_interval: int = option(100, "Steps between lines of the log and metrics.jsonl.", minimum=1)
    tensorboard_dir: str | None = option(None, "Write TensorBoard events here.")
    log_params_norm: bool = option(False, "Log the norm of the weights.")
    log_optimizer_states_to_tensorboard: bool = option(False, "Log norms of the optimizer's state.")
    trace_dir: str | None = option(None, "Write a Perfetto trace per rank here.")
