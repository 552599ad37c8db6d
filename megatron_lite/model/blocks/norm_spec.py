"""The spec of `Norm`."""

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.spec import BlockSpec, Cost, Setting, TensorSpec, holding
from megatron_lite.parallel.axes import TENSOR


def norm_spec(
    config: ModelConfig, setting: Setting, size: int, uses: float = 1, *, split: bool = False
) -> BlockSpec:
    """`uses`: how many vectors of that size a token has, such as one for each head. `split`: the
    tensor ranks each have a part of the vector.
    """
    axes = {TENSOR: 0} if split else {}
    tensors = {"weight": TensorSpec((size,), axes, initial_mean=1.0 - config.apply_layernorm_1p)}
    if config.norm_bias:
        tensors["bias"] = TensorSpec((size,), axes)
    # It keeps its input. A CPU's unfused RMSNorm, and a split norm, keep two fp32 copies instead.
    is_unfused = config.normalization == "rmsnorm" and not setting.on_gpu
    is_unfused |= split and setting.tensor_size > 1
    kept = 8 if is_unfused else 4 if config.apply_layernorm_1p else setting.value_bytes
    kept = setting.value_bytes if setting.compiled else kept
    own_size = size / setting.tensor_size if split else size
    # A split norm all-reduces each of its fp32 statistics in both passes.
    statistics = split * (1 if config.normalization == "rmsnorm" else 2)
    sent = setting.sent(4 * statistics * 4 / setting.value_bytes, setting.tensor_size)
    return holding(setting, **tensors) + Cost(
        activation_bytes=kept * own_size * uses, tensor_bytes=sent
    )
