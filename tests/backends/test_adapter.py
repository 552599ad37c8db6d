import json
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers

from megatron_lite import main
from tests.backends.tiny_transformers import job, load, reference_loss, save_tiny
from tests.chat.chats import sums
from tests.formats.models import assert_same_tensors, convert, gap, refusal, stored_tensors
from tests.support import series, train, weights

VALID = sums(4, 12)


def merge(run, output, *flags):
    return convert(run, output, "hf", "--merge-lora", *flags)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "t5"])
def test_adapters_resume_load_in_peft_and_merge(tmp_path, architecture):
    folder, run = save_tiny(tmp_path / "model", architecture), tmp_path / "run"
    options = {"lora_rank": 4, "lr": 0.02, "train_iters": 4, "export_hf": True}
    train(job(folder, tmp_path / "whole", **options))
    train(job(folder, run, exit_interval=2, **options))
    train(job(folder, run, **options))
    assert series(run) == series(tmp_path / "whole")
    assert series(run)[0] == pytest.approx(reference_loss(load(folder)).item(), abs=1e-4)
    assert all(".lora_" in name for name in weights(run))

    before, *_, after = series(run, "valid_loss")
    assert after < before - 0.01
    adapted = peft.PeftModel.from_pretrained(load(folder), run / "hf")
    assert reference_loss(adapted, VALID).item() == pytest.approx(after, abs=1e-4)
    assert merge(run, tmp_path / "merged") == 0
    assert reference_loss(load(tmp_path / "merged"), VALID).item() == pytest.approx(after, abs=1e-4)


def test_the_defaults_and_the_flags_reach_peft(tmp_path):
    folder = save_tiny(tmp_path / "model", "llama")
    chosen = {"lora_alpha": 3, "lora_dropout": 0.5, "lora_target_modules": "q_proj"}
    found = {}
    for name, options in {"default": {}, "chosen": chosen}.items():
        train(job(folder, tmp_path / name, lora_rank=4, train_iters=1, export_hf=True, **options))
        stated = json.loads((tmp_path / name / "hf/adapter_config.json").read_text())
        layers = {tensor.split(".")[-4] for tensor in weights(tmp_path / name)}
        found[name] = (stated["r"], stated["lora_alpha"], stated["lora_dropout"], len(layers))
        assert stated["base_model_name_or_path"] == str(folder)
    assert found == {"default": (4, 8, 0.0, 7), "chosen": (4, 3, 0.5, 1)}


@pytest.mark.parametrize("architecture", ["qwen2", "phi"])  # tied, and not
def test_a_base_model_learns_chatml_tokens_under_lora(tmp_path, architecture):
    folder, run = save_tiny(tmp_path / "model", architecture), tmp_path / "run"
    train(job(folder, run, lora_rank=4, lr=0.02, chat_template=None, export_hf=True))
    assert merge(run, tmp_path / "merged") == 0
    assert merge(run / "hf", tmp_path / "again") == 0
    assert_same_tensors(stored_tensors(tmp_path / "again"), stored_tensors(tmp_path / "merged"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "hf")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run / "hf")
    merged = load(tmp_path / "merged")
    assert tokenizer.eos_token == "<|im_end|>"
    assert tokenizer.eos_token_id in merged.generation_config.eos_token_id
    old, new = (model.get_output_embeddings().weight for model in (load(folder), merged))
    assert new[: len(old)].equal(old)
    assert not torch.allclose(new[-1], old.mean(dim=0), atol=1e-3)

    for model in (adapted, merged):
        total = count = 0
        for row in VALID:
            asked = [{"role": "user", "content": row["prompt"]}]
            prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
            answer = tokenizer.encode(row["response"] + "<|im_end|>")
            labels = torch.tensor([[-100] * len(prompt) + answer])
            total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
            count += len(answer)
        assert total / count == pytest.approx(series(run, "valid_loss")[-1], abs=1e-4)


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_qlora_trains_over_really_quantized_weights(tmp_path, bits):
    folder, run = save_tiny(tmp_path / "model", "llama"), tmp_path / "run"
    options = {"lora_rank": 4, "lr": 0.02, "quantize": bits, "export_hf": True}
    train(job(folder, run, exit_interval=2, **options))
    train(job(folder, run, **options))
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    quantization = transformers.BitsAndBytesConfig(**{f"load_in_{bits}": True}, **settings)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization, device_map="cpu"
    )
    first = series(run)[0]
    assert abs(first - reference_loss(load(folder)).item()) > 1e-4
    assert first == pytest.approx(reference_loss(base.train()).item(), abs=1e-4)
    before, *_, after = series(run, "valid_loss")
    assert after < before - 0.01
    adapted = peft.PeftModel.from_pretrained(base, run / "hf").train()
    assert reference_loss(adapted, VALID).item() == pytest.approx(after, abs=1e-4)


