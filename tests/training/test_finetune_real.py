"""Published models on GSM8K, and a model of our own that learns to call a tool."""

import json
import re

import peft
import pytest
import torch
import transformers

from megatron_lite import main
from tests import support
from tests.backends.tiny_transformers import load
from tests.chat.chats import SMOLLM, call, read_rows, write_rows
from tests.support import series, train, train_on_ranks

pytestmark = pytest.mark.slow
T5 = "google-t5/t5-small"


def transformers_loss(model, tokenizer, rows):
    """Unpacked, with labels made here from transformers' own rendering."""
    total = count = 0
    for row in rows:
        if model.config.is_encoder_decoder:
            ids, labels = tokenizer.encode(row["question"]), tokenizer.encode(row["answer"])
            trained = len(labels)
        else:
            asked = [{"role": "user", "content": row["question"]}]
            prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
            answer = tokenizer.encode(row["answer"] + "<|im_end|>")
            ids, labels, trained = prompt + answer, [-100] * len(prompt) + answer, len(answer)
        with torch.no_grad():
            loss = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
        total, count = total + loss.item() * trained, count + trained
    return total / count


def gsm8k_job(folder, save, train_rows, valid_rows, **options):
    unset = ("data_path", "split", "tokenizer_type", "vocab_size", "make_vocab_size_divisible_by")
    values = dict.fromkeys(unset) | {
        "train_data": write_rows(folder / "train.jsonl", train_rows),
        "valid_data": write_rows(folder / "valid.jsonl", valid_rows),
        "data_cache_path": folder / "cache",
        "seq_length": 384,
        "micro_batch_size": 1,
        "global_batch_size": 2,
        "train_iters": 3,
        "eval_iters": 4,
        "no_save_optim": True,
    }
    return support.job(None, save, {}, **values | options)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (SMOLLM, {"lr": 5e-5}),
        (SMOLLM, {"lr": 1e-3, "lora_rank": 8}),
        (SMOLLM, {"lr": 1e-3, "lora_rank": 8, "quantize": "4bit"}),
        (T5, {"lr": 1e-3, "micro_batch_size": 2, "global_batch_size": 4}),
    ],
    ids=["full", "lora", "qlora", "t5"],
)
def test_gsm8k_on_one_rank_and_on_two(tmp_path, reference_data, model, options):
    rows = read_rows(reference_data / "gsm8k-train.jsonl")
    valid, one, two = rows[:4], tmp_path / "one", tmp_path / "two"
    train(gsm8k_job(tmp_path, one, rows[4:200], valid, hf_model=model, **options))
    jobs = [gsm8k_job(tmp_path, two, rows[4:200], valid, hf_model=model, **options)]
    train_on_ranks(2, jobs, tmp_path / "logs")
    before, after = series(one, "valid_loss")
    print(f"validation: one rank {before}, {after}; two ranks {series(two, 'valid_loss')}")
    assert after < before
    assert series(two, "valid_loss") == pytest.approx([before, after], abs=1e-3)

    if "lora_rank" not in options:
        tuned = load(two / "hf").float()
    else:
        nf4 = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
        }
        quantized = {
            "quantization_config": transformers.BitsAndBytesConfig(**nf4),
            "device_map": "cpu",
        }
        base = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, **(quantized if "quantize" in options else {})
        )
        # In eval mode some processors repack 4-bit weights for bf16. The model has no dropout.
        tuned = peft.PeftModel.from_pretrained(base, two / "hf").train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(two / "hf")
    expected = series(two, "valid_loss")[-1]
    assert transformers_loss(tuned, tokenizer, valid) == pytest.approx(expected, abs=1e-4)


def test_smollms_first_step_is_transformers_loss(tmp_path, reference_data):
    rows, run = read_rows(reference_data / "gsm8k-train.jsonl"), tmp_path / "run"
    options = {"seq_length": 1024, "global_batch_size": 1, "train_iters": 1, "eval_iters": 0}
    train(
        gsm8k_job(tmp_path, run, rows[:4], rows[4:5], hf_model=SMOLLM, no_export_hf=True, **options)
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    expected = transformers_loss(
        model, transformers.AutoTokenizer.from_pretrained(SMOLLM), rows[:4]
    )
    print(f"first step: ours {series(run)}, transformers {expected}")
    assert (series(run, "examples"), series(run)) == ([4], [pytest.approx(expected, abs=1e-4)])


def test_a_model_pretrained_here_learns_to_call_a_tool(tmp_path, capsys):
    from pydoc_data.topics import topics

    text = write_rows(tmp_path / "text.jsonl", [{"text": topic} for topic in topics.values()])
    common = dict.fromkeys(["data_path", "vocab_size", "split"]) | {
        "data_cache_path": tmp_path / "cache",
        "seq_length": 320,
        "micro_batch_size": 4,
        "global_batch_size": 4,
        "eval_iters": 1,
        "eval_interval": 1000,
        "log_interval": 50,
    }
    model = support.LLAMA | {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 128}
    pretraining = {"train_data": text, "tokenizer_type": "ByteTokenizer", "train_iters": 50}
    train(support.job(None, tmp_path / "base", model, **common | pretraining))

    cities, tools = ["Oslo", "Lima", "Bern"], [{"name": "weather"}]
    forms = ["Weather in {}?", "Rain in {}?", "Sun in {}?", "Is it cold in {}?", "Snow in {}?"]
    rows = [
        {
            "tools": tools,
            "messages": [{"role": "user", "content": form.format(city)}, call(city=city)],
        }
        for form in forms
        for city in cities
    ]
    tuning = {"train_data": write_rows(tmp_path / "calls.jsonl", rows), "split": "100,0"}
    tuning |= {"load": tmp_path / "base", "finetune": True, "tokenizer_type": None}
    train(support.job(None, tmp_path / "tuned", {}, **common | tuning | {"train_iters": 800}))

    (tmp_path / "tools.json").write_text(json.dumps(tools))
    capsys.readouterr()
    asked = ["--chat", "--prompt=Wind in Lima?", f"--tools={tmp_path / 'tools.json'}"]
    assert main(["generate", f"--model={tmp_path / 'tuned'}", *asked, "--temperature=0"]) == 0
    answer = capsys.readouterr().out
    found = re.fullmatch(r"<tool_call>(.*)</tool_call>", answer.strip(), re.DOTALL)
    assert found, answer
    emitted = json.loads(found[1])
    print(emitted)
    assert emitted == {"name": "weather", "arguments": {"city": "Lima"}}
