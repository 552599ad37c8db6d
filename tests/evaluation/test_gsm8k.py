import json
import subprocess
import sys
from fractions import Fraction

import pytest

from megatron_lite.evaluation.gsm8k import final_number, read_problems
from tests.evaluation.files import read_rows, run, scores_of, write_rows


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("2 + 16 = 18.", 18),
        ("It costs $1,234,567.50!", "1234567.5"),
        ("18.00", 18),
        ("1,2,3", 3),
        ("so it is -5", -5),
        ("a loss: -$5", -5),
        ("\N{MINUS SIGN}5 degrees", -5),
        ("16-3", 3),
        ("about .5", "1/2"),
        ("done.5", 5),
        ("she ate 1/2", "1/2"),
        (r"$\boxed{\frac{1}{2}}$", "1/2"),
        (r"\boxed{70{,}000}", 70000),
        ("**25%**", 25),
        ("#### 18\n\nTom has 5 apples.\n#### 5", 18),
        ("#### 1,000\r\nand 2", 1000),
        ("#### 1. Add them\nThat gives 7", 7),
        ("#### 2 + 3\nThat gives 5", 5),
        ("#### **$18**\nfrom 9 eggs", 18),
        ("#### 3 bolts\nFor 2 robes", 3),
        (r"First \boxed{4}, no: \boxed{9 \times 2 = 18 \text{ cm}^2} of 9", 18),
        (r"<answer>18</answer> in \boxed{} 3 steps", 18),
        ("The answer is **18** for the 9 eggs.", 18),
        ("The answer is -$5 a day for 2 days", -5),
        ("The answer is 9 * 2 = 18", 18),
        ("She sells 9.\n\n**Answer:** $18 for the 9 eggs\n", 18),
        ("Well.\nAnswer: 9 eggs are left.\nThey bring 18", 18),
        ("It is 18.\nQ: And 2 + 2?\n#### 4", 18),
        ("\nQuestion: What is 9 * 2?\nAnswer: 18", 18),
        ("Maybe\n#### 7\n</think>It is 8", 8),
        ("<think>Maybe\n#### 7\nor", None),
        ("no idea", None),
        ("9" * 5000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_final_number(text, number):
    assert final_number(text) == (None if number is None else Fraction(number))


@pytest.mark.parametrize(
    ("model", "right"),
    [
        ("6b_finetuning", 45),
        ("6b_verification", 75),
        ("175b_finetuning", 65),
        ("175b_verification", 110),
    ],
)
def test_every_verdict_agrees_with_openais(reference_data, tmp_path, model, right):
    graded = [row[model] for row in read_rows(reference_data / "gsm8k-model-solutions.jsonl")]
    rows = [{"task_id": n, "completion": row["solution"]} for n, row in enumerate(graded)]
    scores = scores_of(
        tmp_path / "out.json",
        *("gsm8k", "--samples", write_rows(tmp_path / "samples.jsonl", rows)),
        *("--problems", reference_data / "gsm8k-test.jsonl", "--limit", 200),
    )
    assert scores["accuracy"] == right / 200
    verdicts = read_rows(tmp_path / "out.verdicts.jsonl")
    assert [row["passed"] for row in verdicts] == [row["is_correct"] for row in graded]


def test_odd_answers_are_read_and_stand_for_no_other_problem(reference_data, tmp_path, capsys):
    words = ("gsm8k", "--samples", reference_data / "inputs/gsm8k-odd-answers.jsonl")
    words += ("--problems", reference_data / "gsm8k-test.jsonl")
    assert run("evaluate", *words, "--output", tmp_path / "out.json") == 2
    message = capsys.readouterr().err
    assert "1,316 of the 1,319 problems" in message and "--limit 3" in message
    assert len(message) < 400 and not any(tmp_path.iterdir())
    assert scores_of(tmp_path / "out.json", *words, "--limit", 3)["passed"] == 3


@pytest.mark.parametrize("name", ["gsm8k-train.jsonl", "gsm8k-test.jsonl"])
def test_every_reference_answer_is_read(reference_data, name):
    for problem in read_problems(str(reference_data / name)).values():
        assert problem.answer == int(problem.solution.split("#### ")[-1].replace(",", ""))


@pytest.fixture
def problems(tmp_path):
    rows = [{"question": f"Twice {n}?", "answer": f"{n} + {n}\n#### {2 * n}"} for n in range(3)]
    return write_rows(tmp_path / "problems.jsonl", rows)


def test_each_problem_counts_once_whatever_its_number_of_samples(problems, tmp_path, capsys):
    answers = [(0, "0"), ("1", "7"), (0, "7"), (1.0, 2), (1, ""), (1, "9"), (2, "4"), (2, "4")]
    rows = [{"task_id": task_id, "completion": text} for task_id, text in answers]
    samples = tmp_path / "samples.json"
    samples.write_text(json.dumps(rows, indent=1), encoding="utf-8-sig")
    words = ("gsm8k", "--problems", problems, "--samples", samples)
    scores = scores_of(tmp_path / "out.json", *words, "--k", 2)
    assert scores["accuracy"] == pytest.approx((1 / 2 + 1 / 4 + 1) / 3)
    assert scores["pass@2"] == pytest.approx((1 + 1 / 2 + 1) / 3)
    assert "accuracy 0.5833" in capsys.readouterr().out
    assert scores_of(tmp_path / "out.json", *words, "--limit", 1)["accuracy"] == 1 / 2


def test_a_folder_is_scored_on_its_test_split(tmp_path):
    write_rows(tmp_path / "train.jsonl", [{"question": "Seen?", "answer": 1}])
    write_rows(tmp_path / "test.jsonl", [{"question": "Unseen?", "answer": 2}])
    assert [problem.answer for problem in read_problems(str(tmp_path)).values()] == [2]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ('{"task_id": 3, "completion": "1"}', [], "line 1: --problems has no task 3"),
        ('{"task_id": 0, "text": "1"}', [], "needs the key 'completion'. Its keys are: 'task_id'"),
        ('{"task_id": 0, "completion": null}', [], "'completion' must be text"),
        ('{"task_id": 0, "completion": "1"}\n{"task_id', [], "line 2: not valid JSON"),
        ("", [], "has no rows"),
        ('{"task_id": 2, "completion": "1"}', ["--limit", 1], "no sample of 1 of the 1 problem: 0"),
        ('{"task_id": 0, "completion": "1"}', ["--k", 2, "--limit", 1], "task 0 has 1"),
        ("", ["--model", "run"], "either --model, or --samples"),
        ("", ["--output", "samples.jsonl"], "both an input"),
    ],
)
def test_bad_input_is_named(problems, tmp_path, monkeypatch, capsys, text, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "samples.jsonl").write_text(text)
    assert run("evaluate", "gsm8k", "--problems", problems, "--samples=samples.jsonl", *flags) == 2
    assert message in capsys.readouterr().err


def test_scoring_a_file_needs_no_torch_and_names_idle_flags(problems, tmp_path):
    samples = write_rows(tmp_path / "samples.jsonl", [{"task_id": 0, "completion": "0"}])
    words = ["evaluate", "gsm8k", f"--problems={problems}", f"--samples={samples}", "--top-k=5"]
    words.append("--limit=1")
    code = f"import sys, megatron_lite as m; m.main({words}); assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "accuracy 1.0000" in done.stdout
    assert "makes no use of --top-k" in done.stderr
