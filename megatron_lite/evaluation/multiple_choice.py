"""Multiple-choice tasks, scored as lm-eval does by the log-likelihood of each choice.

Training and `evaluate` differ only in the function that gives the losses of a batch's rows.
"""

import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_lite.data.batch import IGNORED, Batch
from megatron_lite.evaluation.questions import Question, read_questions, task_name
from megatron_lite.runtime.errors import Problems, UserError, counted, printable
from megatron_lite.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Losses = NDArray[np.float64]
RowLosses = Callable[[Batch, int], Losses]  # of a batch, in micro-batches of so many rows
Scores = dict[str, dict[str, float]]  # by task, by metric
_WIDTH_MULTIPLE = 16  # so that batches have few shapes


class Request(NamedTuple):
    """A query's tokens, then a choice's."""

    tokens: bytes  # as int32
    scored: int  # how many are the choice's

    @property
    def length(self) -> int:
        """Of the model's input, which lacks the last token."""
        return len(self.tokens) // 4 - 1


def read_tasks(files: Sequence[str]) -> dict[str, list[Question]]:
    problems, tasks = Problems(), {}
    paths: dict[str, Path] = {}
    for path in (Path(file).expanduser() for file in files):
        if (name := printable(task_name(path))) in paths:
            problems.add(f"{paths[name]} and {path} would both be the task {name}. Rename one.")
        paths[name] = path
        with problems.collect():
            tasks[name] = read_questions(path)
    problems.raise_if_any()
    return tasks


class MultipleChoice:
    def __init__(self, tasks: dict[str, list[Question]], tokenizer: Tokenizer, length: int) -> None:
        """The model reads at most `length` tokens at once."""
        self.tasks, self._tokenizer, self._length = tasks, tokenizer, length
        problems = Problems()
        self._requests: dict[str, list[list[Request]]] = {name: [] for name in tasks}
        self.truncated = dict.fromkeys(tasks, 0)  # questions whose start is dropped
        for name, questions in tasks.items():
            for question in questions:
                with problems.collect():
                    self._add(name, question)
        problems.raise_if_any()
        for name, count in self.truncated.items():
            if count:
                logger.info(
                    f"{name} has {counted(count, 'question')} longer than {length:,} tokens, whose "
                    "start is dropped."
                )
        # Equal choices are scored once, so that rounding cannot decide between them.
        distinct = {
            request for task in self._requests.values() for each in task for request in each
        }
        self._longest_first = sorted(distinct, key=lambda request: (-request.length, request))

    @property
    def tokens(self) -> int:
        """How many the model reads to score all tasks."""
        return sum(request.length for request in self._longest_first)

    def losses(
        self,
        row_losses: RowLosses,
        micro_batch_tokens: int,
        micro_batches: int = 1,
        rank: int = 0,
        ranks: int = 1,
    ) -> Losses:
        """This rank's share of what `scores` takes. All ranks get batches of the same shapes."""
        requests, start = self._longest_first, 0
        losses = np.zeros(len(requests))
        while start < len(requests):
            width = -(-requests[start].length // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
            width, left = min(width, self._length), -(-(len(requests) - start) // ranks)
            size = min(max(1, micro_batch_tokens // width), left)
            rows = size * min(micro_batches, -(-left // size))
            own = slice(start + rank * rows, start + (rank + 1) * rows)
            losses[own] = row_losses(_batch(requests[own], rows, width), size)[: len(losses[own])]
            start += ranks * rows
        return losses

    def scores(self, losses: Losses) -> Scores:
        loss_of = dict(zip(self._longest_first, losses.tolist(), strict=True))
        return {
            name: _scores(questions, [[loss_of[r] for r in each] for each in self._requests[name]])
            for name, questions in self.tasks.items()
        }

    def _add(self, name: str, question: Question) -> None:
        """A choice's tokens are those by which it lengthens the query's, and so they take in any
        white space that ends the query.
        """
        tokenizer, query = self._tokenizer, question.query
        try:
            texts = [query.rstrip(), *(f"{query} {choice}" for choice in question.choices)]
            context, *wholes = tokenizer.encode_batch(texts)
        except UserError as error:
            raise UserError(f"{question.place}: {error}") from None
        answers = [whole[len(context) :] for whole in wholes]
        if tokenizer.adds_bos or not context:
            context = [tokenizer.eod_id if tokenizer.bos_id is None else tokenizer.bos_id, *context]
        if not all(answers):
            raise UserError(f"{question.place}: {tokenizer.name} gives a choice no tokens.")
        if (longest := max(map(len, answers))) > self._length:
            raise UserError(
                f"{question.place}: a choice has {longest:,} tokens, and the model reads "
                f"{self._length:,} at once. Raise --seq-length, or leave the question out."
            )
        self.truncated[name] += len(context) + longest > self._length + 1
        kept = [np.array(context + answer, np.int32)[-self._length - 1 :] for answer in answers]
        self._requests[name].append(
            [Request(ids.tobytes(), len(answer)) for ids, answer in zip(kept, answers, strict=True)]
        )


def _batch(requests: list[Request], rows: int, width: int) -> Batch:
    """Padded on the right, where no causal model looks."""
    tokens, labels = np.zeros((rows, width), np.int64), np.full((rows, width), IGNORED, np.int64)
    for row, request in enumerate(requests):
        ids, stop = np.frombuffer(request.tokens, np.int32), request.length
        tokens[row, :stop] = ids[:-1]
        labels[row, stop - request.scored : stop] = ids[-request.scored :]
    return Batch(tokens, labels, np.zeros(rows, np.int64))


def _scores(questions: list[Question], losses: list[list[float]]) -> dict[str, float]:
    right = right_by_character = gold_loss = gold_bytes = 0.0
    for question, each in zip(questions, losses, strict=True):
        if not math.isfinite(sum(each)):  # A diverged model must not seem to guess.
            right = right_by_character = gold_loss = math.nan
        with np.errstate(divide="ignore"):  # HellaSwag's cleaning can empty a choice.
            by_character = np.divide(each, [len(choice) for choice in question.choices])
        right += int(np.argmin(each)) == question.gold
        right_by_character += int(np.argmin(by_character)) == question.gold
        gold_loss += each[question.gold]
        spaces = question.query[len(question.query.rstrip()) :]
        gold_bytes += len(f"{spaces} {question.choices[question.gold]}".encode())
    return {
        "accuracy": right / len(questions),
        "accuracy_norm": right_by_character / len(questions),
        "gold_bits_per_byte": gold_loss / math.log(2) / gold_bytes,
    }
