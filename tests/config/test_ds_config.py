import json

import pytest

from megatron_lite.runtime.errors import UserError
from tests.config.requests import request


@pytest.fixture
def with_json(tmp_path):
    def read(content, flags=""):
        path = tmp_path / "ds.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return request(f"--deepspeed_config={path} {flags}")

    return read


def test_keys_become_options(with_json):
    zero = {
        "stage": 3,
        "reduce_bucket_size": 9e7,
        "overlap_comm": True,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none"},
    }
    fp16 = {"enabled": True, "loss_scale": 0, "hysteresis": 3}
    asked = with_json(
        {"train_batch_size": 8, "gradient_clipping": 0.5, "fp16": fp16, "zero_optimization": zero}
    )
    assert asked.values == {
        "global_batch_size": 8,
        "clip_grad": 0.5,
        "fp16": True,
        "loss_scale": None,
        "hysteresis": 3,
        "initial_loss_scale": 65536,
        "zero_stage": 3,
        "offload_optimizer": True,
        "offload_param": False,
        "zero_tuning": '{"reduce_bucket_size": 90000000}',
    }
    assert "overlap_comm" in asked.notices[0] and not asked.warnings


def test_the_json_wins_over_a_preset_and_auto_leaves_the_flag(with_json):
    content = {"fp16": {"enabled": True}, "train_batch_size": "auto"}
    config = with_json(content, "--preset llama2-7b --global-batch-size 6").config()
    assert config.precision.fp16 and not config.precision.bf16
    assert config.batch.global_batch_size == 6


@pytest.mark.parametrize(
    ("content", "flags", "key"),
    [
        ({"train_batch_size": 8}, "--global-batch-size 4", "train_batch_size"),
        ({"train_micro_batch_size_per_gpu": 2}, "--micro-batch-size 1", "size_per_gpu"),
        ({"gradient_clipping": 1.0}, "--clip-grad 0.5", "gradient_clipping"),
        ({"zero_optimization": {"stage": 2}}, "--zero-stage 1", "zero_optimization.stage"),
        ({"bfloat16": {"enabled": False}}, "--bf16", "bfloat16.enabled"),
        ({"bf16": {"enabled": True}}, "--fp16", "bf16.enabled"),
        ({"optimizer": {"params": {"betas": [0.9, 0.95]}}}, "--adam-beta2 0.99", "betas"),
    ],
)
def test_a_contradiction_names_the_key_and_the_flag(with_json, content, flags, key):
    with pytest.raises(UserError, match=f"ds.json has .*{key}.* but {flags} is given"):
        with_json(content, flags)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"gradient_cliping": 1}, "Did you mean gradient_clipping"),
        ({"curriculum_learning": {"enabled": True}}, "curriculum_learning is not supported"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "is not supported"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, '"cpu" or "none" only'),
        ({"zero_optimization": {"stage": 4}}, "at most 3"),
        ({"gradient_accumulation_steps": 1.5}, "whole number"),
        ({"bf16": {"enabled": True}, "bfloat16": {"enabled": False}}, "says otherwise"),
        ('{"train_batch_size": 1,\n"train_batch_size": 2}', "twice"),
        ('{\n"train_batch_size": 1,\n"bf16": {]}', "line 3: not valid JSON"),
        ("[1]", "one JSON object"),
        ("", "one JSON object"),
    ],
)
def test_bad_files_are_refused(with_json, content, message):
    with pytest.raises(UserError, match=message):
        with_json(content)


def test_comments_trailing_commas_and_switched_off_features_pass(with_json):
    content = '{\n // ours\n "train_batch_size": 4,\n "amp": {"enabled": false, "level": 1},\n}'
    assert with_json(content).values == {"global_batch_size": 4}


def test_unused_blocks_and_missing_clipping_are_warned_of(with_json):
    unused, clipping = with_json({"optimizer": {"type": "Adam", "params": {"lr": 1}}}).warnings
    assert '"optimizer" block' in unused and "--clip-grad 0" in clipping


def test_accumulation_steps_fix_the_batch_or_the_rank_count(with_json):
    steps = {"gradient_accumulation_steps": 4}
    plan = "--dry-run --tensor-model-parallel-size 2"
    full = with_json(steps, f"{plan} --micro-batch-size 3 --world-size 4").values
    micro = with_json(steps, f"{plan} --global-batch-size 40 --world-size 4").values
    assert (full["global_batch_size"], micro["micro_batch_size"]) == (24, 5)
    both = f"{plan} --micro-batch-size 2 --global-batch-size 48"
    assert with_json(steps, both).world_size == 12
    with pytest.raises(UserError, match=r"accumulation_steps.*16, not --global-batch-size 48"):
        with_json(steps, f"{both} --world-size 4")


def test_a_real_run_checks_accumulation_against_the_launchers_ranks(with_json, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    asked = with_json({"gradient_accumulation_steps": 2}, "--micro-batch-size 5")
    assert (asked.values["global_batch_size"], asked.world_size) == (30, None)
