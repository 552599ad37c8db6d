"""Megatron's mixtures of experts, against the logits that Megatron computed from them."""

import re
from argparse import Namespace

import pytest
import torch
from safetensors.torch import load_file

from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.formats.megatron.args import read_args
from megatron_lite.formats.megatron.layouts import TRACKER, args_of, read_step_folder
from megatron_lite.formats.sources import open_source
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.tokenizer import load_tokenizer
from tests.formats.models import convert, load_hf, logits, refusal

FAMILIES = {
    "mcore-mixtral-ep2": "mixtral",
    "mcore-deepseek": "deepseek_v3",
    "mcore-deepseek-gqa": "glm4_moe",
}


@pytest.fixture
def fixtures(reference_data):
    return reference_data / "megatron-moe"


@pytest.fixture
def tokenizer(reference_data):
    return reference_data / "megatron/tokenizer.model"


def opened(folder, tokenizer):
    given = load_tokenizer(TokenizerConfig(tokenizer_model=str(tokenizer)))
    return open_source(str(folder), tokenizer=given)


@pytest.mark.parametrize("name", FAMILIES)
def test_ours_and_transformers_give_megatrons_logits(name, fixtures, tokenizer, tmp_path):
    expected = load_file(fixtures / name / "expected.safetensors")
    assert (
        convert(fixtures / name, tmp_path / "ours", "native", "--tokenizer-model", tokenizer) == 0
    )
    assert convert(tmp_path / "ours", tmp_path / "hf") == 0
    exported = load_hf(tmp_path / "hf")
    assert exported.config.model_type == FAMILIES[name]
    for model in (open_source(str(tmp_path / "ours")), exported):
        assert (logits(model, expected["input_ids"]) - expected["logits"]).abs().max() < 1e-4


def test_balancing_goes_on_as_the_job_had_it(fixtures, tokenizer):
    config = opened(fixtures / "mcore-deepseek", tokenizer).model_config
    assert config.moe_router_load_balancing_type == ("seq_aux_loss",)
    assert (config.moe_aux_loss_coeff, config.moe_router_bias_update_rate) == ((1e-4,), 1e-3)


def test_megatrons_format_is_not_written_with_what_it_lacks(fixtures, tokenizer, tmp_path, capsys):
    flags = ("megatron", "--tokenizer-model", tokenizer)
    said = refusal(capsys, fixtures / "mcore-deepseek", tmp_path / "out", *flags)
    assert "--multi-latent-attention" in said and "--num-experts 6" in said


def test_latent_attention_takes_yarn_unless_told_otherwise(fixtures):
    step = fixtures / "mcore-deepseek/iter_0000002"
    args = args_of(read_step_folder(step).header, step)
    args |= {"rope_type": None, "rotary_scaling_factor": 40, "mscale_all_dim": 1.0}
    config = read_args(args, 300, "")
    assert (config.rope_scaling_type, config.rope_original_max_position_embeddings) == (
        "yarn",
        4096,
    )
    assert config.attention_scale == pytest.approx(1.3688879**2 / 10**0.5)


def _as_saved(name, ranks, rank, grouped):
    """A tensor's name in one expert rank's own file, or None if that rank does not hold it."""
    name = name.replace("dense_h_to_4h", "linear_fc1").replace("dense_4h_to_h", "linear_fc2")
    if not (expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(.*)", name)):
        return name
    owner, number = divmod(int(expert[2]), 6 // ranks)
    apart = f"{expert[1]}.local_experts.{number}.{expert[3]}"
    return None if owner != rank else f"{expert[1]}.{expert[3]}{number}" if grouped else apart


@pytest.mark.parametrize(("ranks", "grouped"), [(1, False), (3, True)])
def test_a_file_for_each_rank_with_a_layer_for_further_tokens(
    ranks, grouped, fixtures, tokenizer, tmp_path
):
    """The real checkpoint's tensors, under the names that Megatron's source gives that format."""
    step = fixtures / "mcore-deepseek/iter_0000002"
    contents = read_step_folder(step)
    tensors = {name: tensor.read() for name, tensor in contents.ranks[0].items()}
    for name in [name for name in tensors if name.startswith("layers.2.")]:
        tensors[name.replace("layers.2", "mtp.layers.0.mtp_model_layer")] = tensors[name]
    for number, name in enumerate(("enorm", "hnorm", "final_layernorm")):
        tensors[f"mtp.layers.0.{name}.weight"] = torch.full((32,), float(number))
    tensors["mtp.layers.0.eh_proj.weight"] = torch.ones(32, 64)
    args = {k: v for k, v in args_of(contents.header, step).items() if not hasattr(v, "state")}
    args = {k: v for k, v in args.items() if isinstance(v, int | float | str | list)}
    args |= {"expert_model_parallel_size": ranks, "mtp_num_layers": 1}
    header = {"args": Namespace(**args), "iteration": 2, "checkpoint_version": 3.0}
    for rank in range(ranks):
        folder = tmp_path / ("iter_0000002/mp_rank_00" + f"_{rank:03}" * (ranks > 1))
        folder.mkdir(parents=True)
        model = {_as_saved(name, ranks, rank, grouped): t for name, t in tensors.items()}
        model.pop(None, None)
        torch.save(header | {"model": model}, folder / "model_optim_rng.pt")
    (tmp_path / TRACKER).write_text("2")

    real, by_rank = opened(step, tokenizer), opened(tmp_path, tokenizer)
    for name in tensor_specs(real.model_config):
        assert by_rank.weight(name).equal(real.weight(name))
        if name.startswith("layers.2."):
            assert by_rank.weight(name.replace("layers.2", "layers.3")).equal(real.weight(name))
    norms = ("embedding_norm", "hidden_norm", "final_norm")
    assert [by_rank.weight(f"layers.3.{name}.weight")[0] for name in norms] == [0, 1, 2]
