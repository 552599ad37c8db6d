"""GSM8K: word problems, scored by the final number."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from megatron_lite.evaluation.reasoning import without_reasoning
from megatron_lite.evaluation.rows import read_rows
from megatron_lite.runtime.errors import UserError

# A base model goes on to invent the next question.
STOP_TEXTS = ("\nQuestion:",)

_NUMBER = r"""
    (?:(?<![\w)])(?P<minus>-)\\?[$€£]?)?            # a sign, but not the dash of 16-3
    (?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.)])\.\d+)
    (?:/(?P<denominator>[1-9]\d*))?
"""
_ANY_NUMBER = re.compile(_NUMBER, re.VERBOSE)
_NEXT_QUESTION = re.compile(r"\n(?:Question|Q):")
# Only a unit may follow, since "#### 2. Add them up" is a Markdown heading.
_ANSWER_LINE = re.compile(
    rf"\#{{4}}[ \t*\\$€£]*{_NUMBER}[%*$]*(?:[ ][a-z]+){{0,3}}[.*]*[ \t\r]*$",
    re.VERBOSE | re.MULTILINE,
)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>([^<]*)</answer>")
_STATED = re.compile(
    rf"""(?:answer[ ]is|final[ ]answer
    |\n[ *\#]{{0,8}}answer\**:(?=.*\s*\Z)  # on the last line, since it may also open a solution
    )[\s:*\\$€£(]*{_NUMBER}""",
    re.VERBOSE | re.I,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_MOST_DIGITS = 1000  # A model can repeat a digit until Python refuses to read the number.


def final_number(text: str) -> Fraction | None:
    """The number that the text marks as its answer, or else its last one."""
    text = without_reasoning(text)
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("\\,", ",")
    text = _LATEX_FRACTION.sub(r"\1/\2", text.replace(",\\!", ","))
    found = _answer_in(text)
    if found is None or len(found[0]) > _MOST_DIGITS:
        return None
    value = Fraction(found["digits"].replace(",", "")) / int(found["denominator"] or 1)
    return -value if found["minus"] else value


def _answer_in(text: str) -> re.Match[str] | None:
    first = _ANY_NUMBER.search(text)
    if first and (question := _NEXT_QUESTION.search(text, first.end())):
        text = text[: question.start()]
    if line := _ANSWER_LINE.search(text):
        return line
    for box in reversed(list(_BOXED.finditer(text))):
        if number := _ANY_NUMBER.search(box[0].rpartition("=")[2]):
            return number
    stated = [None, *_STATED.finditer(text)][-1]
    if stated and "=" not in text[stated.end() :]:  # not "The answer is 9 * 2 = 18"
        return stated
    return [None, *_ANY_NUMBER.finditer(text)][-1]


@dataclass(frozen=True)
class MathProblem:
    question: str
    solution: str
    answer: Fraction

    def failure(self, completion: str) -> str | None:
        given = final_number(completion)
        if given == self.answer:
            return None
        return "no number" if given is None else f"{given} is not {self.answer}"

    def plain_prompt(self, examples: Sequence["MathProblem"]) -> str:
        solved = (f"Question: {one.question}\nAnswer: {one.solution}\n\n" for one in examples)
        return "".join(solved) + f"Question: {self.question}\nAnswer:"

    def messages(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": self.question}]


def read_problems(source: str, split: str | None = None) -> dict[str, MathProblem]:
    """By task id, which is the row's number from 0."""
    problems = {}
    for number, row in enumerate(read_rows(source, split)):
        solution = row.text("answer", or_number=True)
        answer = final_number(solution)
        if answer is None:
            raise UserError(f"{row.place}: the answer has no number. End it with '#### <number>'.")
        problems[str(number)] = MathProblem(row.text("question"), solution, answer)
    return problems
