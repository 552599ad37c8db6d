"""fp16's loss scale: DeepSpeed's scaler, with our settings, moved only between steps."""

from typing import Any

import torch
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

from megatron_lite.config.sections.parallel import PrecisionConfig
from megatron_lite.engine.patching import patch

_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class LossScaler:
    """In the other precisions the scale is 1."""

    def __init__(self, precision: PrecisionConfig, dtype: torch.dtype) -> None:
        self._fixed = precision.loss_scale if dtype == torch.float16 else 1.0
        self._dynamic = DynamicLossScaler(
            init_scale=precision.initial_loss_scale,
            scale_window=precision.loss_scale_window,
            min_scale=precision.min_loss_scale,
            delayed_shift=precision.hysteresis,
            consecutive_hysteresis=False,
            raise_error_at_min_scale=False,  # The loop counts skipped steps itself.
        )

    @property
    def scale(self) -> float:
        return float(self._fixed or self._dynamic.cur_scale)

    def after_step(self, overflowed: bool) -> None:
        if not self._fixed:
            self._dynamic.update_scale(overflowed)

    def state(self) -> dict[str, Any] | None:
        return None if self._fixed else {name: getattr(self._dynamic, name) for name in _STATE}

    def restore(self, state: dict[str, Any] | None) -> None:
        if state is not None and not self._fixed:
            patch(self._dynamic, **{name: state[name] for name in _STATE})
