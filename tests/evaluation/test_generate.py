import io
import json
import shutil

import pytest
import torch

from megatron_lite.formats.checkpoint.store import write_checkpoint
from megatron_lite.formats.source import Progress
from megatron_lite.formats.sources import open_source
from megatron_lite.tokenizer import ByteTokenizer, from_hf
from tests.evaluation.files import run, write_rows
from tests.evaluation.scripted import scripted
from tests.formats.models import edit_json

PROMPTS = ["To be, or not to be", "a", "def f(x):"]
EOD = 256


@pytest.fixture
def generate(capsys):
    def samples(model, *flags):
        capsys.readouterr()
        assert run("generate", "--model", model, "--json", "--max-new-tokens", 12, *flags) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return samples


@torch.no_grad()
def greedy(network, text, count=12, context=None):
    """One prompt alone and with no cache."""
    prompt, new, start = list(text.encode()), [], 0
    while len(new) < count:
        if network.config.is_encoder_decoder:
            inputs = {"input_ids": [*prompt, EOD], "decoder_input_ids": [0, *new]}
        else:
            if context and len(prompt + new) - start > context:
                start = len(prompt + new) - context * 3 // 4
            inputs = {"input_ids": (prompt + new)[start:]}
        logits = network(**{key: torch.tensor([ids]) for key, ids in inputs.items()}).logits
        if (token := logits[0, -1, : EOD + 1].argmax().item()) == EOD:
            break
        new.append(token)
    return new


def tokens_of(samples):
    return [sample["tokens"] for sample in samples]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "phi", "gpt_bigcode", "t5"])
def test_a_cached_batch_equals_each_prompt_alone_in_transformers(tiny, generate, kind):
    folder, network = tiny(kind)
    samples = generate(folder, "--prompt", *PROMPTS, "--temperature", 0)
    assert tokens_of(samples) == [greedy(network, text) for text in PROMPTS]
    assert len({token for tokens in tokens_of(samples) for token in tokens}) > 3


@pytest.mark.parametrize("kind", ["gpt2", "gpt_bigcode"])
def test_the_context_slides_for_each_row_by_itself(tiny, generate, kind):
    folder, network = tiny(kind)
    prompts = ["abc" * 30, "abcde" * 17, "xy" * 70, "a"]
    samples = generate(folder, "--prompt", *prompts, "--temperature", 0, "--max-new-tokens", 40)
    assert tokens_of(samples) == [greedy(network, text, 40, context=96) for text in prompts]


@pytest.mark.parametrize("kind", ["llama", "phi", "t5"])
def test_a_sample_depends_on_the_seed_and_not_on_its_batch(tiny, generate, kind):
    # The stop texts end rows at different steps.
    flags = (tiny(kind)[0], "--prompt", *PROMPTS, "--temperature", 30, "--stop", *"abcdefghijklmn")
    samples = generate(*flags, "--num-samples", 3)
    assert len({len(tokens) for tokens in tokens_of(samples)}) > 2
    assert len({tuple(tokens) for tokens in tokens_of(samples)}) == 9
    assert generate(*flags, "--num-samples", 3, "--batch-size", 2) == samples
    assert generate(*flags, "--batch-size", 1) == samples[::3]
    assert generate(*flags, "--seed", 1) != samples[::3]


@pytest.mark.parametrize("flags", [("--top-k", 1), ("--top-p", 0), ("--temperature", 1e-9)])
def test_the_narrowest_sampling_is_greedy(tiny, generate, flags):
    folder, network = tiny("llama")
    assert generate(folder, "--prompt", "a", *flags)[0]["tokens"] == greedy(network, "a")
    assert generate(folder, "--prompt", "a")[0]["tokens"] != greedy(network, "a")


@pytest.mark.parametrize("kind", ["llama", "phi"])
def test_of_a_generation_config_only_the_end_tokens_count(tiny, generate, tmp_path, kind):
    folder, network = tiny(kind)
    expected = greedy(network, "a", 30)
    end = list(dict.fromkeys(expected))[-1]
    shutil.copytree(folder, tmp_path / "model")
    settings = {"eos_token_id": [EOD, end], "num_beams": 2, "suppress_tokens": expected[:1]}
    (tmp_path / "model/generation_config.json").write_text(json.dumps(settings))
    [sample] = generate(tmp_path / "model", "--prompt=a", "--temperature=0", "--max-new-tokens=30")
    assert (sample["tokens"], sample["ended_by"]) == (expected[: expected.index(end)], "end token")


def test_our_checkpoints_by_run_folder_and_by_tag(tiny, generate, tmp_path, capsys):
    for iteration, kind in [(1, "gpt2"), (2, "llama")]:
        source = open_source(str(tiny(kind)[0]))
        source.progress = Progress(iteration)
        write_checkpoint(source, tmp_path, ByteTokenizer() if iteration == 2 else None)
    flags = ("--prompt", "a", "--temperature", 0, "--device", "cpu")
    assert generate(tmp_path, *flags)[0]["tokens"] == greedy(tiny("llama")[1], "a")
    assert run("generate", "--model", tmp_path, "--load-tag", 1) == 2
    assert "holds no tokenizer" in capsys.readouterr().err
    older = generate(tmp_path, *flags, "--load-tag", 1, "--tokenizer-type", "ByteTokenizer")
    assert older[0]["tokens"] == greedy(tiny("gpt2")[1], "a")


def test_a_peft_adapter_is_applied_to_its_base(tiny, generate, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    folder, base = tiny("llama")
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).eval()
    adapted.save_pretrained(tmp_path)
    samples = generate(tmp_path, "--prompt", *PROMPTS, "--temperature", 0)
    assert tokens_of(samples) == [greedy(adapted, text) for text in PROMPTS]
    assert tokens_of(samples) != [greedy(base, text) for text in PROMPTS]


