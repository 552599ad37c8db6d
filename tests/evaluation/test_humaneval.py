import gzip
import itertools
import json

import pytest

from megatron_lite.evaluation.benchmark import pass_at_k
from megatron_lite.evaluation.humaneval import CodeProblem
from megatron_lite.evaluation.sandbox import Sandbox, Verdict
from tests.evaluation.files import RUN_CODE, read_rows, run, scores_of, write_rows

ADD = {
    "task_id": "add",
    "prompt": 'import math\n\n\ndef add(a, b):\n    """The sum."""\n',
    "entry_point": "add",
    "test": "def check(candidate):\n    assert candidate(1, 2) == 3\n",
}
RIGHT = "    return a + b\n"
WRONG = {
    "raises": "    raise ValueError\n",
    "loops": "    while True: pass\n",
    "sys.exit": "    import sys; sys.exit(0)\n",
    "os._exit": "    import os; os._exit(0)\n",
}


def score(tmp_path, problems, answers, *flags):
    rows = [{"task_id": task_id, "completion": text} for task_id, text in answers]
    samples = write_rows(tmp_path / "samples.jsonl", rows)
    words = ("humaneval", "--problems", problems, "--samples", samples, *RUN_CODE)
    return scores_of(tmp_path / "out.json", *words, *flags)


@pytest.fixture
def add(tmp_path):
    return write_rows(tmp_path / "problems.jsonl", [ADD])


@pytest.fixture
def real(reference_data):
    path = reference_data / "HumanEval.jsonl.gz"
    return path, [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def test_pass_at_k_is_the_share_of_draws_with_a_right_sample():
    for samples in range(1, 8):
        for right, k in itertools.product(range(samples + 1), range(1, samples + 1)):
            draws = list(itertools.combinations(range(samples), k))
            assert pass_at_k(samples, right, k) == sum(min(d) < right for d in draws) / len(draws)
    assert pass_at_k(5000, 1, 2500) == 0.5


@pytest.mark.parametrize("position", range(3))
def test_one_right_sample_of_three_in_any_position(tmp_path, add, position):
    answers = [("add", RIGHT if n == position else "    return 0") for n in range(3)]
    scores = score(tmp_path, add, answers, "--k", 1, 2, "--workers", 2)
    assert (scores["pass@1"], scores["pass@2"]) == (1 / 3, 2 / 3)
    passed = [row["passed"] for row in read_rows(tmp_path / "out.verdicts.jsonl")]
    assert passed == [n == position for n in range(3)]


def test_wrong_bodies_pass_nothing(tmp_path, add):
    scores = score(tmp_path, add, [("add", body) for body in WRONG.values()], "--timeout", 0.3)
    assert (scores["pass@1"], scores["timed_out"]) == (0, 1)


def test_the_limits_reach_the_sandbox(tmp_path, add):
    hungry = "    bytes(300 * 2**20)\n" + RIGHT
    slow = "    import time\n    while time.process_time() < 0.5: pass\n" + RIGHT
    answers = [("add", hungry), ("add", slow)]
    assert score(tmp_path, add, answers)["passed"] == 2
    assert score(tmp_path, add, answers, "--memory-mb", 200, "--timeout", 0.3)["passed"] == 0


def test_a_low_score_that_is_not_the_models_fault_is_pointed_out(tmp_path, caplog):
    sound = ADD | {"canonical_solution": RIGHT}
    broken = sound | {"task_id": "broken", "test": ADD["test"].replace("3", "4")}
    problems = write_rows(tmp_path / "problems.jsonl", [sound, broken])
    scores = score(tmp_path, problems, [("add", RIGHT[1:]), ("broken", RIGHT)])
    assert (scores["pass@1"], scores["invalid_python"], scores["unsolvable"]) == (0, 1, ["broken"])
    assert "lose their indentation" in caplog.text
    assert "canonical solution fails for broken" in caplog.text


def test_without_landlock_no_code_runs_until_two_flags_allow_it(tmp_path, add, capsys, monkeypatch):
    execute = Sandbox.run

    def without_landlock(self, source):
        return Verdict("not confined", False) if self.readable else execute(self, source)

    monkeypatch.setattr(Sandbox, "run", without_landlock)
    mark = tmp_path / "ran"
    rows = [{"task_id": "add", "completion": f"    open({str(mark)!r}, 'w')"}]
    words = ("evaluate", "humaneval", "--problems", add)
    words += ("--samples", write_rows(tmp_path / "samples.jsonl", rows))
    for given, needed in (RUN_CODE, RUN_CODE[::-1]):
        assert run(*words, given) == 2
        assert needed in capsys.readouterr().err
    assert run(*words, *RUN_CODE, "--k", 2) == 2
    assert not mark.exists()
    assert run(*words, *RUN_CODE) == 0
    assert mark.exists()


@pytest.mark.parametrize(
    ("rows", "message"),
    [([ADD, ADD], "line 2: task add appears twice"), ([ADD | {"test": ""}], "must define check")],
)
def test_unsound_problems_are_refused(tmp_path, capsys, rows, message):
    words = ("--problems", write_rows(tmp_path / "p.jsonl", rows), "--allow-code-execution")
    assert run("evaluate", "humaneval", "--model", "unopened", *words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "reply",
    [
        RIGHT,
        "def add(a, b):\n" + RIGHT,
        "Sure:\n```python\n" + RIGHT + "```\nDone.",
        "```\nadd(1, 2)\n```\nIt is:\n```python\ndef add(a, b):\n    return math.fsum([a, b])\n```",
        "<think>```python\ndef add(a, b):\n    return 0\n```\n</think>```python\n" + RIGHT + "```",
        "```python\ndef add(a, b):\n    return 0\n```\nNo.</think>\n" + RIGHT,
        "Cut short:\n```python\ndef add(a, b):\n" + RIGHT,
    ],
)
def test_code_is_found_in_a_chat_reply(reply):
    problem = CodeProblem(ADD["prompt"], ADD["test"], "add")
    program = problem.program(problem.completion_of(reply))
    assert Sandbox(isolate=False).run(program).failure is None


@pytest.mark.slow
def test_the_canonical_solutions_pass(tmp_path, real):
    path, rows = real
    scores = score(tmp_path, path, [(row["task_id"], row["canonical_solution"]) for row in rows])
    assert (scores["pass@1"], scores["passed"]) == (1, 164)


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_body_passes_none_of_the_real_problems(tmp_path, real, kind):
    path, rows = real
    answers = [(row["task_id"], WRONG[kind]) for row in rows]
    scores = score(tmp_path, path, answers, "--timeout", 0.1 if kind == "loops" else 3)
    assert (scores["pass@1"], scores["samples"]) == (0, 164)
