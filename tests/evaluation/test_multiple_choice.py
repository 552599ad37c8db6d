"""Reading questions, and `evaluate multiple-choice` against transformers' own loss."""

import gzip
import math
from dataclasses import astuple

import numpy as np
import pytest

from megatron_lite.evaluation.multiple_choice import MultipleChoice, read_tasks
from megatron_lite.evaluation.questions import read_questions
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import ByteTokenizer
from tests.evaluation.files import run, scores_of, write_rows
from tests.evaluation.published import hugging_face_rows, write_originals

OWN = {"query": "Up is", "choices": ["high", "low"], "gold": 0}
SWAG = {"activity_label": "Tea", "ctx_a": "[header] Boil [title] Pour.", "ctx_b": "the MAN"}
SWAG |= {"endings": [" sips [step] it.", "runs."], "label": "1"}
ARC = {"question": "Why?", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"}
PIQA = {"goal": "Dry it", "sol1": "sun", "sol2": "rain", "label": 0}
MMLU = {"question": " Sum? ", "subject": "old_sums", "choices": ["1", "2", "", "4"], "answer": 3}


def read(path):
    return [astuple(question)[:3] for question in read_questions(path)]


def test_each_form_has_lm_evals_prompt(tmp_path):
    opening = "The following are multiple choice questions (with answers) about old sums.\n\n"
    assert read(write_rows(tmp_path / "test.jsonl", [OWN, SWAG, ARC, PIQA, MMLU])) == [
        ("Up is", ["high", "low"], 0),
        ("Tea: Boil. Pour. The man", ["sips it.", "runs."], 1),
        ("Question: Why?\nAnswer:", ["x", "y"], 1),
        ("Question: Dry it\nAnswer:", ["sun", "rain"], 0),
        (opening + "Sum?\nA. 1\nB. 2\nC. \nD. 4\nAnswer:", ["A", "B", "C", "D"], 3),
    ]


def test_the_authors_files_and_parquet_give_the_same_questions(tmp_path):
    import pyarrow.parquet

    rows = hugging_face_rows(20)
    for (name, each), original in zip(rows.items(), write_originals(tmp_path, rows), strict=True):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(each), tmp_path / f"{name}.parquet")
        expected = read(write_rows(tmp_path / f"{name}.jsonl", each))
        assert read(original) == read(tmp_path / f"{name}.parquet") == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (OWN | {"gold": 2}, "from 0 to 1, not 2"),
        (OWN | {"gold": -2}, "from 0 to 1"),
        (OWN | {"gold": True}, "from 0 to 1"),
        (OWN | {"choices": ["1", "2"], "gold": "1"}, "right choice's number"),
        (OWN | {"choices": []}, "two or more choices"),
        (OWN | {"choices": ["a", " "]}, "not empty"),
        (OWN | {"query": None}, "'query' must be text"),
        (OWN | {"choices": ["a", "b" * 40]}, "41 tokens.*--seq-length"),
        (SWAG | {"label": ""}, "no answer.*validation split"),
        (PIQA | {"label": -1}, "no answer"),
        (ARC | {"answerKey": "C"}, "not one of 1, 2"),
        (ARC | {"choices": {"text": ["x", "y"]}}, "a label for each choice"),
        (MMLU | {"answer": 4}, "from 0 to 3"),
        (MMLU | {"choices": ["a", "b"]}, "four choices"),
        ({"text": "Hello."}, "Its keys are: 'text'"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    path = write_rows(tmp_path / "task.jsonl", [OWN, row])
    with pytest.raises(UserError, match=f"task.jsonl, line 2.*{message}"):
        MultipleChoice(read_tasks([str(path)]), ByteTokenizer(), 40)


def test_bad_files_are_named_together(tmp_path):
    *_, piqa, table = write_originals(tmp_path, hugging_face_rows(2))
    (tmp_path / "valid-labels.lst").write_text("0\n")
    table.write_text('"Two\nlines",a,b,c,d,A\nShort,a,b,A\n')
    twin = tmp_path / "twin.jsonl.gz"
    twin.write_bytes(gzip.compress(write_rows(tmp_path / "twin.json", [OWN]).read_bytes()))
    with pytest.raises(UserError) as error:
        read_tasks([*map(str, [piqa, table, twin, tmp_path / "twin.json"]), "absent.jsonl"])
    for part in (
        "1 label for the 2 rows",
        "line 3: it has 4 col",
        "the task twin.",
        "absent.jsonl",
    ):
        assert part in str(error.value)


def test_a_diverged_model_has_no_accuracy(tmp_path):
    tasks = read_tasks([str(write_rows(tmp_path / "task.jsonl", [OWN]))])
    scores = MultipleChoice(tasks, ByteTokenizer(), 40).scores(np.array([1.0, math.nan]))
    assert all(map(math.isnan, scores["task"].values()))


def own_rows():
    rows = [
        {"query": row["question"], "choices": row["choices"]["text"], "gold": number % 3}
        for number, row in enumerate(hugging_face_rows(12)["arc_easy"])
    ]
    return [*rows, OWN | {"query": "Ends in \n"}, OWN | {"query": ""}]


def expected_scores(network, rows, length):
    """One choice at a time, for a model that reads bytes."""
    import torch

    right, normalized, loss, size = [], [], 0.0, 0
    for row in rows:
        context, losses, sizes = row["query"].rstrip(), [], []
        for choice in row["choices"]:
            answer = list(f"{row['query'][len(context) :]} {choice}".encode())
            ids = torch.tensor([[*(context.encode() or [256]), *answer][-length - 1 :]])
            logits = network(ids[:, :-1]).logits[0, -len(answer) :].detach()
            losses.append(-float(logits.log_softmax(1)[range(len(answer)), answer].sum()))
            sizes.append(len(answer))
        right.append(np.argmin(losses) == row["gold"])
        normalized.append(np.argmin(np.divide(losses, [*map(len, row["choices"])])) == row["gold"])
        loss, size = loss + losses[row["gold"]], size + sizes[row["gold"]]
    return {
        "accuracy": np.mean(right),
        "accuracy_norm": np.mean(normalized),
        "gold_bits_per_byte": loss / size / math.log(2),
    }


@pytest.mark.parametrize(("kind", "length"), [("llama", 40), ("phi", None)])
def test_scores_equal_those_of_one_choice_at_a_time(tiny, tmp_path, capsys, kind, length):
    (folder, network), rows = tiny(kind), own_rows()
    path, flags = write_rows(tmp_path / "own.jsonl", rows), ["--seq-length", length] * bool(length)
    words = ["multiple-choice", "--model", folder, "--problems", path, *flags]
    scores = scores_of(tmp_path / "scores.json", *words)
    assert scores["tasks"]["own"] == pytest.approx(expected_scores(network, rows, length or 96))
    assert bool(scores["by_source"][str(path)]["truncated"]) == bool(length)
    assert f"own:  accuracy {scores['tasks']['own']['accuracy']:.4f}" in capsys.readouterr().out
    first = scores_of(tmp_path / "scores.json", *words, "--limit", 3)["tasks"]["own"]
    assert first == pytest.approx(expected_scores(network, rows[:3], length or 96))


def test_an_encoder_decoder_is_refused(tiny, tmp_path, capsys):
    path = write_rows(tmp_path / "own.jsonl", [OWN])
    assert run("evaluate", "multiple-choice", "--model", tiny("t5")[0], "--problems", path) == 2
    assert "encoder-decoder" in capsys.readouterr().err
