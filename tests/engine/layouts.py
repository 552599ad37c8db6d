"""Models, layouts and the comparison that the engine's tests share."""

import pytest
import torch

from megatron_lite.formats.checkpoint.store import find_checkpoint
from tests.support import GPT, LLAMA, series, weights

# The loss mask differs from one micro-batch to the next, and neither vocabulary divides evenly.
MASKED = {"eod_mask_loss": True, "log_params_norm": True}
# With the default, Adam turns the rounding of a gradient near 1e-8 into a tenth of a step.
MASKED |= {"adam_eps": 1e-6}
MODELS = {
    "tied": {"model": GPT, **MASKED},
    "untied": {
        "model": LLAMA | {"qk_layernorm": True},
        "make_vocab_size_divisible_by": 128,  # The second tensor rank has nothing but padding.
        "reset_attention_mask": True,
        "reset_position_ids": True,
        **MASKED,
    },
}
PIPELINE = {"pipeline_model_parallel_size": 2}
TENSOR = {"tensor_model_parallel_size": 2}
SEQUENCE = TENSOR | {"sequence_parallel": True}
CONTEXT = {"context_parallel_size": 2}
OFFLOAD = {"offload_optimizer": True}
ON_TWO_RANKS = {
    "zero1": {"zero_stage": 1},
    "zero2": {"zero_stage": 2},
    "zero3": {"zero_stage": 3},
    "zero1-offload": {"zero_stage": 1, **OFFLOAD},
    "zero2-offload": {"zero_stage": 2, **OFFLOAD},
    "zero3-offload": {"zero_stage": 3, "offload_param": True, **OFFLOAD},
    "pipeline": PIPELINE,
    "pipeline-offload": PIPELINE | OFFLOAD,
    "tensor": TENSOR,
}
# DeepSpeed leaves small parameters gathered, and a tiny model has no others.
GATHER_EVERYTHING = {"zero_tuning": '{"stage3_param_persistence_threshold": 0}'}


def allow_fp16(monkeypatch):
    """DeepSpeed refuses fp16 on most CPUs, which run it all the same."""
    from deepspeed.accelerator import get_accelerator

    if get_accelerator().device_name() == "cpu":
        monkeypatch.setattr(type(get_accelerator()), "is_fp16_supported", lambda _: True)


def with_gathering(layout):
    return layout | GATHER_EVERYTHING if layout.get("zero_stage") == 3 else layout


def assert_same_run(run, expected, tolerance=1e-4):
    assert len(series(expected)) == 10
    for key in ("loss", "grad_norm", "valid_loss", "test_loss", "params_norm", "consumed_tokens"):
        assert series(run, key) == pytest.approx(series(expected, key), abs=tolerance), key
    found, wanted = find_checkpoint(run).manifest, find_checkpoint(expected).manifest
    assert (found.shapes, found.optimizer) == (wanted.shapes, wanted.optimizer)


def assert_same_weights(run, expected, tolerance):
    # The gradient of a key's bias is zero but for rounding, which Adam scales up to full steps.
    names = [name for name in expected if not name.endswith("key.bias")]
    found = weights(run)
    torch.testing.assert_close(
        {name: found[name] for name in names},
        {name: expected[name].detach() for name in names},
        atol=tolerance,
        rtol=0,
    )
