"""The learning rate as a function of the samples trained on, and what a resume does to it."""

import dataclasses
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron_lite.config.sections.batch import BatchConfig
from megatron_lite.config.sections.schedule import ScheduleConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.runtime.errors import UserError

logger = logging.getLogger(__name__)

# Each falls from 1 to 0 as its argument goes from 0 to 1.
DECAY_STYLES: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "exponential": lambda x: 2 * 0.5**x - 1,
    "minus_sqrt": lambda x: 1 - math.sqrt(x),
    "inv-square-root": lambda x: 1 - (1 / math.sqrt(1 + 10 * x) - 1) / (1 / math.sqrt(11) - 1),
}


def _fall(shape: str, high: float, low: float, done: float) -> float:
    return low + (high - low) * DECAY_STYLES[shape](min(max(done, 0.0), 1.0))


def _setting(flags: str, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"flags": flags})


@dataclass(frozen=True)
class Curve:
    """What a checkpoint stores. Lengths count samples; the first five names are Megatron's."""

    max_lr: float = _setting("--lr")
    min_lr: float = _setting("--min-lr")
    lr_warmup_steps: float = _setting("--lr-warmup-*, in samples")
    lr_decay_steps: float = _setting("--lr-decay-iters or else the run's length, in samples")
    lr_decay_style: str = _setting("--lr-decay-style")
    init_lr: float = _setting("--lr-warmup-init")
    warmup_by_tokens: bool = _setting("whether --lr-warmup-tokens is given")
    decay_by_tokens: bool = _setting("whether --lr-decay-tokens is given")
    closing_samples: float = _setting("--lr-wsd-decay-* or --lr-constant-plus-cooldown", 0)
    closing_shape: str = _setting("--lr-wsd-decay-style", "")
    plateau_lr: float = _setting("--constant-lr", 0.0)
    descent_samples: float = _setting("--lr-cooldown-fraction, in samples", 0)
    plateau_samples: float = _setting("--lr-constant-fraction, in samples", 0)
    cooldown_start: float = _setting("the first sample of --cooldown-iters", 0)
    cooldown_samples: float = _setting("--cooldown-iters, in samples", 0)
    cooldown_lr: float = _setting("--cooldown-lr", 0.0)
    cooldown_shape: str = _setting("--cooldown-style", "")
    decoupled_lr: float | None = _setting("--decoupled-lr")
    decoupled_min_lr: float | None = _setting("--decoupled-min-lr")
    # The schedule's clock leaves out skipped steps, and --no-load-optim restarts it.
    cooldown_lag: int = _setting("samples before the cool-down that the schedule left out", 0)
    restart: int = _setting("samples before --no-load-optim restarted the schedule", 0)

    @property
    def is_endless(self) -> bool:
        return self.lr_decay_style == "constant" and not self.closing_samples

    def decayed(self, position: float, warmup: float) -> float:
        """The rate at a position after the warm-up."""
        style, end = self.lr_decay_style, self.lr_decay_steps
        if self.is_endless:
            return self.max_lr
        if position > end:
            return self.min_lr
        if style in ("constant", "WSD"):
            done = (position - end + self.closing_samples) / self.closing_samples
            return _fall(self.closing_shape, self.max_lr, self.min_lr, done)
        if style == "inverse-square-root":
            return max(self.min_lr, self.max_lr * math.sqrt(max(warmup, 1) / max(position, 1)))
        if style.startswith("infinite-"):
            return self._infinite(position - warmup, end - warmup)
        return _fall(style, self.max_lr, self.min_lr, (position - warmup) / (end - warmup))

    def _infinite(self, position: float, end: float) -> float:
        plateau_end = self.descent_samples + self.plateau_samples
        if position <= plateau_end:
            shape = self.lr_decay_style.removeprefix("infinite-")
            return _fall(shape, self.max_lr, self.plateau_lr, position / self.descent_samples)
        done = (position - plateau_end) / (end - plateau_end)
        return self.plateau_lr * (self.min_lr / self.plateau_lr) ** done


