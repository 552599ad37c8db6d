"""Rare model flags, from the command line to the logits, against transformers' own settings."""

from dataclasses import replace

import pytest
import transformers

from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.formats.hf.export import export_hf
from tests.formats.models import LLAMA, VOCABULARY, RandomModel, gap, load_hf
from tests.support import job

SIZES = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 2}
STRETCH = {"rope_scaling_factor": 4, "rope_original_max_position_embeddings": 256}


def model_from_flags(**flags):
    flags |= {"vocab_size": VOCABULARY, "max_position_embeddings": 1024}
    config = read_requests(job("corpus", None, LLAMA | SIZES, **flags))[0].config().model
    return RandomModel(**vars(config))


@pytest.mark.parametrize(
    ("kind", "name", "their_name", "value"),
    [
        ("llama3", "rope_low_freq_factor", "low_freq_factor", 3.0),
        ("llama3", "rope_high_freq_factor", "high_freq_factor", 16.0),
        ("yarn", "rope_beta_fast", "beta_fast", 4.0),
        ("yarn", "rope_beta_slow", "beta_slow", 8.0),
        ("yarn", "rope_attention_factor", "attention_factor", 0.7),
    ],
)
def test_a_rope_flag_means_what_its_key_does(kind, name, their_name, value, tmp_path):
    ours = model_from_flags(rope_scaling_type=kind, **STRETCH, **{name: value})
    export_hf(ours, tmp_path / "out")
    exported = load_hf(tmp_path / "out")

    # Spelled out here, since an export that mixed two keys up could agree with its own reader.
    rope = {"rope_type": kind, "factor": 4.0, "original_max_position_embeddings": 256}
    if kind == "llama3":
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"rope_theta": 10000.0, their_name: value}
    config = transformers.LlamaConfig(**exported.config.to_dict() | {"rope_parameters": rope})
    theirs = transformers.LlamaForCausalLM(config).eval()
    theirs.load_state_dict(exported.state_dict())
    assert gap(ours, theirs) < 1e-4
    assert gap(exported, theirs) < 1e-6

    ours.model_config = replace(ours.model_config, **{name: getattr(ModelConfig(), name)})
    assert gap(ours, theirs) > 1e-2


def test_the_attention_output_can_have_the_only_bias(tmp_path):
    ours = model_from_flags(add_attention_output_bias=True)
    biases = [name for name in ours.weights if name.endswith(".bias")]
    assert biases == [f"layers.{layer}.attention.output.bias" for layer in range(2)]
    export_hf(ours, tmp_path / "out")
    theirs = load_hf(tmp_path / "out")
    assert theirs.model.layers[1].self_attn.o_proj.bias.equal(ours.weights[biases[1]])
    assert gap(ours, theirs) < 1e-4

    for name in biases:
        ours.weights[name].zero_()
    assert gap(ours, theirs) > 1e-2
