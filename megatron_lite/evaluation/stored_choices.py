"""`evaluate multiple-choice`: the tasks of --eval-tasks, on a stored model."""

import functools
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from megatron_lite.backends.language_model import LanguageModel
from megatron_lite.data.batch import IGNORED, Batch
from megatron_lite.evaluation.config import EvaluateConfig
from megatron_lite.evaluation.loading import load_model
from megatron_lite.evaluation.multiple_choice import Losses, MultipleChoice, read_tasks
from megatron_lite.evaluation.perplexity import DEFAULT_LENGTH
from megatron_lite.runtime.errors import UserError


def measure_choices(config: EvaluateConfig) -> dict[str, Any]:
    tasks = {name: rows[: config.limit] for name, rows in read_tasks(config.problems).items()}
    model = load_model(config.load)
    if model.encoder_decoder:
        raise UserError(f"{model.name} is an encoder-decoder, and the tasks need a causal model.")
    length = config.perplexity.seq_length or model.context or DEFAULT_LENGTH
    if length > (model.context or length):
        raise UserError(f"--seq-length {length} is beyond the model's context, {model.context}.")
    choices = MultipleChoice(tasks, model.tokenizer, length)
    losses = choices.losses(functools.partial(_row_losses, model), DEFAULT_LENGTH)
    by_source = {
        source: {"questions": len(tasks[name]), "truncated": choices.truncated[name]}
        for source, name in zip(config.problems, tasks, strict=True)
    }
    return {
        "tasks": choices.scores(losses),
        "by_source": by_source,
        "model": model.name,
        "settings": {"seq_length": length, "dtype": config.load.dtype},
    }


@torch.inference_mode()
def _row_losses(model: LanguageModel, batch: Batch, _: int) -> Losses:
    model.check_tokens([batch.tokens.max(), batch.labels.max()])
    tokens, labels = (torch.from_numpy(x).to(model.device) for x in (batch.tokens, batch.labels))
    counted = labels != IGNORED
    each = cross_entropy(model.logits(tokens)[counted].float(), labels[counted], reduction="none")
    if not each.isfinite().all():
        raise model.not_finite()
    by_token = torch.zeros(labels.shape, dtype=torch.float64)
    return by_token.masked_scatter(counted.cpu(), each.cpu().double()).sum(dim=1).numpy()
