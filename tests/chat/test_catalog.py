"""Data sets that a YAML file describes, and rows whose fields do not fit."""

from datetime import date

import pytest

from megatron_lite.chat.catalog import find_source
from megatron_lite.datasets import open_datasets
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import ByteTokenizer
from tests.chat.chats import (
    chat,
    config_for,
    first_examples,
    sums,
    write_rows,
)

PREFERENCE = {"prompt": "2 + 2?", "chosen": "4", "rejected": "5"}


def described(folder, rows, text):
    write_rows(folder / "rows.jsonl", rows)
    (folder / "set.yaml").write_text(f"path: rows.jsonl\n{text}")
    return folder / "set.yaml"


def texts(source):
    config = config_for(source.parent, source, chat_template="none")
    examples = first_examples(config, ByteTokenizer(), 10)
    return [example["text"].removesuffix("<|endoftext|>") for example in examples]


def stream(folder, source, **options):
    config = config_for(folder, source, split="1", **options)
    return open_datasets(config, ByteTokenizer(), tokens_needed=None).train


def test_a_named_field_wins_over_the_rows_other_fields(tmp_path):
    rows = [chat("a", "b", question="Q", answer="A", proof="P")]
    assert texts(described(tmp_path, rows, "fields: {response: proof}")) == ["QP"]
    assert texts(described(tmp_path, rows, "prompt_template: 'So {question}'")) == ["So QA"]
    rows.append({"question": "Q", "answer": "no proof", "proof": None})
    assert texts(described(tmp_path, rows, "fields: {response: proof}")) == ["QP"]


def test_values_mean_what_was_typed(tmp_path):
    (tmp_path / "a.yaml").write_text("id: a/b\nrevision: 1.10\nconfig: no\nvalid_split: null")
    source = find_source(str(tmp_path / "a.yaml"))
    assert (source.location, source.own_validation()) == ("a/b@1.10:no:train", None)


def test_skipping_is_advised_for_an_odd_row_and_not_for_a_misspelt_field(tmp_path):
    rows = [*sums(1), {"prompt": "Alone."}]
    with pytest.raises(UserError, match=r"line 1: .*Did you mean response\? Mend the YAML file.$"):
        texts(described(tmp_path, rows, "fields: {response: respons}"))
    with pytest.raises(UserError, match=r"line 2: .*no field response.*--on-bad-line skip"):
        texts(described(tmp_path, rows, "fields: {response: response}"))
    source = described(tmp_path, rows[::-1], "fields: {response: response}")
    assert stream(tmp_path, source, on_bad_line="skip").batch(range(1)).examples == 1


def test_preference_rows_are_refused_as_such_with_advice_that_works(tmp_path):
    with pytest.raises(UserError, match=r"preference pair.*fields: {response: chosen}") as error:
        stream(tmp_path, write_rows(tmp_path / "pairs.jsonl", [PREFERENCE]))
    assert "--on-bad-line" not in str(error.value)
    assert texts(described(tmp_path, [PREFERENCE], "fields: {response: chosen}")) == ["2 + 2?4"]


ALIASES = "".join(f"  - &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "text",
    [
        f"license:\n  - &a0 x\n{ALIASES}",
        "license: " + "[" * 5000 + "]" * 5000,
        "license: &a [*a]",
        "license: [mit, apache]",
    ],
    ids=["aliases", "deep", "cycle", "list"],
)
def test_nested_values_get_a_short_refusal(tmp_path, text):
    with pytest.raises(UserError, match=r"set\.yaml") as error:
        find_source(str(described(tmp_path, [], text)))
    assert len(str(error.value)) < 300


def test_a_description_keeps_marks_and_the_system_message(tmp_path):
    rows = [{"q": "Q", "a": "A", "system": "S", "label": label} for label in (True, False)]
    assert texts(described(tmp_path, rows, "fields: {prompt: q, response: a}")) == ["S\n\nQA"]
    answered = texts(described(tmp_path, rows, "fields: {prompt: q, response: label}"))
    assert answered == ["S\n\nQtrue", "S\n\nQfalse"]


def test_the_limit_on_a_records_size_holds_for_examples(tmp_path):
    source = described(tmp_path, [*sums(1), {"prompt": "x" * 2000, "response": "y"}], "")
    assert stream(tmp_path, source, seq_length=4096).batch(range(1)).examples == 2
    with pytest.raises(UserError, match=r"line 2: .*--max-record-mb"):
        stream(tmp_path, source, max_record_mb=0.001)


@pytest.mark.parametrize(
    ("row", "text", "name"),
    [
        (
            {"photo": {"bytes": b"\x89PNG"}, "answer": "A cat."},
            "prompt_template: '{photo}'",
            "photo",
        ),
        ({"messages": [{"role": "tool", "content": {"day": date(2024, 1, 1)}}]}, "", "content"),
    ],
)
def test_a_tables_value_that_json_cannot_hold_is_a_bad_row(tmp_path, row, text, name):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    (tmp_path / "set.yaml").write_text(f"path: rows.parquet\n{text}")
    with pytest.raises(UserError, match=f"row 1: {name} holds .* JSON cannot hold"):
        texts(tmp_path / "set.yaml")
