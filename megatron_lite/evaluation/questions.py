"""Multiple-choice questions from a file, with the zero-shot prompts that lm-eval gives them."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.corpus.file_names import is_compressed
from megatron_lite.evaluation.rows import Row, read_rows
from megatron_lite.runtime.errors import Problems, UserError, counted, listed, suggest_path
from megatron_lite.runtime.text_file import read_text

_LETTERS = ("A", "B", "C", "D")
_PROMPT = "Question: {}\nAnswer:"  # of ARC and PIQA
_MMLU_OPENING = "The following are multiple choice questions (with answers) about {}.\n\n"


@dataclass(frozen=True)
class Question:
    query: str
    choices: list[str]
    gold: int
    place: str  # its file and line


def task_name(path: Path) -> str:
    """The file's stem, under any compression suffix."""
    return Path(path.stem).stem if is_compressed(path) else path.stem


def read_questions(path: Path) -> list[Question]:
    """Or an error that names every bad row: leaving one out would change the score."""
    if not path.is_file():
        raise UserError(f"{path} is not a file of questions.{suggest_path(path)}")
    problems, questions = Problems(), []
    is_csv = path.suffix.lower() == ".csv"
    rows = list(_mmlu_table(path) if is_csv else read_rows(str(path), "train"))
    if not rows:
        raise UserError(f"{path} has no rows.")
    for row in _with_labels(rows, path):
        with problems.collect():
            questions.append(_question(row))
    problems.raise_if_any()
    return questions


def _mmlu_table(path: Path) -> Iterator[Row]:
    """MMLU's authors give each subject a file such as anatomy_test.csv, with no header."""
    subject = re.sub(r"_(test|val|dev)$", "", path.stem)
    table, line = csv.reader(io.StringIO(read_text(path, "The task")), strict=True), 1
    try:
        for cells in table:
            if len(cells) == 6 and cells[5].strip() in _LETTERS:
                values = {"question": cells[0], "choices": cells[1:5], "answer": cells[5]}
                yield Row(values | {"subject": subject}, f"{path}, line {line}")
            elif "".join(cells).strip():
                raise csv.Error(
                    f"it has {counted(len(cells), 'column')}, ending in {cells[-1]!r:.20}"
                )
            line = table.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}. A CSV file must be in MMLU's form: a question, four "
            "choices and the answer's letter, separated by commas, with no header. Save other "
            "tasks as JSON Lines."
        ) from None


def _with_labels(rows: list[Row], path: Path) -> list[Row]:
    """PIQA's authors keep the answers of valid.jsonl in valid-labels.lst, one to a line."""
    beside = path.with_name(f"{task_name(path)}-labels.lst")
    if "label" in rows[0].values or not beside.is_file():
        return rows
    labels = read_text(beside, "The labels").split()
    if len(labels) != len(rows):
        raise UserError(
            f"{beside} has {counted(len(labels), 'label')} for the {counted(len(rows), 'row')} of "
            f"{path}. Use the two files as they were published."
        )
    pairs = zip(rows, labels, strict=True)
    return [Row(row.values | {"label": label}, row.place) for row, label in pairs]


def _question(row: Row) -> Question:
    keys, choices = row.values.keys(), row.values.get("choices")
    if "query" in keys:
        choices = _texts(row, choices)
        return Question(row.text("query"), choices, _gold(row, "gold", choices), row.place)
    if "endings" in keys:
        return _hellaswag(row)
    if "goal" in keys:
        choices = _texts(row, [row.text("sol1"), row.text("sol2")])
        query = _PROMPT.format(row.text("goal"))
        return Question(query, choices, _gold(row, "label", choices), row.place)
    if isinstance(choices, dict) or isinstance(row.values.get("question"), dict):
        return _arc(row)
    if {"question", "choices"} <= keys:
        return _mmlu(row)
    raise UserError(
        f"{row.place} needs the keys 'query', 'choices' and 'gold', or those of HellaSwag, ARC, "
        f"PIQA or MMLU. Its keys are: {listed(map(repr, keys), 10) or 'none'}."
    )


