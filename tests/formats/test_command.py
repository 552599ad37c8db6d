"""The flags of `convert`, and that its checks catch what they are for."""

import dataclasses

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_lite.families.llama import NAMES
from megatron_lite.formats import verify
from megatron_lite.formats.checkpoint.store import write_checkpoint
from megatron_lite.formats.exporting import ExportOptions
from megatron_lite.formats.hf.export import export_hf
from megatron_lite.formats.hf.source import HfSource
from megatron_lite.formats.source import HubDetails, Progress
from megatron_lite.formats.sources import open_source
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import ByteTokenizer
from tests.formats.models import (
    LLAMA,
    RandomModel,
    assert_same_tensors,
    convert,
    edit_json,
    read_json,
    refusal,
    stored_tensors,
)


@pytest.mark.parametrize("to", ["hf", "native", "megatron"])
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("float16", torch.float16)])
def test_dtype_rounds_every_weight(to, name, dtype, llama, tmp_path):
    assert convert(llama, tmp_path / "middle", to, "--dtype", name) == 0
    assert convert(tmp_path / "middle", tmp_path / "out", "hf", "--no-verify") == 0
    rounded = {key: tensor.to(dtype) for key, tensor in stored_tensors(llama).items()}
    assert_same_tensors(stored_tensors(tmp_path / "out"), rounded)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").dtype == dtype


def test_a_config_that_misstates_its_dtype_rounds_nothing(llama, tmp_path):
    edit_json(llama / "config.json", dtype="bfloat16")
    assert convert(llama, tmp_path / "ours", "native") == 0
    assert convert(tmp_path / "ours", tmp_path / "out") == 0
    assert_same_tensors(stored_tensors(tmp_path / "out"), stored_tensors(llama))


def test_a_weight_that_overflows_the_dtype_is_refused(tmp_path):
    source = RandomModel()
    source.weights["layers.1.mlp.up.weight"][0, 0] = -1e5
    with pytest.raises(UserError, match=r"layers.1.mlp.up.weight has values too large for float16"):
        export_hf(source, tmp_path / "out", ExportOptions(dtype="float16"))


def test_iteration_chooses_the_checkpoint(tmp_path, capsys):
    for step in (5, 10):
        source = RandomModel(**LLAMA)
        source.progress = Progress(iteration=step)
        source.weights["head.norm.weight"].fill_(step)
        write_checkpoint(source, tmp_path / "run", ByteTokenizer())
    for flags, step in [([], 10), (["--iteration", 5], 5), (["--load-tag", "iter_0000005"], 5)]:
        assert convert(tmp_path / "run", tmp_path / "out", "hf", "--overwrite", *flags) == 0
        assert stored_tensors(tmp_path / "out")["model.norm.weight"][0] == step
    message = refusal(capsys, tmp_path / "run", tmp_path / "none", "hf", "--iteration", 7)
    assert "no checkpoint 7" in message and "iter_0000005, iter_0000010" in message

    last = tmp_path / "run/iter_0000010"
    assert "no checkpoint 5" in refusal(capsys, last, tmp_path / "none", "hf", "--iteration", 5)
    assert open_source(str(last), tag="10").path == open_source(str(last), tag=last.name).path


def test_a_tokenizer_is_supplied_or_replaced(llama, reference_data, tmp_path, capsys):
    model = reference_data / "megatron/tokenizer.model"
    assert convert(llama, tmp_path / "out", "hf", "--tokenizer-model", model) == 0
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "out")) == 300
    for file in ("config.json", "generation_config.json"):
        assert read_json(tmp_path / "out" / file)["eos_token_id"] == 2
    flags = ["--tokenizer-model", reference_data / "llama2-tokenizer.model"]
    assert "32,000 tokens" in refusal(capsys, llama, tmp_path / "other", "hf", *flags)


