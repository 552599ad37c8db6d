"""`inspect --step N --model DIR`: a stored model's loss on each sample, with training's masks."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch

from megatron_lite.backends.choice import open_model
from megatron_lite.backends.language_model import LanguageModel
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.batch import IGNORED, SampleStream
from megatron_lite.evaluation.config import LoadConfig
from megatron_lite.evaluation.loading import load_model
from megatron_lite.formats.checkpoint.store import Checkpoint, checkpoint_folders, stage_folders
from megatron_lite.model.micro_batch import micro_batch
from megatron_lite.runtime.errors import UserError, counted
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.simple import NullTokenizer

logger = logging.getLogger(__name__)


def weights_for_step(
    location: str, run: Checkpoint | None, step: int
) -> tuple[str, ModelConfig | None]:
    """The step's own run stands for its latest checkpoint that has not yet learned the samples.

    If that is the end of the stage before, it comes with the context and RoPE of the step's own.
    """
    folder = Path(location).expanduser()
    folders = [each.resolve() for each in stage_folders(folder) or [folder]]
    if run is None or (own := run.path.parent.resolve()) not in folders:
        return location, None
    saved = checkpoint_folders(run.path.parent)
    if (place := folders.index(own)) and run.progress.origin[0]:  # It continues the stage before.
        saved = checkpoint_folders(folders[place - 1]) | saved
    chosen = max((each for each in saved if each < step), default=min(saved))
    if chosen >= step:
        logger.warning(f"{own} has no checkpoint before step {step}, so these losses are low.")
    return str(saved[chosen]), None if saved[chosen].parent == run.path.parent else run.model_config


def load_for_samples(
    location: str,
    architecture: ModelConfig | None,
    config: TrainConfig,
    tokenizer: Tokenizer | None,
) -> LanguageModel:
    """In the run's precision. `tokenizer` is that of the samples."""
    trust, precision = config.tokenizer.trust_remote_code, config.precision
    own = open_model(location, trust, tokenizer=tokenizer, training_state=False).tokenizer()
    if own and tokenizer and own.fingerprint != tokenizer.fingerprint:
        raise UserError(
            f"--model {location} has another tokenizer ({own.name}) than the samples "
            f"({tokenizer.name}). Name a model that was trained with theirs."
        )
    dtype: Literal["fp32", "bf16", "fp16"] = (
        "bf16" if precision.bf16 else "fp16" if precision.fp16 else "fp32"
    )
    flags = LoadConfig(location, dtype=dtype, tokenizer=TokenizerConfig(trust_remote_code=trust))
    # Ids need no tokenizer.
    return load_model(flags, own or tokenizer or NullTokenizer(0), architecture)


def sample_losses(
    model: LanguageModel, stream: SampleStream, samples: range
) -> Iterator[dict[str, Any]]:
    """Each one's mean loss, and the tokens that count. Their overall mean is logged at the end."""
    network, total, count = model.as_trained(), 0.0, 0
    for number in samples:
        batch = stream.batch(range(number, number + 1))
        model.check_tokens([int(batch.tokens.max()), int(batch.labels.max())])
        if (batch.source_tokens is not None) != model.encoder_decoder:
            raise UserError(f"Only one of --model {model.name} and the run is an encoder-decoder.")
        length = batch.tokens.shape[1]
        if length > (model.context or length):
            raise UserError(
                f"The samples have {length} tokens, and --model {model.name} reads {model.context}."
            )
        tokens, summed = int((batch.labels != IGNORED).sum()), 0.0
        if tokens:
            with torch.no_grad():
                losses = network(micro_batch(batch, slice(None), model.device)).token_losses
            summed = float(losses.double().sum())
        total, count = total + summed, count + tokens
        loss = summed / tokens if tokens and math.isfinite(summed) else None  # JSON has no NaN.
        yield {"loss": loss, "loss_tokens": tokens}
    mean = f"{total / count:.6f}" if count else "undefined"
    logger.info(f"The mean loss of {model.name} is {mean}, over {counted(count, 'token')}.")
