"""Invented questions, in the forms in which HellaSwag, ARC, PIQA and MMLU are published."""

import csv
import random

from tests.evaluation.files import write_rows

WORDS = [
    "the",
    "a",
    "of",
    "water",
    "man",
    "cuts",
    "12",
    "café",
    "日本",
    "slowly,",
    "Sun.",
    "it's",
    '"red"',
    "NASA",
]


def hugging_face_rows(count, seed=0):
    """By lm-eval's name of the task."""
    chance = random.Random(seed)

    def text(most=5):
        return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))

    def hellaswag():
        return {
            "activity_label": text(2),
            "ctx_a": chance.choice(["", "[header] How to  "]) + f"{text(12)} [title] {text()}",
            "ctx_b": chance.choice(["", text(2)]),
            "endings": [chance.choice(["", " [step] "]) + text() for _ in range(4)],
            "label": str(chance.randrange(4)),
        }

    def arc():
        labels = list(chance.choice(["ABC", "ABCD", "ABCDE", "1234"]))
        choices = {"text": [text() for _ in labels], "label": labels}
        return {"question": text(12), "choices": choices, "answerKey": chance.choice(labels)}

    def piqa():
        first = text()
        second = chance.choice([first, f" {text()} ", text(), text()])
        return {"goal": text() + " ", "sol1": first, "sol2": second, "label": chance.randrange(2)}

    def mmlu():
        return {
            "question": f" {text()}\n{text()} ",
            "subject": "high_school_physics",
            "choices": [text(2) for _ in range(4)],
            "answer": chance.randrange(4),
        }

    makers = {"hellaswag": hellaswag, "arc_easy": arc, "piqa": piqa}
    makers["mmlu_high_school_physics"] = mmlu
    return {name: [make() for _ in range(count)] for name, make in makers.items()}


def write_originals(folder, rows):
    """The same questions in the files of their authors."""
    hellaswag, arc, piqa, mmlu = rows.values()
    nested = [
        {
            "question": {
                "stem": row["question"],
                "choices": [
                    {"text": text, "label": label}
                    for text, label in zip(*row["choices"].values(), strict=True)
                ],
            },
            "answerKey": row["answerKey"],
        }
        for row in arc
    ]
    (folder / "valid-labels.lst").write_text("".join(f"{row['label']}\n" for row in piqa))
    table = folder / "high_school_physics_test.csv"
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [r["question"], *r["choices"], "ABCD"[r["answer"]]] for r in mmlu
        )
    numbered = [row | {"label": int(row["label"])} for row in hellaswag]
    unlabelled = [{key: row[key] for key in ("goal", "sol1", "sol2")} for row in piqa]
    return [
        write_rows(folder / "hellaswag_val.jsonl", numbered),
        write_rows(folder / "ARC-Easy-Test.jsonl", nested),
        write_rows(folder / "valid.jsonl", unlabelled),
        table,
    ]
