"""A row's marks are followed, and its content is used or refused by name."""

import pytest

from megatron_lite import main
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import ByteTokenizer
from tests.chat.chats import (
    WEATHER,
    call,
    chat,
    config_for,
    first_examples,
    open_examples,
    real_template,
    sums,
    tokenizer_with,
    write_rows,
)

PAIR = {"prompt": "Capital of Peru?", "response": "Lima."}


def shown(folder, rows, template=None, **options):
    """`rows` may be a file. `template` is the name of a real one."""
    source = write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    tokenizer = tokenizer_with(real_template(template)) if template else ByteTokenizer()
    return first_examples(config_for(folder, source, seq_length=0, **options), tokenizer, 10)


def trained(*arguments, **options):
    examples = shown(*arguments, **options)
    return [text.removesuffix("<|im_end|>") for each in examples for text in each["trained"]]


def with_last(row, **fields):
    return row | {"messages": [*row["messages"][:-1], row["messages"][-1] | fields]}


def test_the_reference_rows(tmp_path, reference_data, caplog):
    inputs = reference_data / "inputs"
    assert trained(tmp_path, inputs / "chat-untrained-turn.jsonl") == ["Lima."]
    assert trained(tmp_path, inputs / "preference-labels.jsonl") == [" Lima."]
    assert "1 dropped, marked as not to be learned" in caplog.text
    [example] = shown(tmp_path, inputs / "prompt-two-fields.jsonl")
    assert "user\nAnswer in French.\n\nWhat colour is grass?<|im_end|>" in example["text"]

    reasoning, cutting = inputs / "chat-reasoning.jsonl", str(inputs / "drops-reasoning.jinja")
    with pytest.raises(UserError, match=r"line 1.*builtin.*--template-may-drop reasoning"):
        shown(tmp_path, reasoning, chat_template=cutting)
    assert "Six sevens" in trained(tmp_path, reasoning, chat_template="builtin")[0]
    cut = trained(tmp_path, reasoning, chat_template=cutting, template_may_drop=["reasoning"])
    assert cut == ["\n\nIt is 42."]


@pytest.mark.parametrize(
    ("name", "no", "yes"),
    [
        ("weight", "0", 1.0),
        ("loss", False, True),
        ("train", "False", "true"),
        ("loss_mask", 0, 1),
        ("step_loss_mask", 0, None),
        ("masked", True, False),
        ("label", False, "geography"),
        ("kto_tag", False, True),
    ],
)
def test_a_mark_is_followed_on_a_message_a_row_and_plain_text(tmp_path, name, no, yes):
    marked = [("Quito.", {name: no}), ("Lima.", {name: yes})]
    messages = [with_last(chat("Peru?", text), **mark) for text, mark in marked]
    rows = [chat("Peru?", text, **mark) for text, mark in marked]
    assert trained(tmp_path, messages) == trained(tmp_path, rows) == ["Lima."]
    assert trained(tmp_path, messages + rows, drop_fields=[name]) == ["Quito.", "Lima."] * 2
    texts = [{"text": f"Peru:{text}"} | mark for text, mark in marked]
    assert trained(tmp_path, texts, response_template=":") == ["Lima.<|endoftext|>"]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (PAIR | {"label": 0}, "label"),
        (PAIR | {"is_correct": False}, "is_correct"),
        (with_last(chat("Peru?", "Lima."), weight=0.5), "weight"),
        (with_last(chat("Peru?", "Lima."), mask=True), "mask"),
        (with_last(chat("Peru?", "Lima."), train_detail=[{"train": False}]), "train_detail"),
        (chat("Peru?", [{"type": "text", "text": "Lima.", "train": False}]), "train"),
        (PAIR | {"choices": ["Lima", "Quito"]}, "choices"),
        (PAIR | {"background": "Peru is in the Andes."}, "background"),
        (PAIR | {"notiz": "\u79d8\u9c81\u7684\u9996\u90fd\u662f\u5229\u9a6c"}, "notiz"),
        (PAIR | {"B": "Quito"}, "B"),
        (PAIR | {"option_a": "Quito"}, "option_a"),
        (PAIR | {"opc": "Quito"}, "opc"),
        (PAIR | {"smiles": "CCO"}, "smiles"),
        (PAIR | {"given": "(x+1)*(x-1)"}, "given"),
        (PAIR | {"source": "The grass is green."}, "source"),
        (PAIR | {"src": "\u79d8\u9c81\u7684\u9996\u90fd\u662f\u5229\u9a6c\u3002"}, "src"),
        (PAIR | {"task": "say it in one word " * 3}, "task"),
        (PAIR | {"title": "Cities of the Andes"}, "title"),
        (PAIR | {"reasoning": "Recall."}, "reasoning"),
        (PAIR | {"answer": "Cusco"}, "answer"),
        (chat("Peru?", "Lima.", images=["map.png"]), "images"),
        (chat("Peru?", "Lima.", context="An atlas"), "context"),
        (with_last(chat("Peru?", "Lima."), thought="Hm."), "thought"),
    ],
)
def test_what_would_be_ignored_is_refused_with_the_flag_that_drops_it(tmp_path, row, name):
    with pytest.raises(UserError, match=rf"line 2: .*{name}.*--drop-fields {name}\b"):
        shown(tmp_path, [PAIR, row], on_bad_line="skip")
    assert trained(tmp_path, [row], drop_fields=[name]) == ["Lima."]