def _hellaswag(row: Row) -> Question:
    def plain(text: str) -> str:  # without WikiHow's marks, such as [header] and [step]
        text = text.strip().replace(" [title]", ". ")
        return re.sub(r"\[[^\]\n]*\]", "", text).replace("  ", " ")

    query = f"{row.text('activity_label')}: {row.text('ctx_a')} {row.text('ctx_b').capitalize()}"
    choices = [plain(ending) for ending in _texts(row, row.values["endings"])]
    return Question(plain(query), choices, _gold(row, "label", choices), row.place)


def _arc(row: Row) -> Question:
    question: Any = row.values.get("question")
    try:
        if isinstance(question, dict):  # Its authors list the choices inside the question.
            stem, pairs = question["stem"], [(c["label"], c["text"]) for c in question["choices"]]
        else:
            columns = row.values["choices"]
            stem, pairs = question, list(zip(columns["label"], columns["text"], strict=True))
    except (KeyError, TypeError, ValueError):
        stem = None
    if not isinstance(stem, str):
        raise UserError(f"{row.place}: ARC's rows need a question, and a label for each choice.")
    choices, labels = _texts(row, [text for _, text in pairs]), [str(label) for label, _ in pairs]
    if (answer := str(_answer(row, "answerKey"))) not in labels:
        raise UserError(f"{row.place}: 'answerKey' is {answer!r}, not one of {listed(labels)}.")
    return Question(_PROMPT.format(stem), choices, labels.index(answer), row.place)


def _mmlu(row: Row) -> Question:
    """The prompt lists the choices, and their letters are scored."""
    options = _texts(row, row.values["choices"], may_be_blank=True)
    if len(options) != len(_LETTERS):
        raise UserError(
            f"{row.place} has MMLU's keys but not its four choices. For a task of your own, name "
            "the keys 'query', 'choices' and 'gold'."
        )
    lines = [f"{letter}. {text}" for letter, text in zip(_LETTERS, options, strict=True)]
    query = "\n".join([row.text("question").strip(), *lines, "Answer:"])
    if row.values.get("subject"):
        query = _MMLU_OPENING.format(row.text("subject").replace("_", " ")) + query
    answer = _answer(row, "answer")
    gold = _LETTERS.index(answer) if answer in _LETTERS else _gold(row, "answer", options)
    return Question(query, list(_LETTERS), gold, row.place)


def _texts(row: Row, choices: object, *, may_be_blank: bool = False) -> list[str]:
    if not isinstance(choices, list) or len(choices) < 2:
        raise UserError(f"{row.place} needs a list of two or more choices, not {choices!r:.60}.")
    for choice in choices:
        if not isinstance(choice, str) or not (choice.strip() or may_be_blank):
            raise UserError(f"{row.place}: a choice must be text, and not empty: {choice!r:.60}.")
    return choices


def _answer(row: Row, key: str) -> Any:
    if (answer := row.values.get(key)) in (None, "", -1, "-1"):
        raise UserError(
            f"{row.place} has no answer in {key!r}. A test split may be published without "
            "answers: use the validation split, and keep any -labels.lst file beside it."
        )
    return answer.strip() if isinstance(answer, str) else answer


def _gold(row: Row, key: str, choices: list[str]) -> int:
    """Hugging Face's HellaSwag has the number as text. Text that is a choice could mean either."""
    answer = _answer(row, key)
    places = {str(place): place for place in range(len(choices))}
    gold = places.get(str(answer).removesuffix(".0"))
    if gold is None or (answer in choices and choices[gold] != answer):
        raise UserError(
            f"{row.place}: {key!r} must be the right choice's number, from 0 to "
            f"{len(choices) - 1}, not {answer!r:.60}."
        )
    return gold
