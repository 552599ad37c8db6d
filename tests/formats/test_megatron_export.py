"""Megatron's checkpoints out, against files that Megatron wrote."""

import argparse

import pytest
import torch

from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.families.equivalence import behaviour
from megatron_lite.formats.checkpoint.store import write_checkpoint
from megatron_lite.formats.sources import open_source
from megatron_lite.model.decoder_spec import tensor_specs
from tests.formats import megatron_files as files
from tests.formats.models import (
    LLAMA,
    RandomModel,
    assert_same_tensors,
    convert,
    gap,
    load_hf,
    refusal,
)


@pytest.mark.parametrize("name", ["mds-tp1", "mds-tp1-bf16", "mds-tp2", "mds-tp2-pp2"])
def test_a_trip_through_our_format_gives_megatron_its_tensors_back(name, reference_data, tmp_path):
    folder = reference_data / "megatron" / name
    original = files.load(folder / "global_step2/mp_rank_00_model_states.pt")["args"]
    tensor_size, stages = original.tensor_model_parallel_size, original.pipeline_model_parallel_size
    sizes = ["--tensor-model-parallel-size", tensor_size, "--pipeline-model-parallel-size", stages]
    assert convert(folder, tmp_path / "ours", "native") == 0
    assert convert(tmp_path / "ours", tmp_path / "out", "megatron", *sizes) == 0

    names = {path.name for path in folder.glob("global_step2/*model_states.pt")}
    assert {path.name for path in tmp_path.glob("out/global_step2/*")} == names
    assert (tmp_path / "out/latest").read_text() == "global_step2"
    for file in names:
        theirs = files.load(folder / "global_step2" / file)
        with torch.serialization.safe_globals([argparse.Namespace]):
            ours = torch.load(tmp_path / "out/global_step2" / file, mmap=True)
        if "args" in theirs:
            assert vars(ours["args"]).items() <= vars(theirs["args"]).items()
            theirs, ours = theirs["module"], ours["module"]
        theirs, ours = files.flatten(theirs), files.flatten(ours)
        rank = int("_01" in file.removeprefix("layer_01"))
        for key, tensor in theirs.items():
            if any(part in key for part in ("word_embeddings", "output_layer", "lm_head")):
                tensor[300 - rank * len(tensor) :] = 0
        assert_same_tensors(ours, theirs)


def test_a_megatron_input_keeps_its_layout_unless_told_otherwise(reference_data, tmp_path):
    def written(name, *flags):
        folder = reference_data / "megatron" / name
        assert convert(folder, tmp_path / "out", "megatron", "--overwrite", *flags) == 0
        step = tmp_path / "out/global_step2"
        return len(list(step.glob("mp_rank_*"))), len(list(step.glob("layer_*")))

    assert written("mds-tp2-pp2") == (4, 14)
    assert written("mds-tp2-pp2", "--no-pipeline-parallel") == (2, 0)
    assert written("mds-tp2-pp2", "--tensor-model-parallel-size", 1) == (2, 7)
    assert written("mds-tp1", "--pipeline-parallel") == (1, 5)


def test_a_tied_gpt_goes_to_layer_files_as_megatron_cuts_it(gpt2, tmp_path):
    sizes = ["--tensor-model-parallel-size", 2, "--pipeline-model-parallel-size", 2]
    assert convert(gpt2.name_or_path, tmp_path / "out", "megatron", *sizes) == 0
    step = tmp_path / "out/global_step0"
    for layer, rank in [(0, 0), (3, 1)]:
        found = torch.load(step / f"layer_0{layer + 2}-model_0{rank}-model_states.pt")
        assert_same_tensors(found, files.gpt2_layer(gpt2, layer, rank))
    assert set(torch.load(step / "layer_06-model_00-model_states.pt")) == {"weight", "bias"}
    assert not list(step.glob("layer_07*"))
    assert convert(tmp_path / "out", tmp_path / "back") == 0
    assert gap(load_hf(tmp_path / "back"), gpt2) < 1e-6
    assert (tmp_path / "back/tokenizer.json").exists()


@pytest.mark.parametrize(
    ("options", "flags", "named"),
    [
        ({"rope_scaling_type": "linear"}, [], "--rope-scaling-type linear"),
        ({"sliding_window": 4}, [], "--sliding-window 4"),
        ({"qk_layernorm": True}, [], "--qk-layernorm"),
        ({"rotary_position_embeddings_theta": 10.5}, [], "theta 10.5"),
        ({"num_key_value_heads": 2}, ["--tensor-model-parallel-size", 4], "2 key/value heads"),
        ({}, ["--pipeline-model-parallel-size", 3], "2 layers"),
        ({}, ["--pipeline-model-parallel-size", 2, "--no-pipeline-parallel"], "2 stages"),
    ],
)
def test_an_export_refuses_what_megatron_cannot_hold(options, flags, named, tmp_path, capsys):
    write_checkpoint(RandomModel(**LLAMA | options), tmp_path / "run", None)
    assert named in refusal(capsys, tmp_path / "run", tmp_path / "out", "megatron", *flags)


PRINTED = [LLAMA | {"num_key_value_heads": 2, "rotary_percent": 0.5}, {"openai_gelu": True}, {}]


@pytest.mark.parametrize("options", PRINTED)
def test_megatron_has_every_printed_flag(options, reference_data, tmp_path, capsys):
    stored = reference_data / "megatron/mds-tp1/global_step2/mp_rank_00_model_states.pt"
    under_other_names = {
        "disable_bias_linear",
        "no_bias_gelu_fusion",
        "rotary_position_embeddings_theta",
    }
    write_checkpoint(RandomModel(**options), tmp_path / "run", None)
    assert convert(tmp_path / "run", tmp_path / "out", "megatron") == 0
    line = capsys.readouterr().out.splitlines()[0].partition("Load it with:")[2]
    names = {word[2:].replace("-", "_") for word in line.split() if word.startswith("--")}
    assert "num_layers" in names
    assert names - under_other_names <= vars(files.load(stored)["args"]).keys()


@pytest.mark.parametrize("options", PRINTED)
def test_the_printed_flags_describe_the_written_model(options, tmp_path, capsys):
    write_checkpoint(RandomModel(**options), tmp_path / "run", None)
    assert convert(tmp_path / "run", tmp_path / "out", "megatron") == 0
    words = capsys.readouterr().out.splitlines()[0].partition("Load it with:")[2].split()
    config = read_requests([*words, "--vocab-size", "300"])[0].config().model
    written = open_source(str(tmp_path / "out")).model_config
    assert behaviour(config) == behaviour(written) and tensor_specs(config) == tensor_specs(written)
    assert config.padded_vocab_size(1) == 384
    assert ("--no-bias-gelu-fusion" in words) == (not options)  # for exact GELU alone