def test_metadata_and_copies_are_passed_over(tmp_path, caplog):
    metadata = {
        "id": "a b",
        "question_id": 7,
        "dataSource": "An atlas, second edition",
        "source": "Airoboros 2.2",
        "task": "closed-book question answering",
        "seen": "2024-05-03T10:00:00+02:00",
        "category": "open qa",
        "meta": {"note": "Seen twice."},
        "created_at": "3 May 2024",
        "batch": "b-17",
        "num_choices": 4,
        "context": "",
        "answer": "Lima",
        "instruction": "Capital of Peru?",
        "text": "### Question\nCapital of Peru?\n### Answer\nLima.",
    }
    rows = [PAIR | metadata, chat(*PAIR.values(), **metadata, prompt=PAIR["prompt"])]
    rows[1]["title"] = "Cities of the Andes"
    assert shown(tmp_path, rows) == shown(tmp_path, [PAIR, PAIR])
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    "keys", [("query", "response"), ("problem", "solution"), ("Instruction", "Output")]
)
def test_a_pair_under_other_names_is_refused_with_a_description_that_works(tmp_path, capsys, keys):
    source = write_rows(tmp_path / "a.jsonl", [dict(zip(keys, PAIR.values(), strict=True))])
    flags = ["inspect", "--examples=1", "--tokenizer-type=ByteTokenizer"]
    flags += [f"--data-cache-path={tmp_path / 'c'}"]
    assert main([*flags, f"--train-data={source}"]) == 2
    lines = capsys.readouterr().err.split("`")[1::2]
    (tmp_path / "a.yaml").write_text("\n".join(lines).replace("FILE", "a.jsonl"))
    assert shown(tmp_path, tmp_path / "a.yaml") == shown(tmp_path, [PAIR])


@pytest.mark.parametrize(
    ("choices", "text"),
    [(["Lima", 7], "Lima\n7"), ({"A": "Z\u00fcrich"}, '{"A": "Z\u00fcrich"}')],
)
def test_a_prompt_template_keeps_the_choices(tmp_path, choices, text):
    write_rows(tmp_path / "a.jsonl", [PAIR | {"choices": choices}])
    (tmp_path / "a.yaml").write_text('path: a.jsonl\nprompt_template: "{prompt} {choices}"')
    [example] = shown(tmp_path, tmp_path / "a.yaml")
    assert f"user\nCapital of Peru? {text}<|im_end|>" in example["text"]


def test_the_nan_that_pandas_writes_for_a_missing_value_is_null(tmp_path):
    missing = dict.fromkeys(("input", "context", "system", "tools", "hint"), float("nan"))
    rows = [PAIR | missing, PAIR | {"response": float("nan")}, chat("Peru?", float("nan"))]
    assert shown(tmp_path, rows) == shown(tmp_path, [PAIR])
    write_rows(tmp_path / "a.jsonl", rows[:1])
    (tmp_path / "a.yaml").write_text('path: a.jsonl\nprompt_template: "{prompt}{input}"')
    assert shown(tmp_path, tmp_path / "a.yaml") == shown(tmp_path, [PAIR])


