"""Megatron's way to say which layers are of a kind: a list such as "([1]*3+[0])*6"."""

import ast
import functools
import itertools
from collections.abc import Iterable

MAX_TEXT, MAX_LENGTH = 40_000, 10_000
_MAX_RUNS = 4


@functools.cache
def layer_pattern(text: str) -> tuple[int, ...] | None:
    """Its zeros and ones, or None if it is no such list. The text is parsed, and never run."""
    try:
        return (
            _evaluate(ast.parse(text.strip(), mode="eval").body) if len(text) < MAX_TEXT else None
        )
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _evaluate(node: ast.expr) -> tuple[int, ...]:
    match node:
        case ast.List(items) if all(getattr(item, "value", None) in (0, 1) for item in items):
            return tuple(int(ast.literal_eval(item)) for item in items)
        case ast.BinOp(left, ast.Add(), right):
            if len(joined := _evaluate(left) + _evaluate(right)) <= MAX_LENGTH:
                return joined
        case ast.BinOp(part, ast.Mult(), ast.Constant(int(times))) | ast.BinOp(
            ast.Constant(int(times)), ast.Mult(), part
        ):
            if max(len(repeated := _evaluate(part)), 1) * times <= MAX_LENGTH:
                return repeated * times
    raise ValueError


def pattern_text(marks: Iterable[bool]) -> str:
    """The inverse of `layer_pattern`. A few long runs are written as "[0]*3+[1]*58"."""
    runs = [(int(mark), len(list(run))) for mark, run in itertools.groupby(marks)]
    if len(runs) > _MAX_RUNS:
        return "[" + ",".join(str(mark) for mark, length in runs for _ in range(length)) + "]"
    return "+".join(f"[{mark}]*{length}" for mark, length in runs)
