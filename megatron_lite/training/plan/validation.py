"""Before the start: the tasks that a validation scores, and what a validation costs."""

import logging

from megatron_lite.config.sections.batch import BatchConfig
from megatron_lite.datasets.held_out import HeldOut
from megatron_lite.evaluation.multiple_choice import MultipleChoice, read_tasks
from megatron_lite.runtime.errors import UserError, counted
from megatron_lite.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

ALWAYS_ALLOWED_TOKENS = 100_000_000  # in a validation, however little training lies between two
_STEP_OVER_FORWARD = 3  # in FLOPs


def open_tasks(
    batch: BatchConfig, tokenizer: Tokenizer | None, *, encoder_decoder: bool
) -> MultipleChoice | None:
    if not batch.eval_tasks:
        return None
    if encoder_decoder:
        raise UserError("Leave out --eval-tasks: they need a causal model, not an encoder-decoder.")
    if tokenizer is None:
        raise UserError(
            "--eval-tasks needs a tokenizer: pass --tokenizer-type or --tokenizer-model."
        )
    return MultipleChoice(read_tasks(batch.eval_tasks), tokenizer, batch.seq_length)


def check_cost(batch: BatchConfig, valid: HeldOut, tasks: MultipleChoice | None) -> None:
    """Each corpus adds to it, so say what it is wherever --eval-iters does not."""
    samples, asked = sum(each.samples for each in valid), batch.eval_iters * batch.eval_batch_size
    tokens = sum(each.stream.token_count(range(each.samples)) for each in valid)
    training = _STEP_OVER_FORWARD * batch.eval_interval * batch.global_batch_size * batch.seq_length
    corpora = counted(len(valid), "corpus", "corpora")
    if samples > asked and tokens > max(training, ALWAYS_ALLOWED_TOKENS):
        raise UserError(
            f"A validation would score {tokens:,} tokens of {corpora}, which costs more than the "
            "training between two validations. Group the files into fewer corpora, or pass "
            f"--eval-tokens-per-corpus {max(1, training // 10 // len(valid))} to spend a tenth."
        )
    is_capped = any(each.samples < min(asked, each.stream.samples_per_epoch) for each in valid)
    if not (len(valid) > 1 or is_capped or tasks):
        return
    parts = [f"{tokens:,} tokens of {corpora}" + " (see --eval-tokens-per-corpus)" * is_capped]
    parts = parts if valid else []
    if tasks:
        parts.append(f"{tasks.tokens:,} tokens of {counted(len(tasks.tasks), 'task')}")
        tokens += tasks.tokens
    logger.info(
        f"Each validation reads {' and '.join(parts)}, which adds about {tokens / training:.1%} to "
        "the training's FLOPs."
    )
