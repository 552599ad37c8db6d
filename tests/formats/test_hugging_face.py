"""Hugging Face models in and out, against transformers."""

import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_lite.formats.hf.export import export_hf
from megatron_lite.formats.sources import open_source
from megatron_lite.runtime.errors import UserError
from tests.formats.models import (
    assert_same_tensors,
    convert,
    edit_json,
    gap,
    hf_model,
    load_hf,
    read_json,
    refusal,
)


def test_what_is_no_weight_crosses_our_format(llama, tmp_path):
    generation = {"do_sample": True, "temperature": 0.6, "eos_token_id": [256, 7]}
    edit_json(llama / "generation_config.json", **generation)
    edit_json(llama / "config.json", pad_token_id=5, attention_dropout=0.25, my_note="kept")
    (llama / "chat_template.jinja").write_text(
        "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    )
    assert convert(llama, tmp_path / "ours", "native") == 0
    assert convert(tmp_path / "ours", tmp_path / "out") == 0

    config = read_json(tmp_path / "out/config.json")
    assert (config["pad_token_id"], config["attention_dropout"]) == (5, 0.25)
    assert (config["my_note"], config["vocab_size"]) == ("kept", 300)
    assert generation.items() <= read_json(tmp_path / "out/generation_config.json").items()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<a>"
    )


def test_shards_are_written_so_that_transformers_loads_them(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_lite.formats.tensor_files.safetensors.SHARD_BYTES", 30_000)
    export_hf(open_source(str(llama)), tmp_path / "out")
    assert len(list(tmp_path.glob("out/model-*-of-*.safetensors"))) > 2
    assert gap(load_hf(tmp_path / "out"), load_hf(llama)) == 0


@pytest.mark.parametrize("zipped", [True, False])
def test_old_files_with_pickles_buffers_and_no_prefix_load(zipped, tmp_path):
    model = hf_model(tmp_path, "gpt2")
    (tmp_path / "model.safetensors").unlink()
    state = {name.removeprefix("transformer."): t for name, t in model.state_dict().items()}
    state["h.0.attn.bias"] = torch.ones(1, 1, 64, 64, dtype=torch.bool)
    state["h.0.mlp.c_fc.weight"] = state["h.0.mlp.c_fc.weight"].T.contiguous().T
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert gap(open_source(str(tmp_path)), model) < 1e-4


def test_a_missing_shard_is_named(llama, tmp_path, capsys):
    shard = sorted(llama.glob("model-*"))[1]
    shard.unlink()
    assert f"missing 1 shard of its index: {shard.name}" in refusal(capsys, llama, tmp_path / "out")


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_shard_is_named(kept, llama, tmp_path, capsys):
    shard = sorted(llama.glob("model-*"))[1]
    shard.write_bytes(shard.read_bytes()[:kept])
    assert f"{shard} is truncated" in refusal(capsys, llama, tmp_path / "out", "native")


def test_a_shard_that_is_cut_short_while_the_model_is_read_is_named(llama):
    source = open_source(str(llama))
    shard = source.tensors["model.norm.weight"].path
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(UserError, match=f"{shard.name} is truncated"):
        source.weight("head.norm.weight")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "lacks tensors that its settings call for: model.layers.2."),
        ({"num_hidden_layers": 1}, "has no place for: model.layers.1."),
        ({"intermediate_size": 64}, "gate_proj.weight is (48, 32), not (64, 32)"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs from its embedding"),
        ({"hidden_size": "wide"}, "hidden_size = 'wide'"),
        ({"rms_norm_eps": None}, "rms_norm_eps = None"),
    ],
)
def test_tensors_must_be_those_of_the_config(changes, message, llama, tmp_path, capsys):
    edit_json(llama / "config.json", **changes)
    assert message in refusal(capsys, llama, tmp_path / "out")


def test_integer_weights_are_not_taken_for_numbers(llama, tmp_path, capsys):
    shard = min(llama.glob("model-*"))
    save_file({name: t.to(torch.int8) for name, t in load_file(shard).items()}, shard)
    assert "Quantized weights" in refusal(capsys, llama, tmp_path / "out")


def test_reading_a_config_and_the_shapes_imports_no_torch(saved_llama):
    program = (
        "import sys; from megatron_lite.formats.sources import open_source; "
        "source = open_source(sys.argv[1]); "
        "print(source.model_config.num_layers, len(source.tensors), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, saved_llama], text=True)
    assert output.split() == ["2", "21", "False"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_a_published_model_goes_in_and_out_bit_for_bit(name, tmp_path):
    assert convert(name, tmp_path / "ours", "native") == 0
    assert convert(tmp_path / "ours", tmp_path / "out") == 0
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(place, dtype="auto").state_dict()
        for place in (name, tmp_path / "out")
    )
    assert_same_tensors(before, after)

    text = "Now is the winter of our discontent\nMade glorious summer by this sun of York; "
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.encode(text) == tokenizer.encode(text)
    ours, theirs = open_source(str(tmp_path / "ours")), load_hf(name)
    difference = gap(ours, theirs, torch.tensor([tokenizer.encode(text * 8)]))
    print(f"{name}: logits differ by {difference:.1e}")
    assert difference < 1e-3
    shutil.rmtree(tmp_path)
