"""The learning rate over time."""

from dataclasses import dataclass

from megatron_lite.config.options import option


@dataclass(frozen=True)
class ScheduleConfig:
    """Learning rate."""

    lr: float | None = option(None, "Peak learning rate.", minimum=0)
    min_lr: float = option(0.0, "Learning rate at the end of the decay.", minimum=0)
    lr_decay_style: str = option("linear", "Shape of the decay.")
    lr_warmup_iters: int = option(0, "Warm-up length in steps.", minimum=0)
    override_opt_param_scheduler: bool = option(False, "On resume, these flags win.")
    use_checkpoint_opt_param_scheduler: bool = option(False, "On resume, the saved schedule wins.")
