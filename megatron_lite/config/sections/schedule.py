"""The learning rate over time."""

from dataclasses import dataclass
from typing import Literal

from megatron_lite.config.options import option

DecayStyle = Literal[
    "constant",
    "linear",
    "cosine",
    "inverse-square-root",
    "WSD",
    "infinite-cosine",
    "infinite-inv-square-root",
]
CooldownStyle = Literal["exponential", "linear", "cosine", "minus_sqrt"]


@dataclass(frozen=True)
class ScheduleConfig:
    """Learning rate."""

    lr: float | None = option(None, "Peak learning rate.", minimum=0)
    min_lr: float = option(0.0, "Learning rate at the end of the decay.", minimum=0)
    decoupled_lr: float | None = option(
        None, "Peak rate of the word embedding and the output layer. Default: --lr.", minimum=0
    )
    decoupled_min_lr: float | None = option(None, "Their last rate. Default: --min-lr.", minimum=0)
    lr_decay_style: DecayStyle = option("linear", "Shape of the decay.")
    lr_decay_iters: int | None = option(
        None, "Step at which the decay ends. Default: the run's last.", minimum=1
    )
    lr_decay_samples: int | None = option(None, "The same in samples.", minimum=1)
    lr_decay_tokens: int | None = option(None, "The same in tokens.", minimum=1)
    lr_warmup_iters: int = option(0, "Warm-up length in steps.", minimum=0)
    lr_warmup_samples: int = option(0, "The same in samples.", minimum=0)
    lr_warmup_tokens: int = option(0, "The same in tokens.", minimum=0)
    lr_warmup_fraction: float | None = option(
        None, "The same as a share of the decay's length.", minimum=0, maximum=1
    )
    lr_warmup_init: float = option(0.0, "Rate that the warm-up starts from.", minimum=0)

    lr_wsd_decay_iters: int | None = option(None, "WSD: steps of the closing decay.", minimum=1)
    lr_wsd_decay_samples: int | None = option(None, "WSD: the same in samples.", minimum=1)
    lr_wsd_decay_style: CooldownStyle = option("exponential", "WSD: its shape.")
    lr_constant_plus_cooldown: bool = option(False, "constant: end with a fall to --min-lr.")
    lr_constant_plus_cooldown_frac: float = option(
        0.05, "constant: that fall's share of the length.", minimum=0, maximum=1
    )
    constant_lr: float = option(1.1e-4, "infinite-*: rate of the plateau.", minimum=0)
    lr_cooldown_fraction: float = option(
        0.65, "infinite-*: share of the length spent falling to it.", minimum=0, maximum=1
    )
    lr_cooldown_tokens: int | None = option(None, "infinite-*: the same in tokens.", minimum=1)
    lr_constant_fraction: float = option(
        0.001, "infinite-*: share of the length spent on it.", minimum=0, maximum=1
    )
    lr_constant_tokens: int | None = option(None, "infinite-*: the same in tokens.", minimum=0)

    cooldown_iters: int | None = option(
        None, "Over the run's last N steps, fall from wherever the schedule stands.", minimum=1
    )
    cooldown_lr: float = option(0.0, "Rate at the end of --cooldown-iters.", minimum=0)
    cooldown_style: CooldownStyle = option("minus_sqrt", "Shape of --cooldown-iters.")
    override_opt_param_scheduler: bool = option(False, "On resume, these flags win.")
    use_checkpoint_opt_param_scheduler: bool = option(False, "On resume, the saved schedule wins.")
