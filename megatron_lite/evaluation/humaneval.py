"""HumanEval: Python functions to complete, scored by running their tests."""

import re
from dataclasses import dataclass

from megatron_lite.evaluation.reasoning import without_reasoning
from megatron_lite.evaluation.rows import read_rows
from megatron_lite.runtime.errors import UserError

# The function has ended where a line starts with one of these (Chen et al., 2021).
STOP_TEXTS = ("\nclass", "\ndef", "\n#", "\nif", "\nprint")
# What a body might start with, to tokenize the prompt's last newline as it is inside a file.
LIKELY_CONTINUATION = "    pass"

_CODE_BLOCK = re.compile(r"^ *```[^\n]*\n(.*?)(?:^ *```|\Z)", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class CodeProblem:
    prompt: str
    test: str
    entry_point: str
    solution: str | None = None

    def program(self, completion: str) -> str:
        return f"{self.prompt}{completion}\n{self.test}\ncheck({self.entry_point})\n"

    def messages(self) -> list[dict[str, str]]:
        request = "Complete this Python function. Reply with the whole function in a code block."
        return [{"role": "user", "content": f"{request}\n\n```python\n{self.prompt.strip()}\n```"}]

    def completion_of(self, reply: str) -> str:
        """The code in a chat reply. A whole function follows the prompt's stub, and replaces it."""
        reply = without_reasoning(reply)
        blocks = _CODE_BLOCK.findall(reply) or [reply]
        return next((block for block in blocks if f"def {self.entry_point}" in block), blocks[0])


def read_problems(source: str) -> dict[str, CodeProblem]:
    problems = {}
    for row in read_rows(source):
        task_id = row.task_id()
        if task_id in problems:
            raise UserError(f"{row.place}: task {task_id} appears twice. Remove one of them.")
        solution = row.text("canonical_solution") if row.values.get("canonical_solution") else None
        name = row.text("entry_point").strip()
        problem = CodeProblem(row.text("prompt"), row.text("test"), name, solution)
        # Without this, a call to a missing name would fail every sample and look like a score.
        if not name.isidentifier() or "def check(" not in problem.test:
            raise UserError(
                f"{row.place}: 'test' must define check(candidate), and 'entry_point' must be the "
                "name of the function to pass to it."
            )
        problems[task_id] = problem
    return problems
