"""transformers, given only the export, stops where the tuned model ends its turn."""

import peft
import pytest
import torch
import transformers

from megatron_lite.chat.examples import ExampleMaker
from megatron_lite.config.sections.finetune import FinetuneConfig
from megatron_lite.tokenizer import ByteTokenizer
from tests.backends.tiny_transformers import job, load, save_tiny
from tests.chat.chats import chat, real_template, tokenizer_with, write_rows
from tests.formats.models import convert
from tests.support import train

TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>{% endif %}"
)
SPECIAL = ["<|spare|>", "<|turn|>", "<|stop|>"]


def base_model(folder, architecture, special=SPECIAL):
    """Like Qwen's: it has a chat template, and its EOS is the one that ends a document."""
    tokenizer = ByteTokenizer().to_hf()
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    save_tiny(folder, architecture, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    return folder


def tune(folder, run, **options):
    rows = write_rows(folder.parent / "chats.jsonl", [chat("Hi", "Yo")])
    values = {"train_data": rows, "valid_data": None, "eval_iters": 0, "chat_template": None}
    values |= {"global_batch_size": 1, "train_iters": 25, "lr": 0.02, "log_interval": 25}
    train(job(folder, run, export_hf=True, **values | options))
    return run / "hf"


def reply(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        chat("Hi")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**prompt, max_new_tokens=20, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])


@pytest.mark.parametrize("architecture", ["llama", "phi"])  # on our decoder, and not
@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE + "{# eos_token #}"], ids=["", "file"])
def test_an_end_of_turn_that_is_not_the_eos(tmp_path, architecture, template):
    options = {}
    if template != TEMPLATE:  # A template that mentions the EOS keeps the base's.
        (tmp_path / "t.jinja").write_text(template)
        options["chat_template"] = tmp_path / "t.jinja"
    export = tune(base_model(tmp_path / "model", architecture), tmp_path / "run", **options)
    assert reply(load(export), export) == "Yo<|stop|>"


@pytest.mark.parametrize("own", [True, False])
def test_an_end_marker_that_is_no_token_becomes_one(tmp_path, own):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    folder = base_model(tmp_path / "model", "llama", special=[])
    export = tune(folder, tmp_path / "run", chat_template=None if own else tmp_path / "t.jinja")
    assert reply(load(export), export) == "Yo<|stop|>"


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])  # untied, and tied
def test_lora_trains_the_special_rows_that_the_base_never_did(tmp_path, architecture):
    folder = base_model(tmp_path / "model", architecture)
    base = load(folder)
    with torch.no_grad():
        for table in (base.get_input_embeddings().weight, base.get_output_embeddings().weight):
            table[-3:] = table[:-3].mean(dim=0)
    base.save_pretrained(folder)
    adapter = tune(folder, tmp_path / "run", lora_rank=4)

    assert convert(tmp_path / "run", tmp_path / "merged", "hf", "--merge-lora") == 0
    merged = load(tmp_path / "merged")
    assert reply(merged, tmp_path / "merged") == "Yo<|stop|>"
    changed = (merged.lm_head.weight != base.lm_head.weight).any(dim=1)
    assert changed.tolist() == [False] * (len(changed) - 2) + [True] * 2  # not the unused spare

    # Both loaders take the base's settings, whatever the adapter's folder holds.
    settings = transformers.GenerationConfig.from_pretrained(adapter)
    loaders = [peft.AutoPeftModelForCausalLM]
    if not transformers.__version__.startswith("5.17."):  # Its loader passes over trained rows.
        loaders.append(transformers.AutoModelForCausalLM)
    for loader in loaders:
        adapted = loader.from_pretrained(adapter, generation_config=settings)
        assert reply(adapted, adapter) == "Yo<|stop|>", loader


def test_lora_leaves_special_rows_that_were_trained(tmp_path):
    adapter = tune(base_model(tmp_path / "m", "llama"), tmp_path / "r", lora_rank=4, train_iters=1)
    assert peft.LoraConfig.from_pretrained(adapter).trainable_token_indices is None


def test_a_token_that_also_ends_the_reasoning_does_not_end_the_reply():
    maker = ExampleMaker(tokenizer_with(real_template("gptoss")), FinetuneConfig())
    ends = {maker.encoder.spelling(index) for index in maker.end_of_turn_ids}
    assert ends == {"</s>", "<|return|>", "<|call|>"}
