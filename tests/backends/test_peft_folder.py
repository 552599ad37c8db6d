"""Adapters that peft saved, with no run of ours behind them."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_lite import main
from tests.backends.tiny_transformers import load, reference_loss, save_tiny
from tests.formats.models import convert, edit_json, refusal, stored_tensors

MERGE = ("hf", "--merge-lora")


def save_adapter(folder, architecture, **settings):
    """A random adapter in <folder>/adapter, over <folder>/base."""
    base = load(save_tiny(folder / "base", architecture))
    settings = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | settings
    adapted = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
    adapted.save_pretrained(folder / "adapter")
    return adapted


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {}),
        ("phi", {"use_dora": True}),
        ("t5", {}),
        ("qwen2", {"target_modules": ["lm_head"]}),  # tied to the embedding
        ("qwen2", {"target_modules": ["embed_tokens", "q_proj"]}),
    ],
)
def test_the_merged_model_computes_what_the_adapter_does(architecture, settings, tmp_path):
    expected = reference_loss(save_adapter(tmp_path, architecture, **settings)).item()
    assert convert(tmp_path / "adapter", tmp_path / "out", *MERGE) == 0
    assert reference_loss(load(tmp_path / "out")).item() == pytest.approx(expected, abs=1e-4)
    assert reference_loss(load(tmp_path / "base")).item() != pytest.approx(expected, abs=1e-3)
    assert (tmp_path / "out/tokenizer.json").exists()
    assert str(tmp_path) not in (tmp_path / "out/README.md").read_text()


def test_the_flags_of_convert_apply(tmp_path, capsys):
    save_adapter(tmp_path, "llama")
    adapter, output = tmp_path / "adapter", tmp_path / "out"
    assert "--merge-lora" in refusal(capsys, adapter, output)
    assert "no checkpoint 1" in refusal(capsys, adapter, output, *MERGE, "--iteration", 1)
    for taken in (adapter, tmp_path / "base"):
        assert convert(adapter, taken, *MERGE, "--overwrite") == 2
        assert "Choose another --output" in capsys.readouterr().err
    assert convert(adapter, output, *MERGE, "--dtype", "bf16") == 0
    assert {tensor.dtype for tensor in stored_tensors(output).values()} == {torch.bfloat16}


def test_tensors_that_find_no_layer_are_not_passed_over(tmp_path, capsys):
    save_adapter(tmp_path, "llama")
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({f"module.{name}": t.clone() for name, t in load_file(file).items()}, file)
    assert "missing adapter keys" in refusal(capsys, file.parent, tmp_path / "out", *MERGE)
    assert main(["generate", "--model", str(file.parent)]) == 2
    assert "missing adapter keys" in capsys.readouterr().err


def test_what_no_plain_model_can_hold_is_refused(tmp_path, capsys):
    adapter, output = tmp_path / "adapter", tmp_path / "out"
    save_adapter(tmp_path, "t5", target_modules=["lm_head"])
    assert "of an encoder-decoder" in refusal(capsys, adapter, output, *MERGE)

    base = save_tiny(tmp_path / "llama", "llama")
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(load(base), prompt).save_pretrained(adapter)
    assert "learned a prompt" in refusal(capsys, adapter, output, *MERGE)

    edit_json(base / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert "is quantized" in refusal(capsys, adapter, output, *MERGE)
