"""fp16's loss scale: DeepSpeed's scaler, with our settings, moved only between steps."""

from typing import Any

from megatron_lite.config.sections.parallel import PrecisionConfig
from megatron_lite.engine.patching import patch

_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class LossScaler:
    def __init__(self, zero: Any, precision: PrecisionConfig) -> None:
        self._zero, self._scaler = zero, zero.loss_scaler
        # ZeRO would double the scale before it divides the gradients by it, and so halve them.
        patch(zero, _update_scale=lambda _: None)
        if self._scaler.dynamic:
            patch(
                self._scaler,
                cur_scale=precision.initial_loss_scale,  # Its settings take only a power of two.
                min_scale=precision.min_loss_scale,
                raise_error_at_min_scale=False,  # The loop counts skipped steps itself.
            )

    @property
    def scale(self) -> float:
        return float(self._scaler.cur_scale)

    def after_step(self) -> None:
        self._scaler.update_scale(self._zero.overflow)

    def state(self) -> dict[str, Any] | None:
        if not self._scaler.dynamic:
            return None
        return {name: getattr(self._scaler, name) for name in _STATE}

    def restore(self, state: dict[str, Any] | None) -> None:
        if state is not None and self._scaler.dynamic:
            patch(self._scaler, **{name: state[name] for name in _STATE})
