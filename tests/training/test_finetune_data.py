import json

import pytest

from megatron_lite.chat.catalog import find_source
from megatron_lite.cli.inspect_data import print_examples
from megatron_lite.datasets import open_datasets
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import ByteTokenizer
from tests.chat.chats import (
    call,
    chat,
    config_for,
    first_examples,
    holds_examples,
    open_examples,
    sums,
    write_rows,
)


def answers(stream):
    """The numbers that one epoch of `sums` trains on."""
    if isinstance(stream, tuple):  # the sources of a validation
        return sorted(number for each in stream for number in answers(each.stream))
    labels = stream.batch(range(stream.samples_per_epoch)).labels.reshape(-1)
    text = "".join(chr(n) if chr(n).isdigit() and n < 128 else " " for n in labels[labels >= 0])
    return sorted(int(word) // 2 for word in text.split())


def opened(folder, *sources, **options):
    return open_examples(config_for(folder, *sources, **options), ByteTokenizer())[:2]


def listed(folder, *sources, **options):
    return first_examples(config_for(folder, *sources, **options), ByteTokenizer(), 10)


def test_the_kind_of_data_is_detected(tmp_path):
    chats = write_rows(tmp_path / "chats.jsonl", [chat("a", "b")])
    text = write_rows(tmp_path / "text.jsonl", [{"text": "a"}])
    assert holds_examples(config_for(tmp_path, chats))
    assert holds_examples(config_for(tmp_path, "gsm8k"))
    assert holds_examples(config_for(tmp_path, text, response_template=":"))
    assert not holds_examples(config_for(tmp_path, text))
    assert not holds_examples(config_for(tmp_path, chats, json_keys=["prompt"]))
    with pytest.raises(UserError, match="each kind"):
        holds_examples(config_for(tmp_path, chats, text))
    with pytest.raises(UserError, match="has no such rows"):
        holds_examples(config_for(tmp_path, text, no_packing=True))


def test_held_out_examples_are_never_trained_even_where_rows_repeat(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", sums(50) + sums(50))
    train, valid = opened(tmp_path, path, split="80,20")
    assert len(answers(valid)) == 20
    assert not set(answers(train)) & set(answers(valid))
    assert sorted(answers(train) + answers(valid)) == sorted([*range(50)] * 2)
    reversed_path = write_rows(tmp_path / "b.jsonl", sums(50)[::-1])
    other = opened(tmp_path, reversed_path, split="80,20", seed=5, chat_template="none")[1]
    assert set(answers(other)) == set(answers(valid))


def test_validation_files_are_scored_each_and_taken_out_of_training(tmp_path, caplog):
    path = write_rows(tmp_path / "a.jsonl", sums(10))
    files = [write_rows(tmp_path / f"{n}.jsonl", sums(2, n)) for n in (8, 20)]
    train, valid = opened(tmp_path, path, valid_data=files)
    assert (answers(train), answers(valid)) == ([*range(8)], [8, 9, 20, 21])
    assert [each.name for each in valid] == list(files)
    alone = opened(tmp_path, path, valid_data=files[1:])[1][0]
    rows = [each.stream.batch(range(each.samples)).tokens.tolist() for each in (alone, valid[1])]
    assert rows[0] == rows[1] and alone.weight == valid[1].weight
    assert "Not training on 2 examples of the validation data" in caplog.text
    with pytest.raises(UserError, match="Every training example"):
        opened(tmp_path, path, valid_data=[path])


def test_a_folders_own_validation_split_is_used(tmp_path):
    (tmp_path / "set").mkdir()
    write_rows(tmp_path / "set/train.jsonl", sums(5))
    write_rows(tmp_path / "set/validation.jsonl", sums(2, 5))
    assert list(map(answers, opened(tmp_path, tmp_path / "set"))) == [[0, 1, 2, 3, 4], [5, 6]]


def test_valid_data_takes_the_validation_files_of_a_folder(tmp_path):
    (tmp_path / "set").mkdir()
    write_rows(tmp_path / "set/train.jsonl", sums(5))
    write_rows(tmp_path / "set/validation.jsonl", sums(2, 5))
    streams = opened(tmp_path, tmp_path / "set", valid_data=[str(tmp_path / "set")])
    assert list(map(answers, streams)) == [[0, 1, 2, 3, 4], [5, 6]]


@pytest.mark.parametrize("separator", [None, "---"])
def test_each_document_of_a_text_file_is_an_example(tmp_path, separator):
    (tmp_path / "a.txt").write_text(f"one:2\n{separator or '<|endoftext|>'}\ntwo:4")
    options = {"response_template": ":", "document_separator": separator, "split": "1"}
    assert answers(opened(tmp_path, tmp_path / "a.txt", **options)[0]) == [1, 2]


def test_cut_and_dropped_examples_are_reported_also_from_the_cache(tmp_path, caplog):
    path = write_rows(tmp_path / "a.jsonl", [chat("a", "b" * 200), chat("a"), chat("a", "b")])
    for _ in range(2):
        caplog.clear()
        assert opened(tmp_path, path)[0].batch(range(2)).examples == 2
        assert "1 cut to --seq-length; 1 dropped, with nothing to learn" in caplog.text


def test_the_cache_follows_the_rows_and_the_settings(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", sums(3))
    plain = opened(tmp_path, path, chat_template="none")[0].batch(range(1)).tokens.size
    assert opened(tmp_path, path)[0].batch(range(1)).tokens.size > plain
    assert opened(tmp_path, path, seq_length=50)[0].samples_per_epoch == 3
    assert opened(tmp_path, path, no_packing=True)[0].samples_per_epoch == 3
    write_rows(tmp_path / "a.jsonl", sums(4))
    assert answers(opened(tmp_path, path)[0]) == [0, 1, 2, 3]


def test_a_set_with_nothing_to_learn_is_an_error(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "Q: a"}])
    for read in (opened, listed):
        with pytest.raises(UserError, match=r"nothing to learn.*'A:'"):
            read(tmp_path, path, response_template="A:")


def test_a_bad_row_stops_at_its_line_or_is_skipped(tmp_path, caplog):
    path = write_rows(tmp_path / "a.jsonl", [*sums(2), {"messages": [{"role": "x"}]}])
    with pytest.raises(UserError, match=r"a\.jsonl, line 3: .*role"):
        opened(tmp_path, path)
    assert answers(opened(tmp_path, path, on_bad_line="skip")[0]) == [0, 1]
    assert "1 skipped" in caplog.text


def test_an_array_reads_like_lines(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(sums(3), indent=2))
    lines = write_rows(tmp_path / "a.jsonl", sums(3))
    assert listed(tmp_path, tmp_path / "a.json") == listed(tmp_path, lines)


def test_parquet_adds_no_nulls_to_tools_of_different_schemas(tmp_path):
    import pyarrow.parquet

    def row(name):
        tool = {"name": name, "parameters": {"properties": {name: {"type": "string"}}}}
        return {"messages": [*chat("Go.")["messages"], call(name, **{name: "x"})], "tools": [tool]}

    rows = [row("left"), row("right")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    lines = write_rows(tmp_path / "a.jsonl", rows)
    assert listed(tmp_path, tmp_path / "a.parquet", seq_length=0) == listed(
        tmp_path, lines, seq_length=0
    )


def test_a_yaml_file_describes_a_data_set(tmp_path):
    rows = [{"q": f"Why {n}?", "a": n, "tone": "Dry.", "input": "unused"} for n in range(5)]
    write_rows(tmp_path / "rows.jsonl", rows)
    (tmp_path / "why.yaml").write_text(
        "path: rows.jsonl\nfields: {system: tone}\nprompt_template: 'Q: {q}'\n"
        "response_template: '\\boxed{{a}}'\nmax_samples: 2\nlicence: mit\nsource: A book\n"
    )
    examples = listed(tmp_path, tmp_path / "why.yaml")
    assert [e["trained"] for e in examples] == [[f"\\boxed{{{n}}}<|im_end|>"] for n in (0, 1)]
    assert "system\nDry.<|im_end|>\n<|im_start|>user\nQ: Why 0?<|im_end|>" in examples[0]["text"]
    facts = opened(tmp_path, tmp_path / "why.yaml")[0].facts()
    assert (facts.datasets, facts.licenses, facts.sources) == ((), ("mit",), ("A book",))


def test_hub_data_sets_are_named_with_their_config_and_splits(tmp_path):
    gsm8k = find_source("gsm8k")
    assert (gsm8k.location, gsm8k.own_validation()) == ("openai/gsm8k:main:train", None)
    assert gsm8k.tags["license"] == "mit"
    (tmp_path / "a.yaml").write_text("id: a/b\nrevision: v1\nsplit: sft\nvalid_split: dev\n")
    source = find_source(str(tmp_path / "a.yaml"))
    assert (source.location, source.own_validation().location) == ("a/b@v1::sft", "a/b@v1::dev")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path: rows.jsonl\nmax_sample: 3", "Did you mean max_samples"),
        ("path: rows.jsonl\nmax_samples: 0", "max_samples must be at least 1"),
        ("path: rows.jsonl\nfields: {promt: q}", "Did you mean prompt"),
        ("path: rows.jsonl\nprompt_template: '{nope}'", "line 1: the row has no field nope"),
        ("path: rows.jsonl\nsplit: test", "go with id"),
        ("split: test", "either id"),
        ("version: 2", "newer"),
        ("path: [", "not valid YAML"),
    ],
)
def test_a_bad_description_is_explained(tmp_path, text, message):
    write_rows(tmp_path / "rows.jsonl", sums(1))
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        listed(tmp_path, tmp_path / "a.yaml")