THOUGHT = with_last(chat("Why?", "So."), reasoning="Let me see.")
EARLIER = chat("Why?", "<think>\nLet me see.\n</think>\n\nSo.", "Sure?", "Yes.")
BESIDE = [*chat("Oslo?")["messages"], call(city="Oslo") | {"content": "Let me see."}]
SYSTEM = chat("Why?", "So.", system="Let me see.")


@pytest.mark.parametrize(
    ("row", "kind", "how"),
    [
        (THOUGHT, "reasoning", {"template": "qwen2_5"}),
        (THOUGHT, "reasoning", {"chat_template": "none"}),
        (EARLIER, "reasoning", {"template": "qwen3"}),
        ({"messages": BESIDE, "tools": [WEATHER]}, "tool-call-text", {"template": "llama3_1"}),
        (SYSTEM, "system", {"chat_template": "t.jinja"}),
    ],
)
def test_what_a_template_leaves_out_is_refused(tmp_path, monkeypatch, row, kind, how):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages if m.role != 'system' %}{{ m.content }}<end>{% endfor %}"
    )
    with pytest.raises(UserError, match=f"--template-may-drop {kind}"):
        shown(tmp_path, [row], **how)
    assert "Let me see." not in shown(tmp_path, [row], template_may_drop=[kind], **how)[0]["text"]
    assert "Let me see." in shown(tmp_path, [row], chat_template="builtin")[0]["text"]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_goes_under_the_key_that_the_template_reads(tmp_path, key):
    path = tmp_path / "t.jinja"
    template = f"{{% for m in messages %}}{{{{ m.{key} }}}}{{{{ m.content }}}}<end>{{% endfor %}}"
    path.write_text(template, encoding="utf-16")
    assert trained(tmp_path, [THOUGHT], chat_template=str(path)) == ["Let me see.So.<end>"]


def test_the_cache_does_not_lift_a_refusal(tmp_path):
    source = write_rows(tmp_path / "a.jsonl", [THOUGHT | {"hint": "x"}])
    lenient = {"drop_fields": ["hint"], "template_may_drop": ["reasoning"]}

    def tokenize(**options):
        config = config_for(tmp_path, source, chat_template="none", **lenient | options)
        return open_examples(config, ByteTokenizer())[0]

    assert tokenize().samples_per_epoch == 1
    for name in lenient:
        with pytest.raises(UserError, match=name.replace("_", "-")):
            tokenize(**{name: []})


def test_a_long_prompt_is_dropped_and_most_examples_must_fit(tmp_path, caplog):
    long = [{"prompt": "p" * n, "response": "a" * m} for n, m in [(60, 5), (5, 70)]]

    def tokenize(rows, seq_length):
        source = write_rows(tmp_path / "a.jsonl", rows)
        options = {"chat_template": "none", "split": "1", "no_packing": True}
        config = config_for(tmp_path, source, seq_length=seq_length, **options)
        return open_examples(config, ByteTokenizer())[0]

    stream = tokenize([*long, *sums(2)], 32)
    rows = stream.batch(range(stream.samples_per_epoch)).tokens.tolist()
    texts = sorted(bytes(row).rstrip(b"\0") for row in rows)
    assert texts == [b"0 + 0?0", b"1 + 1? Well?2!", b"p" * 5 + b"a" * 27]
    assert "1 dropped, with a prompt longer than --seq-length; 1 cut" in caplog.text
    with pytest.raises(UserError, match=r"cuts 2 of 3 examples.*--seq-length 75, which fits all"):
        tokenize([*long, *sums(1)], 32)
    caplog.clear()
    assert tokenize(long, 75).samples_per_epoch == 2
    assert "WARNING" not in caplog.text


def test_json_keys_text_reads_rows_as_plain_text(tmp_path, capsys):
    source = write_rows(tmp_path / "a.jsonl", [PAIR | {"text": "An essay on Peru. " * 9}])
    flags = ["inspect", "--step=1", f"--train-data={source}", "--tokenizer-type=ByteTokenizer"]
    flags += ["--seq-length=64", "--global-batch-size=1", f"--data-cache-path={tmp_path / 'c'}"]
    assert main(flags) == 2
    assert "--json-keys text" in capsys.readouterr().err
    assert main([*flags, "--json-keys=text", "--split=1"]) == 0
    assert "An essay on Peru." in capsys.readouterr().out
