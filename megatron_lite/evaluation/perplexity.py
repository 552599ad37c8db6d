"""Perplexity: the exponential of the mean loss, over every token of the text but its first."""

import itertools
import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from megatron_lite.backends.language_model import LanguageModel
from megatron_lite.data.batch import IGNORED
from megatron_lite.data.indexed.file import IndexedFile, as_prefix, beside
from megatron_lite.evaluation.config import EvaluateConfig, PerplexityConfig
from megatron_lite.evaluation.loading import load_model
from megatron_lite.evaluation.rows import held_out_split
from megatron_lite.preprocess.cache import tokenize_cached
from megatron_lite.runtime.errors import UserError

logger = logging.getLogger(__name__)

DEFAULT_LENGTH = 2048  # and the tokens of one batch, whose logits are all in memory at once


def measure_perplexity(config: EvaluateConfig) -> dict[str, Any]:
    model = load_model(config.load)
    if model.encoder_decoder:
        raise UserError(
            f"{model.name} is an encoder-decoder, which gives plain text no probability. "
            "`train` reports its perplexity on pairs of source and target, as valid_ppl."
        )
    length = config.perplexity.seq_length or min(model.context or DEFAULT_LENGTH, DEFAULT_LENGTH)
    stride = config.perplexity.stride or length
    if length > (model.context or length):
        raise UserError(f"--seq-length {length} is beyond the model's context, {model.context}.")
    if stride > length:
        raise UserError(f"--stride {stride} would skip tokens. Keep it within {length}.")

    totals = {}
    with tempfile.TemporaryDirectory() as scratch:
        sources = {
            source: _prefix(source, model, config.perplexity, Path(scratch))
            for source in config.problems
        }
        for source, prefix in sources.items():
            with closing(IndexedFile(prefix)) as file:
                file.check_tokenizer(model.tokenizer)
                count = min(file.token_count - 1, config.perplexity.max_tokens or file.token_count)
                if count < 1:
                    raise UserError(f"{source} has no token to predict.")
                logger.info("Scoring %s tokens of %s.", f"{count:,}", source)
                totals[source] = _total_loss(model, file, count, length, stride), count

    overall = _scores(*map(sum, zip(*totals.values(), strict=True)))
    by_source = {source: _scores(*total) for source, total in totals.items()}
    settings = {"seq_length": length, "stride": stride, "dtype": config.load.dtype}
    return overall | {"by_source": by_source, "model": model.name, "settings": settings}


def windows(count: int, length: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """The start and stop of each window's inputs, and how many of its last predictions are new."""
    start = done = 0
    while done < count:
        stop = min(start + length, count)
        yield start, stop, stop - done
        start, done = start + stride, stop


def _prefix(source: str, model: LanguageModel, config: PerplexityConfig, scratch: Path) -> Path:
    if beside(as_prefix(source), ".idx").exists():
        return as_prefix(source)
    limit = config.max_tokens and config.max_tokens + 1
    split = held_out_split(source)
    return tokenize_cached([source], model.tokenizer, scratch, config.reading, split, limit)


@torch.inference_mode()
def _total_loss(
    model: LanguageModel, file: IndexedFile, count: int, length: int, stride: int
) -> float:
    total = 0.0
    remaining = windows(count, length, stride)
    while batch := list(itertools.islice(remaining, max(1, DEFAULT_LENGTH // length))):
        inputs = torch.zeros(len(batch), batch[0][1] - batch[0][0], dtype=torch.long)
        labels = torch.full_like(inputs, IGNORED)
        for row, (start, stop, new) in enumerate(batch):
            tokens = torch.from_numpy(file.tokens(start, stop + 1).astype(np.int64))
            model.check_tokens(tokens.tolist())
            inputs[row, : stop - start] = tokens[:-1]
            labels[row, stop - start - new : stop - start] = tokens[-new:]
        logits = model.logits(inputs.to(model.device)).flatten(0, 1).float()
        total += cross_entropy(logits, labels.to(model.device).flatten(), reduction="sum").item()
        if not math.isfinite(total):
            raise model.not_finite()
    return total


def _scores(total_loss: float, tokens: float) -> dict[str, Any]:
    loss = total_loss / tokens
    return {"perplexity": math.exp(min(loss, 700)), "loss": loss, "tokens": tokens}