def test_trained_tokens_are_shown_in_colour_and_text_stays_text(tmp_path, capsys, monkeypatch):
    examples = listed(tmp_path, write_rows(tmp_path / "a.jsonl", [chat("[red]\x1b[2J", "Yes.")]))
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    print_examples(examples)
    plain = capsys.readouterr().out
    assert "[red]" in plain and "[[Yes.<|im_end|>]]" in plain and "\x1b" not in plain
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    print_examples(examples)
    assert "\x1b[1;32mYes.<|im_end|>\x1b[0m" in capsys.readouterr().out


@pytest.mark.parametrize("content", ["", "\n\n", "[]"])
def test_an_empty_file_is_called_empty(tmp_path, content):
    chats, empty = write_rows(tmp_path / "a.jsonl", sums(3)), tmp_path / "empty.json"
    empty.write_text(content)
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "set.yaml").write_text("path: empty.json")
    for sources, options in [
        ([empty], {}),
        ([empty], {"no_packing": True}),
        ([chats, empty], {}),
        ([chats], {"valid_data": [str(empty)]}),
        ([tmp_path / "set.yaml"], {}),
        ([tmp_path / "empty.txt"], {"response_template": "A:"}),
    ]:
        config = config_for(tmp_path, *sources, **options)
        with pytest.raises(UserError, match=r"empty\.(json|txt) is empty"):
            open_datasets(config, ByteTokenizer(), tokens_needed=None)
    text = write_rows(tmp_path / "text.jsonl", [{"text": "a"}])
    assert not holds_examples(config_for(tmp_path, text, empty))


def test_answers_to_an_empty_prompt_are_trained_and_counted_at_every_start(tmp_path, caplog):
    rows = [*sums(2), {"prompt": " ", "response": "4"}, chat("Hi.", "Yes?", "", "6")]
    path = write_rows(tmp_path / "a.jsonl", rows)
    for _ in range(2):
        caplog.clear()
        assert answers(opened(tmp_path, path, split="1")[0]) == [0, 1, 2, 3]
        assert "4 examples; 2 with an empty prompt." in caplog.text