@dataclass(frozen=True)
class Schedule:
    curve: Curve
    batch: BatchConfig

    def lr(self, samples: int) -> float:
        """The rate of the update made after this many samples."""
        curve, start = self.curve, self.curve.cooldown_start - self.curve.cooldown_lag
        if curve.cooldown_samples and samples > start:
            high = self._before_cooldown(max(start, 0))
            done = (samples - start) / curve.cooldown_samples
            return _fall(curve.cooldown_shape, high, curve.cooldown_lr, done)
        return self._before_cooldown(samples)

    def decoupled(self) -> "Schedule":
        """That of the word embedding and the output layer: this shape between their own rates."""
        curve, peak, floor = self.curve, self.curve.decoupled_lr, self.curve.decoupled_min_lr
        if peak is None:
            return self
        ratio = peak / curve.max_lr if curve.max_lr else 0.0
        own = dataclasses.replace(
            curve,
            max_lr=peak,
            min_lr=curve.min_lr if floor is None else floor,
            plateau_lr=curve.plateau_lr * ratio,
            cooldown_lr=curve.cooldown_lr * ratio,
        )
        return Schedule(own, self.batch)

    def state(self) -> dict[str, Any]:
        return dataclasses.asdict(self.curve)

    def _before_cooldown(self, samples: float) -> float:
        curve, warmup = self.curve, self.curve.lr_warmup_steps
        position = self._one_step_before(samples) if curve.warmup_by_tokens else samples
        if warmup > 0 and position <= warmup:
            return curve.init_lr + (curve.max_lr - curve.init_lr) * position / warmup
        if not curve.decay_by_tokens:
            return curve.decayed(samples, warmup)
        if not curve.warmup_by_tokens:
            warmup = self._one_step_before(warmup)
        return curve.decayed(self._one_step_before(samples), warmup)

    def _one_step_before(self, samples: float) -> float:
        """Megatron's token count leaves out the latest batch, so its token schedules lag a step."""
        for size in reversed(self.batch.sizes):
            if size <= samples and self.batch.size_at(int(samples) - size) >= size:
                return samples - size
        return 0


def build_schedule(
    config: TrainConfig,
    total_samples: int,
    saved: dict[str, Any] | None,
    position: int = 0,
    consumed_samples: int = 0,
    origin: int = 0,
) -> Schedule:
    """The flags' schedule, or on a resume what they and `saved` agree on.

    `position` is the schedule's own count of samples, which may be behind `consumed_samples`.
    `origin` counts the samples of a recipe's earlier stages, which the schedule leaves out.
    """
    lag = max(consumed_samples - position, 0)
    restart = max(lag - origin, 0) if saved is None else saved.get("restart", 0)
    curve = _from_flags(config, total_samples, origin, restart)
    known = {name: value for name, value in (saved or {}).items() if hasattr(curve, name)}
    stored = dataclasses.replace(curve, **known)
    if saved is not None and not config.schedule.override_opt_param_scheduler:
        if config.schedule.cooldown_iters or (curve.is_endless and stored.is_endless):
            # The run's new length is no reason to stretch the saved curve.
            curve = _from_flags(config, total_samples, origin, restart, stored.lr_decay_steps)
        curve = _reconcile(config.schedule, curve, stored)
    if config.schedule.cooldown_iters:
        is_planned = known.get("cooldown_samples") and stored.cooldown_start == curve.cooldown_start
        curve = dataclasses.replace(curve, cooldown_lag=stored.cooldown_lag if is_planned else lag)
    _check(curve, origin)

    schedule = Schedule(curve, config.batch)
    old, new = Schedule(stored, config.batch).lr(position), schedule.lr(position)
    if saved is not None and not math.isclose(old, new, rel_tol=0.01):
        logger.warning("The new schedule moves the learning rate from %.4g to %.4g.", old, new)
    last = total_samples - lag - config.batch.global_batch_size
    is_after_warmup = last > curve.lr_warmup_steps + config.batch.global_batch_size
    if curve.max_lr and last >= position and is_after_warmup and not schedule.lr(last):
        logger.warning(
            "The learning rate reaches 0 before the run ends, and steps after that learn nothing. "
            "Raise --min-lr or lengthen the decay, on a resume with --override-opt_param-scheduler."
        )
    return schedule


def warmup_fits(config: TrainConfig, samples: int) -> bool:
    curve = _from_flags(config, samples, 0, 0)
    return curve.lr_warmup_steps < curve.lr_decay_steps


