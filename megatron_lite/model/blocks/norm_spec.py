"""The spec of `Norm`."""

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.spec import BlockSpec, Cost, Setting, TensorSpec, holding


def norm_spec(config: ModelConfig, setting: Setting, size: int, uses: float = 1) -> BlockSpec:
    """`uses`: how many vectors of that size a token has, such as one for each head."""
    tensors = {"weight": TensorSpec((size,), initial_mean=1.0)}
    if config.norm_bias:
        tensors["bias"] = TensorSpec((size,))
    # It keeps its input. A CPU's unfused RMSNorm keeps two fp32 copies instead.
    is_unfused = config.normalization == "rmsnorm" and not setting.on_gpu
    kept = 8 if is_unfused else setting.value_bytes
    return holding(setting, **tensors) + Cost(activation_bytes=kept * size * uses)