def test_a_bf16_base_gets_adapters_in_full_precision(tmp_path):
    folder, run = save_tiny(tmp_path / "model", "llama", dtype="bfloat16"), tmp_path / "run"
    train(job(folder, run, lora_rank=4, bf16=True, chat_template=None, export_hf=True))
    written = safetensors.torch.load_file(run / "hf/adapter_model.safetensors").values()
    assert sorted(t.sum() for t in written) == sorted(t.sum() for t in weights(run).values())


@pytest.mark.parametrize("template", ["none", None])  # The built-in one adds tokens.
def test_an_adapter_on_a_tied_output_layer_stays_out_of_the_embedding(tmp_path, template):
    folder, run = save_tiny(tmp_path / "model", "qwen2"), tmp_path / "run"
    options = {"lora_rank": 4, "lr": 0.02, "lora_target_modules": "lm_head", "export_hf": True}
    train(job(folder, run, chat_template=template, **options))
    assert merge(run, tmp_path / "merged") == 0
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run / "hf")
    tokens = torch.arange(adapted.config.vocab_size)[None, -40:]
    assert gap(load(tmp_path / "merged"), adapted, tokens) < 1e-4


def test_new_tokens_and_an_adapter_cannot_share_an_untied_output_layer(tmp_path, capsys):
    options = {"lora_rank": 4, "lora_target_modules": "lm_head", "chat_template": None}
    assert main(["train", *job(save_tiny(tmp_path / "model", "phi"), None, **options)]) == 2
    assert "--lora-target-modules" in capsys.readouterr().err


def test_an_export_draws_no_progress_bar_and_spares_the_base(tmp_path, capfd):
    folder, run = tmp_path / "model", tmp_path / "run"
    assert convert(save_tiny(tmp_path / "original", "llama"), folder, "hf", "--no-verify") == 0
    train(job(folder, run, lora_rank=4, train_iters=1))
    capfd.readouterr()
    assert merge(run, tmp_path / "merged") == 0
    assert "%|" not in capfd.readouterr().err
    assert merge(run, folder, "--overwrite") == 2
    assert "both an input" in capfd.readouterr().err


def test_a_tokenizer_that_the_model_has_no_rows_for_is_refused(tmp_path, capsys):
    folder, run = save_tiny(tmp_path / "model", "llama"), tmp_path / "run"
    train(job(folder, run, lora_rank=4, train_iters=1))
    larger = transformers.AutoTokenizer.from_pretrained(folder)
    larger.add_tokens(["<new>"])
    larger.save_pretrained(tmp_path / "tokenizer")
    flags = ("--tokenizer-model", tmp_path / "tokenizer")
    assert "only 257 embedding rows" in refusal(capsys, run, tmp_path / "out", "hf", *flags)


def test_a_missing_package_is_an_error_and_no_fallback(tmp_path, capsys, monkeypatch):
    arguments = job(save_tiny(tmp_path / "model", "llama"), None, lora_rank=4, quantize="4bit")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert main(["train", *arguments]) == 2
    assert "--quantize needs the package bitsandbytes" in capsys.readouterr().err


def test_adapters_refuse_a_base_that_was_replaced(tmp_path, capsys):
    folder = save_tiny(tmp_path / "model", "llama")
    train(job(folder, tmp_path / "run", lora_rank=4, train_iters=1))
    save_tiny(folder, "llama", initializer_range=0.05)
    assert merge(tmp_path / "run", tmp_path / "merged") == 2
    assert "is gone or has changed" in capsys.readouterr().err
