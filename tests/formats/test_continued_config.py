"""The architecture that a stored model is continued with."""

from dataclasses import replace

import pytest
import torch

from megatron_lite.formats.hf.continued import continued_model_config
from megatron_lite.model.kernels.rope import rotation_at
from megatron_lite.runtime.errors import UserError
from tests.formats.models import LLAMA, RandomModel

STORED = RandomModel(**LLAMA, num_key_value_heads=2).model_config  # trained at 64 positions
YARN = {"rope_scaling_type": "yarn", "rope_scaling_factor": 4.0}
ORIGINAL = "rope_original_max_position_embeddings"


def test_a_given_flag_wins_and_the_rest_is_the_models():
    given = {"hidden_dropout": 0.3, "hidden_size": 32, "kv_channels": 8, "vocab_size": 301}
    assert continued_model_config(STORED, given | {"lr": 1.0}, 64) == replace(STORED, **given)
    assert continued_model_config(STORED, {"vocab_size": 0}, 16) == STORED


@pytest.mark.parametrize(
    "given",
    [
        {"num_layers": 3},
        {"vocab_size": 299},
        {"num_key_value_heads": 4},
        {"swiglu": False},
        {"untie_embeddings_and_output_weights": True},
        {"num_attention_heads": 8, "num_key_value_heads": 4},  # the same shapes, cut otherwise
    ],
)
def test_a_flag_that_reshapes_the_weights_is_refused(given):
    with pytest.raises(UserError, match=next(iter(given)).replace("_", "-")) as error:
        continued_model_config(STORED, given | {"hidden_dropout": 0.3}, 64)
    assert "dropout" not in str(error.value)


@pytest.mark.parametrize(
    ("given", "length", "advice"),
    [
        ({}, 65, "--rope-scaling-type yarn --rope-scaling-factor 2"),
        ({"max_position_embeddings": 200}, 200, "--rope-scaling-factor 4"),
        ({"rotary_position_embeddings_theta": 1e6}, 200, "with --max-position-embeddings"),
        (YARN, 257, "--rope-scaling-type yarn --rope-scaling-factor 5"),
        ({"rope_scaling_type": "linear"}, 128, "needs a factor"),
        ({"rope_scaling_factor": 2.0}, 128, "no effect with --rope-scaling-type none"),
        (YARN | {"rope_low_freq_factor": 2.0}, 128, "--rope-low-freq-factor has no effect"),
    ],
)
def test_a_longer_sequence_says_what_to_pass(given, length, advice):
    with pytest.raises(UserError, match=advice):
        continued_model_config(STORED, given, length)


@pytest.mark.parametrize(("kind", "original"), [("linear", None), ("llama3", 64), ("yarn", 64)])
def test_scaling_sets_the_lengths_once(kind, original):
    given = YARN | {"rope_scaling_type": kind}
    config = continued_model_config(STORED, given, 200)
    assert (config.max_position_embeddings, getattr(config, ORIGINAL)) == (256, original)
    assert continued_model_config(config, given, 200) == config  # as when the job is requeued
    further = continued_model_config(config, {"rope_scaling_factor": 8.0}, 512)
    assert (further.max_position_embeddings, getattr(further, ORIGINAL)) == (512, original)


@pytest.mark.parametrize("kind", ["llama3", "yarn"])
def test_a_model_scaled_from_its_first_step_keeps_its_frequencies(kind):
    stored = replace(STORED, **YARN | {"rope_scaling_type": kind})
    config, positions = continued_model_config(stored, {}, 64), torch.arange(64)[None]
    assert rotation_at(config, positions).cos.equal(rotation_at(stored, positions).cos)
    with pytest.raises(UserError, match="--rope-scaling-factor 8"):
        continued_model_config(stored, {}, 128)
    further = continued_model_config(stored, {"rope_scaling_factor": 8.0}, 128)
    assert (further.max_position_embeddings, getattr(further, ORIGINAL)) == (128, 64)


def test_a_larger_base_with_a_stated_length_is_the_other_way():
    given = {"rotary_position_embeddings_theta": 1e6, "max_position_embeddings": 256}
    assert continued_model_config(STORED, given, 256) == replace(STORED, **given)


def test_yarn_as_qwen_states_it_reaches_beyond_its_maximum():
    qwen = replace(STORED, **YARN, **{ORIGINAL: 64})
    assert continued_model_config(qwen, {}, 64) == qwen
    assert continued_model_config(qwen, {}, 256).max_position_embeddings == 256


def test_learned_positions_cannot_be_stretched():
    with pytest.raises(UserError, match="--seq-length 64 or less"):
        continued_model_config(RandomModel().model_config, {}, 65)