def _from_flags(
    config: TrainConfig, total_samples: int, origin: int, restart: int, saved_length: float = 0
) -> Curve:
    flags, batch = config.schedule, config.batch
    size, style = batch.global_batch_size, flags.lr_decay_style

    def samples(iters: int | None = 0, count: int | None = 0, tokens: int | None = 0) -> float:
        return tokens / batch.seq_length if tokens else (iters or 0) * size or count or 0

    # --train-tokens beside another length stops the run without shortening the decay.
    run = samples(batch.train_iters if batch.is_steady_at(0) else 0, batch.train_samples)
    if not (batch.train_iters or batch.epochs):
        run = run or samples(tokens=batch.train_tokens)
    decay = samples(flags.lr_decay_iters, flags.lr_decay_samples, flags.lr_decay_tokens)
    if restart and total_samples > origin + restart:  # The new schedule ends with the run.
        run = total_samples - origin - restart
    decay = decay or saved_length or run or total_samples - origin
    warmup = samples(flags.lr_warmup_iters, flags.lr_warmup_samples, flags.lr_warmup_tokens)
    extra: dict[str, Any] = {}
    if style == "WSD":
        extra["closing_samples"] = samples(flags.lr_wsd_decay_iters, flags.lr_wsd_decay_samples)
        extra["closing_shape"] = flags.lr_wsd_decay_style
    elif flags.lr_constant_plus_cooldown:
        extra["closing_samples"] = max(1, int(decay * flags.lr_constant_plus_cooldown_frac))
        extra["closing_shape"] = "minus_sqrt"
    elif style.startswith("infinite-"):
        descent, plateau = flags.lr_cooldown_tokens, flags.lr_constant_tokens
        extra["plateau_lr"] = flags.constant_lr
        extra["descent_samples"] = samples(tokens=descent) or decay * flags.lr_cooldown_fraction
        extra["plateau_samples"] = (
            decay * flags.lr_constant_fraction if plateau is None else samples(tokens=plateau)
        )
    if flags.cooldown_iters:
        extra["cooldown_samples"] = samples(flags.cooldown_iters)
        extra["cooldown_start"] = total_samples - samples(flags.cooldown_iters)
        extra["cooldown_lr"] = flags.cooldown_lr
        extra["cooldown_shape"] = flags.cooldown_style
    return Curve(
        max_lr=flags.lr or 0.0,
        min_lr=flags.min_lr,
        lr_warmup_steps=warmup or (flags.lr_warmup_fraction or 0) * decay,
        lr_decay_steps=decay,
        lr_decay_style=style,
        init_lr=flags.lr_warmup_init,
        warmup_by_tokens=bool(flags.lr_warmup_tokens),
        decay_by_tokens=bool(flags.lr_decay_tokens),
        decoupled_lr=flags.decoupled_lr,
        decoupled_min_lr=flags.decoupled_min_lr,
        restart=restart,
        **extra,
    )


def _reconcile(flags: ScheduleConfig, given: Curve, stored: Curve) -> Curve:
    if flags.cooldown_iters:
        fields = dataclasses.asdict(given)
        cooldown = {name: fields[name] for name in fields if name.startswith("cooldown_")}
        stored = dataclasses.replace(stored, **cooldown)
    differences = "; ".join(
        f"{field.metadata['flags']}: {_show(old)} in the checkpoint, {_show(new)} now"
        for field in dataclasses.fields(Curve)
        if (old := getattr(stored, field.name)) != (new := getattr(given, field.name))
    )
    if differences and not flags.use_checkpoint_opt_param_scheduler:
        raise UserError(
            f"The learning-rate schedule differs from the checkpoint's ({differences}). Pass "
            "--override-opt_param-scheduler to follow the flags from here on, "
            "--use-checkpoint-opt_param-scheduler to keep the saved schedule, or "
            "--cooldown-iters N to end the saved one with a cool-down."
        )
    if differences:
        logger.warning(
            "--use-checkpoint-opt_param-scheduler keeps the saved schedule (%s).", differences
        )
    return stored


def _show(value: Any) -> str:
    return f"{value:.12g}" if isinstance(value, float) else repr(value)


def _check(curve: Curve, origin: int) -> None:
    """What can be checked only once the run's length is known."""
    warmup, decay = curve.lr_warmup_steps, curve.lr_decay_steps
    if curve.cooldown_samples and curve.cooldown_start < origin:
        raise UserError("--cooldown-iters is longer than the run. Lower it, or train for longer.")
    if warmup >= decay and not curve.is_endless:
        raise UserError(
            f"The warm-up ({warmup:,.0f} samples) must be shorter than the schedule ({decay:,.0f} "
            "samples). Lower --lr-warmup-iters (or -samples, -tokens, -fraction), which a preset "
            "may have set, or raise --lr-decay-iters or the run's length."
        )
    if curve.lr_decay_style == "WSD" and not 0 < curve.closing_samples <= decay:
        raise UserError(
            "--lr-decay-style WSD needs --lr-wsd-decay-iters or --lr-wsd-decay-samples, no longer "
            f"than the schedule ({decay:,.0f} samples)."
        )
    if curve.lr_decay_style.startswith("infinite-") and curve.decoupled_lr == 0:
        raise UserError(f"--lr-decay-style {curve.lr_decay_style} needs --decoupled-lr above 0.")
    if curve.lr_decay_style.startswith("infinite-") and not (
        0 < curve.min_lr < curve.plateau_lr <= curve.max_lr and curve.descent_samples
    ):
        raise UserError(
            f"--lr-decay-style {curve.lr_decay_style} needs 0 < --min-lr < --constant-lr <= --lr "
            f"(they are {curve.min_lr:g}, {curve.plateau_lr:g} and {curve.max_lr:g}) and "
            "--lr-cooldown-fraction above 0."
        )
