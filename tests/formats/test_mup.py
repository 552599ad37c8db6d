"""A muP model's logits, against transformers' Granite and after each export."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families.llama import NAMES
from megatron_lite.formats.exporting import ExportOptions
from megatron_lite.formats.hf.continued import continued_model_config
from megatron_lite.formats.hf.export import export_hf
from megatron_lite.formats.megatron.args import read_args
from megatron_lite.formats.megatron.export import MegatronLayout, export_megatron
from megatron_lite.formats.sources import open_source
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.runtime.errors import UserError
from tests.formats.models import LLAMA, TOKENS, VOCABULARY, RandomModel, gap, load_hf, logits
from tests.model import architectures

MUP = {"use_mup": True, "mup_base_hidden_size": 12, "mup_embedding_mult": 3.0}
TIED = {"untie_embeddings_and_output_weights": False}
NO_CAPS = {"attn_logit_softcapping": None, "final_logit_softcapping": None, "softmax_scale": None}


@pytest.mark.parametrize(
    ("options", "attention", "divisor"),
    [
        ({}, 1 / 8, 32 / 12),
        ({"mup_base_head_dim": 4.0, "mup_output_mult": 0.2}, 2 / 8, 5),
        ({"mup_attn_scale_power": 0.75, "mup_base_hidden_size": None}, 8**-0.75, 1),
    ],
)
def test_the_multipliers_act_as_those_of_granite(options, attention, divisor):
    ours = RandomModel(**LLAMA | TIED | MUP | options)
    config = ours.model_config
    theirs = transformers.GraniteForCausalLM(
        transformers.GraniteConfig(
            vocab_size=VOCABULARY,
            hidden_size=32,
            intermediate_size=config.ffn_size,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=config.kv_heads,
            rms_norm_eps=config.layernorm_epsilon,
            tie_word_embeddings=True,
            embedding_multiplier=3.0,
            attention_multiplier=attention,
            logits_scaling=float(divisor),
        )
    ).eval()
    named = {NAMES.locate(name, config)[0]: weight for name, weight in ours.weights.items()}
    theirs.load_state_dict(named, strict=False)
    assert gap(ours, theirs) < 1e-4

    # Training never forms the logits, and has to apply the multiplier on a path of its own.
    model, labels = Decoder(config).load(ours.weight), TOKENS.flip(1)
    loss = model(MicroBatch(TOKENS, labels.flatten())).sums["next_token"]
    expected = F.cross_entropy(
        theirs(TOKENS).logits.flatten(0, 1), labels.flatten(), reduction="sum"
    )
    torch.testing.assert_close(loss, expected)


@pytest.mark.parametrize(
    ("family", "is_tied", "options"),
    [
        ("gpt2", True, {}),
        ("llama", False, LLAMA | {"untie_embeddings_and_output_weights": True}),
        ("qwen3", True, LLAMA | TIED | {"qk_layernorm": True}),
        ("gemma3_text", False, architectures.GEMMA | NO_CAPS | {"full_attention_layers": (1,)}),
        ("deepseek_v3", True, architectures.LATENT | TIED | {"layernorm_epsilon": 1e-6}),
    ],
)
def test_an_export_has_the_multipliers_in_its_weights(family, is_tied, options, tmp_path):
    source = RandomModel(**options | MUP)
    assert any("muP" in line for line in export_hf(source, tmp_path / "out"))
    model = load_hf(tmp_path / "out")
    assert (model.config.model_type, model.config.tie_word_embeddings) == (family, is_tied)
    assert gap(source, model) < 1e-4


def test_16_bit_weights_are_not_rounded_again_unless_asked(tmp_path):
    source = RandomModel(**LLAMA | MUP)
    source.weights = {name: weight.bfloat16() for name, weight in source.weights.items()}
    export_hf(source, tmp_path / "exact")
    assert gap(source, load_hf(tmp_path / "exact")) < 1e-4
    export_hf(source, tmp_path / "rounded", ExportOptions(dtype="bfloat16"))
    assert open_source(str(tmp_path / "rounded")).weight("head.norm.weight").dtype == torch.bfloat16


def test_a_scale_that_cannot_be_folded_is_named(tmp_path):
    with pytest.raises(UserError, match=r"--mup-attn-scale-power 0\.5"):
        export_hf(RandomModel(**LLAMA | MUP, clip_qkv=2.0), tmp_path / "out")


def test_megatron_deepspeed_gets_a_standard_model(tmp_path):
    source = RandomModel(**MUP)
    report = export_megatron(source, tmp_path / "out", MegatronLayout(1, 1, False), ExportOptions())
    assert "--mup" not in report[0] and gap(source, open_source(str(tmp_path / "out"))) < 1e-4


def test_nvidias_checkpoint_keeps_its_mup():
    """Its args hold the flags as typed: the multipliers that it derives are not saved."""
    args = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "kv_channels": 8}
    args |= MUP | {"mup_width_mult": 1.0, "mup_output_mult": 1.0, "mup_base_head_dim": 4.0}
    args |= {"mup_attn_scale_power": 1.0, "max_position_embeddings": 64}
    source = RandomModel(**MUP, mup_base_head_dim=4.0)
    expected = logits(source)
    source.model_config = read_args(args, VOCABULARY, "it")
    assert logits(source).equal(expected)
    assert read_args(args | {"use_mup": False}, VOCABULARY, "it").embedding_multiplier == 1


def test_mup_cannot_be_turned_on_for_stored_weights():
    stored = ModelConfig(2, 32, 4, VOCABULARY, 64)
    with pytest.raises(UserError, match="--use-mup True does not fit the stored weights"):
        continued_model_config(stored, MUP, 64)