def test_plain_output_is_the_prompt_and_its_continuation(tiny, generate, monkeypatch, capsys):
    folder = tiny("llama")[0]
    [sample] = generate(folder, "--prompt", "Once\nupon")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfOnce\r\nupon")))
    assert run("generate", "--load", folder, "--prompt-file", "-", "--max-new-tokens", 12) == 0
    assert capsys.readouterr().out == f"Once\nupon{sample['completion']}\n"
    assert len(generate(folder)[0]["tokens"]) == 12


TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<go>{{ m.role }} {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<go>assistant {% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "now", "description": "The time."}}]


@pytest.fixture
def chatting(monkeypatch):
    """A tokenizer with a template, and the prompts that a model that says hi was given."""
    hf = ByteTokenizer().to_hf()
    hf.add_tokens(["<go>", "<end>", "[CALL]"], special_tokens=True)
    hf.chat_template = TEMPLATE
    seen = []
    model = scripted(from_hf(hf), lambda ids: seen.append(ids) or hf.encode("[CALL]hi<end>more"))
    monkeypatch.setattr("megatron_lite.evaluation.loading.load_model", lambda config: model)
    return hf, seen


def test_a_chat_with_tools_is_rendered_as_transformers_does(chatting, generate, tmp_path):
    hf, seen = chatting
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Time?"}]
    tools = tmp_path / "tools.json"
    tools.write_text(json.dumps(TOOLS, indent=2))
    [sample] = generate("m", "--prompt", "Time?", "--system", "Be brief.", "--tools", tools)
    assert sample["completion"] == "[CALL]hi"
    generate(
        "m", "--messages", write_rows(tmp_path / "c", [{"messages": messages, "tools": TOOLS}])
    )
    text = hf.apply_chat_template(messages, TOOLS, add_generation_prompt=True, tokenize=False)
    assert seen == [hf.encode(text)] * 2


def test_a_final_answer_in_the_file_is_not_shown_to_the_model(chatting, generate, tmp_path):
    hf, seen = chatting
    turns = [{"role": "user", "content": "Time?"}, {"role": "assistant", "content": "Noon."}]
    for row in ({"messages": turns}, {"question": "Time?", "answer": "Noon."}):
        generate("m", "--messages", write_rows(tmp_path / "c", [row | {"tools": TOOLS}]))
    text = hf.apply_chat_template(turns[:1], TOOLS, add_generation_prompt=True, tokenize=False)
    assert seen == [hf.encode(text)] * 2


def test_every_chat_of_a_one_line_array_is_answered_with_the_shared_flags(
    chatting, generate, tmp_path
):
    hf, seen = chatting
    rows = [{"question": text, "answer": "-", "system": None, "tools": None} for text in "ab"]
    (tmp_path / "chats.json").write_text(json.dumps(rows))
    shared = ("--system", "Be brief.", "--tools", write_rows(tmp_path / "tools", TOOLS))
    assert len(generate("m", "--messages", tmp_path / "chats.json", *shared)) == 2
    for tokens, text in zip(seen, "ab", strict=True):
        turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
        chat = hf.apply_chat_template(turns, TOOLS, add_generation_prompt=True, tokenize=False)
        assert tokens == hf.encode(chat)


def test_end_tokens_come_from_config_json_where_nothing_else_states_them(tiny, generate, tmp_path):
    folder = shutil.copytree(tiny("llama")[0], tmp_path / "model")
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", eos_token_id=list(range(257)))
    assert generate(folder, "--prompt", "a")[0]["tokens"] == []


def test_a_control_token_typed_in_a_chat_stays_text(chatting, generate):
    hf, seen = chatting
    generate("m", "--chat", "--prompt", "What is <end>?")
    assert seen[0].count(hf.convert_tokens_to_ids("<end>")) == 1
    assert hf.decode(seen[0]) == "<go>user What is <end>?<end><go>assistant "


def test_a_template_that_drops_the_tools_is_refused(chatting, tmp_path, capsys):
    (tmp_path / "plain.jinja").write_text(TEMPLATE.replace("{{ tools | tojson }}", ""))
    flags = (
        "--tools",
        write_rows(tmp_path / "t", TOOLS),
        "--chat-template",
        tmp_path / "plain.jinja",
    )
    assert run("generate", "--model", "m", "--prompt", "Time?", *flags) == 2
    assert "drops the list of tools" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--chat", "--prompt", "a"], "has no chat template"),
        (["--chat-template", "builtin", "--prompt", "a"], "has never seen"),
        (["--chat"], "needs the user's message"),
        (["--prompt", "a", "--prompt-file", "b"], "only one of"),
        (["--prompt", "\udcff"], "not UTF-8"),
        (["--device", "cpu:7"], "is not on this machine"),
        (["--stop", ""], "empty text"),
        (["--temperature", 0, "--num-samples", 2], "would be the same"),
        (["--model", "/no/such/run"], "/no/such/run"),
    ],
)
def test_bad_input_is_named(tiny, capsys, flags, message):
    assert run("generate", "--model", tiny("llama")[0], *flags) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "message"), [("nan", "have diverged"), ("cut", "lacks lm_head")]
)
def test_a_damaged_model_gives_no_text(tiny, tmp_path, capsys, damage, message):
    from safetensors.torch import load_file, save_file

    file = shutil.copytree(tiny("phi")[0], tmp_path / "model") / "model.safetensors"
    tensors = load_file(file)
    weight = tensors.pop("lm_head.weight")
    save_file(tensors | ({"lm_head.weight": weight * torch.nan} if damage == "nan" else {}), file)
    assert run("generate", "--model", file.parent) == 2
    assert message in capsys.readouterr().err