@pytest.mark.parametrize("flags", [[], ["--dtype", "bf16"]])
def test_a_replaced_tokenizer_takes_its_ids_with_it_through_our_format(flags, llama, tmp_path):
    other = ByteTokenizer().to_hf()
    other.add_special_tokens({"eos_token": "<stop>"})
    other.save_pretrained(tmp_path / "tokenizer")
    flags = [*flags, "--tokenizer-model", tmp_path / "tokenizer"]
    assert convert(llama, tmp_path / "first", "native") == 0
    assert convert(tmp_path / "first", tmp_path / "ours", "native", *flags) == 0
    assert convert(tmp_path / "ours", tmp_path / "out") == 0
    for file in ("config.json", "generation_config.json"):
        assert read_json(tmp_path / "out" / file)["eos_token_id"] == 257


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tensor-model-parallel-size", 2], "only for --to megatron"),
        (["--push-to-hub", ""], "only for --to hf"),
        (["--iteration", 1, "--load-tag", "x"], "Pass one"),
        (["--merge-lora"], "only for --to hf"),
        (["--iteration", 1], "no checkpoint 1"),
        (["--first-copy"], "that Megatron wrote"),
        (["--add-tokens", "<x>"], "--add-tokens"),
        (["--merge-file", "merges.txt"], "--vocab-file"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(flags, message, llama, tmp_path, capsys):
    assert message in refusal(capsys, llama, tmp_path / "out", "native", *flags)


def test_what_is_no_model_is_told_apart(llama, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    assert "holds no model" in refusal(capsys, tmp_path / "empty", tmp_path / "out")
    assert "does not exist" in refusal(capsys, tmp_path / "typo", tmp_path / "out")
    assert "is a file" in refusal(capsys, llama / "config.json", tmp_path / "out")
    (llama / "config.json").write_text('{"model_type": "lla')
    assert "not valid JSON" in refusal(capsys, llama, tmp_path / "out")


def test_a_flipped_bit_in_our_checkpoint_is_caught(tmp_path, capsys):
    files = (write_checkpoint(RandomModel(), tmp_path / "run", None) / "weights").iterdir()
    [file] = (file for file in files if "layers.0.mlp.up.bias" in load_file(file))
    tensors = load_file(file)
    tensors["layers.0.mlp.up.bias"] = -tensors["layers.0.mlp.up.bias"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file.with_suffix(".new"))
    file.with_suffix(".new").replace(file)
    assert "checksum" in refusal(capsys, tmp_path / "run", tmp_path / "out")


@pytest.mark.parametrize("to", ["hf", "native"])
def test_a_wrong_name_table_is_caught_by_transformers(to, llama, tmp_path, capsys, monkeypatch):
    """Swapped in both directions, the tensors read back alike, so only the logits can tell."""
    source = llama
    if to == "hf":
        source = write_checkpoint(open_source(str(llama)), tmp_path / "run", None)
    table, gate, up = NAMES.modules, "layers.{}.mlp.gate", "layers.{}.mlp.up"
    for ours, theirs in {gate: table[up], up: table[gate]}.items():
        monkeypatch.setitem(table, ours, theirs)
    assert "the logits differ by" in refusal(capsys, source, tmp_path / "out", to)
    assert convert(source, tmp_path / "out", to, "--no-verify") == 0
    assert "Logits: not compared" in capsys.readouterr().out


@pytest.mark.parametrize("to", ["hf", "native"])
def test_a_large_embedding_is_compared_by_its_first_rows(to, llama, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(verify, "EMBEDDING_LIMIT", 100 * 32)
    edit_json(llama / "config.json", pad_token_id=299)
    assert convert(llama, tmp_path / "out", to) == 0
    assert "over the first 100 ids" in capsys.readouterr().out
    assert len(open_source(str(tmp_path / "out")).weight("head.output.weight")) == 300


def test_a_tensor_or_setting_that_changes_on_the_way_is_caught(tmp_path, monkeypatch):
    source, read, opened = RandomModel(**LLAMA), HfSource.weight, HfSource.__init__
    with monkeypatch.context() as patch, pytest.raises(UserError, match="was not read back"):
        patch.setattr(HfSource, "weight", lambda self, name: read(self, name) * 1.000001)
        export_hf(source, tmp_path / "out", ExportOptions(compare_logits=False))

    def open_with_another_base(self, location):
        opened(self, location)
        self.model_config = dataclasses.replace(self.model_config, layernorm_epsilon=1e-6)

    monkeypatch.setattr(HfSource, "__init__", open_with_another_base)
    with pytest.raises(UserError, match="lost --layernorm-epsilon"):
        export_hf(source, tmp_path / "out", ExportOptions(compare_logits=False))


def test_names_stay_text_in_the_model_card(tmp_path):
    source = RandomModel()
    source.hub_details = lambda: HubDetails(datasets=["a\n---\n<img src=x>|b"], licenses=["mit"])
    export_hf(source, tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert "| Data | a --- \\<img src=x\\>\\|b |\n| Licences of the data | mit |" in card
