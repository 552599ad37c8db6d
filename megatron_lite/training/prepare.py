"""From flags to a checked plan. Nothing here builds a model or writes to the run folder."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_lite.config.checks import resolve
from megatron_lite.config.megatron.flavor import describe
from megatron_lite.config.options import as_typed, flatten, options_of, override
from megatron_lite.config.request import TrainRequest
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.datasets import (
    Datasets,
    names_training_data,
    open_datasets,
    tokens_needed,
)
from megatron_lite.datasets.batch_schedule import BatchSchedule
from megatron_lite.datasets.listing import Listing
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.hf.continued import continued_model_config
from megatron_lite.formats.hf.publish import check_publishable
from megatron_lite.formats.hf.tokenizer import check_tokenizer_export
from megatron_lite.formats.megatron.source import MegatronSource
from megatron_lite.formats.source import HubDetails, ModelSource
from megatron_lite.optim.factories import OPTIMIZER_FACTORIES
from megatron_lite.optim.schedule import Schedule, build_schedule
from megatron_lite.runtime.errors import Problems, UserError, listed, require, suggest
from megatron_lite.tokenizer import Tokenizer, load_tokenizer
from megatron_lite.tokenizer.simple import NullTokenizer
from megatron_lite.tokenizer.stored import tokenizer_for_weights
from megatron_lite.training.continuity import check_continuity
from megatron_lite.training.export import settle_export, wants_export
from megatron_lite.training.inheritance import check_inherited_mix, under_start
from megatron_lite.training.start import Start, choose_start

if TYPE_CHECKING:
    from megatron_lite.backends.transformers.backend import TransformersBase

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunPlan:
    config: TrainConfig  # resolved: nothing in it is left to be derived
    world_size: int
    tokenizer: Tokenizer | None
    data: Datasets | None  # at the start's position; a dry run may have none
    batches: BatchSchedule
    schedule: Schedule
    start: Start
    # A transformers model: the start itself, or what our checkpoint's tensors are loaded over.
    base: "TransformersBase | None" = None

    @property
    def datasets(self) -> Datasets:
        assert self.data is not None
        return self.data

    def hub_details(self) -> HubDetails:
        origin = self.base or self.start.source
        details = origin.hub_details() if origin else HubDetails()
        if not (facts := self.datasets.examples):
            return details
        return dataclasses.replace(
            details,
            datasets=facts.datasets or details.datasets,
            licenses=facts.licenses or details.licenses,
            sources=facts.sources or details.sources,
        )


def prepare_run(
    request: TrainRequest,
    world_size: int,
    damaged: Mapping[Path, str] | None = None,
    listing: Listing | None = None,
) -> RunPlan:
    """`damaged` names checkpoints that failed their checksums, so that an earlier one is taken.

    `listing` is what another rank found of the data, so that this one need not open every file.
    """
    asked = request.config()
    tokenizer, start, problems = _open_start(request, damaged or {})
    request, notices = under_start(request, start)
    config, base = request.config(), None
    if (config.tokenizer, config.model.vocab_size) != (asked.tokenizer, asked.model.vocab_size):
        tokenizer, start, problems = _open_start(request, damaged or {})
    with problems.collect():
        _say_how_flags_are_read(request, notices)
    with problems.collect():
        if start and start.source:
            base = _transformers_base(start.source, _without_derived_sizes(request))
            config = _under_stored_model(request, start)
            tokenizer = _tokenizer_for(start, tokenizer, config)
        if start:  # Without one, the sizes that it would have given would be called missing.
            config = resolve(config, world_size, native=base is None)
    with problems.collect():
        _check_extras(config, native=base is None)
    if problems.messages and not config.data.train_data:
        _add_faults_of_indexed_data(config, tokenizer, problems)
    problems.raise_if_any()
    assert start is not None

    data = None
    if names_training_data(config.data) or not request.dry_run:
        encoder_decoder = base is not None and base.encoder_decoder
        data = open_datasets(
            config,
            tokenizer,
            tokens_needed=tokens_needed(config.batch),
            encoder_decoder=encoder_decoder,
            position=start.progress.data if start.continues else None,
            listing=listing,
        )
        tokenizer = data.tokenizer
    config = _with_vocabulary(config, tokenizer, start)
    progress = start.progress
    batches = BatchSchedule(
        config.batch,
        data.train.samples_per_epoch if data else None,
        start=(progress.iteration, progress.consumed_samples),
    )
    with problems.collect():
        config = settle_export(config, start, data)
        if tokenizer and wants_export(config) and not start.continues:
            check_tokenizer_export(tokenizer, config.model, start.source)
    with problems.collect():
        check_continuity(start, config)
    problems.raise_if_any()
    schedule = build_schedule(
        config,
        batches.total_samples,
        progress.schedule,
        progress.schedule_samples,
        progress.consumed_samples,
    )
    if data and start.continues:
        data = data.resume(progress.data, progress.consumed_samples)
        check_inherited_mix(request, start, data.train)
    return RunPlan(config, world_size, tokenizer, data, batches, schedule, start, base)


def _open_start(
    request: TrainRequest, damaged: Mapping[Path, str]
) -> tuple[Tokenizer | None, Start | None, Problems]:
    problems, config = Problems(), request.config()
    tokenizer = start = None
    with problems.collect():
        if config.tokenizer.names_a_tokenizer:
            tokenizer = load_tokenizer(config.tokenizer, vocab_size=config.model.vocab_size)
    with problems.collect():
        start = choose_start(_without_derived_sizes(request), tokenizer, damaged)
    return tokenizer, start, problems


def _without_derived_sizes(request: TrainRequest) -> TrainConfig:
    """A run's config.yaml holds the sizes that the run worked out. They ask nothing of its base."""
    unset = {"vocab_size": 0, "max_position_embeddings": None}
    return override(request.config(), **{name: unset[name] for name in request.stored & {*unset}})


def _say_how_flags_are_read(request: TrainRequest, notices: list[str]) -> None:
    if request.reading.reason:
        logger.info("%s", describe(request.reading, request.given, request.typed))
    for notice in notices:
        logger.info("%s", notice)
    optimizer = request.config().optimizer
    if not request.reading.flavor and optimizer.optimizer == "adam" and optimizer.weight_decay:
        logger.warning(
            "--optimizer adam adds the weight decay to the gradient (coupled L2), as "
            "Megatron-DeepSpeed does. For decoupled decay, which is what NVIDIA's Megatron-LM "
            "calls adam, pass --optimizer adamw."
        )


def _transformers_base(source: ModelSource, config: TrainConfig) -> "TransformersBase | None":
    if source.native:
        return None
    from megatron_lite.backends.transformers.backend import TransformersBase, open_base

    if isinstance(source, Checkpoint):
        return open_base(config, source)
    assert isinstance(source, TransformersBase)
    return source


def _under_stored_model(request: TrainRequest, start: Start) -> TrainConfig:
    """The flags, with the stored model's settings wherever they are silent."""
    assert start.source is not None
    stored, config = start.source.model_config, request.config()
    given = {name: v for name, v in request.values.items() if name in options_of(ModelConfig)}
    # The vocabulary may have grown past the flag, which for NullTokenizer also leaves out the EOD.
    if start.continues or config.tokenizer.tokenizer_type == "NullTokenizer":
        given.pop("vocab_size", None)
    model = override(stored, **given)
    if start.source.native and not (start.continues and model == stored):
        try:
            model = continued_model_config(stored, given, config.batch.seq_length)
        except UserError as error:
            way_out = " For a new run, choose another --save." if start.is_own else ""
            origin = f"The stored weights are those of {start.source.description}.{way_out}"
            raise UserError(f"{error}\n{origin}") from None
    if "num_layers" in given:  # The flags seem to describe the model, so say where they do not.
        _name_inherited_settings(model, config.model, start.source)
    config = dataclasses.replace(config, model=model)

    saved = start.source.config if isinstance(start.source, Checkpoint) and start.continues else {}
    if saved.get("global_batch_size") and not config.batch.global_batch_size:
        # The default follows the rank count, and a new layout must not change the result.
        config = override(config, global_batch_size=saved["global_batch_size"])
    return config


def _name_inherited_settings(model: ModelConfig, flags: ModelConfig, source: ModelSource) -> None:
    inherited = [
        as_typed(name, value)
        for name, value in flatten(model).items()
        # Sizes that are unset in the flags are derived, here as there.
        if (given := getattr(flags, name)) != value
        and (given or given is False)
        and name != "vocab_size"
    ]
    if inherited:
        logger.warning(
            "The flags leave out what %s has, so that is kept: %s.",
            source.description,
            listed(inherited, limit=10),
        )


def _tokenizer_for(start: Start, given: Tokenizer | None, config: TrainConfig) -> Tokenizer | None:
    source = start.source
    assert source is not None
    resumed = source.config if isinstance(source, Checkpoint) and start.continues else {}
    stored = source.tokenizer()
    are_null = isinstance(given, NullTokenizer) and isinstance(stored, NullTokenizer)
    if resumed and given and stored and are_null and given.eod_id != stored.eod_id:
        raise UserError(
            f"The flags end documents with id {given.eod_id}, but {source.description} was "
            f"trained with {stored.eod_id}. Keep --vocab-size and --megatron-flavor as they were."
        )
    return tokenizer_for_weights(stored, given, config.tokenizer, source.description, resumed)


def _with_vocabulary(config: TrainConfig, tokenizer: Tokenizer | None, start: Start) -> TrainConfig:
    rows = config.model.vocab_size
    if tokenizer is None and not rows:
        raise UserError(
            "The vocabulary's size is unknown. Pass --tokenizer-type and --tokenizer-model, "
            "or --vocab-size."
        )
    if tokenizer is None or tokenizer.vocab_size <= rows:
        return config
    if rows and start.source is None and config.tokenizer.tokenizer_type != "NullTokenizer":
        raise UserError(
            f"--vocab-size {rows} is below the {tokenizer.vocab_size} tokens of {tokenizer.name}. "
            "Leave the flag out."
        )
    # Megatron stores no tokenizer to compare with, so the size is the only sign of a wrong one.
    is_megatrons = isinstance(start.source, MegatronSource) and start.continues
    if start.source and is_megatrons and not config.tokenizer.add_tokens:
        raise UserError(
            f"{tokenizer.name} has {tokenizer.vocab_size:,} tokens, but {start.source.description} "
            f"was trained with {rows:,}. Pass that run's tokenizer, or --finetune to start a new "
            "run with more embedding rows."
        )
    if start.source is not None:
        logger.info(
            "The embedding grows from %d to %d rows; the new ones start at the mean of the old.",
            rows,
            tokenizer.vocab_size,
        )
    return override(config, vocab_size=tokenizer.vocab_size)


def _check_extras(config: TrainConfig, *, native: bool) -> None:
    problems = Problems()
    name = config.optimizer.optimizer
    if name not in OPTIMIZER_FACTORIES:
        problems.add(
            f"Unknown --optimizer {name}.{suggest(name, OPTIMIZER_FACTORIES)} The choices are "
            f"{', '.join(OPTIMIZER_FACTORIES)}, and what you add to OPTIMIZER_FACTORIES."
        )
    tuning = config.finetuning
    if (tuning.lora_rank or tuning.quantize) and native and not config.checkpoint.hf_model:
        problems.add(
            "--lora-rank and --quantize need --hf-model. Convert a checkpoint with --to hf first."
        )
    with problems.collect():
        if name == "adamw8bit":
            require("bitsandbytes", extra="finetune", needed_for="--optimizer adamw8bit")
    with problems.collect():
        check_publishable(config.export)
    with problems.collect():
        if config.logging.wandb_project:
            require("wandb", extra="wandb", needed_for="--wandb-project")
    problems.raise_if_any()


def _add_faults_of_indexed_data(
    config: TrainConfig, tokenizer: Tokenizer | None, problems: Problems
) -> None:
    """Opening indexed files is quick, so their faults join the report on the flags."""
    if config.batch.seq_length and (config.data.data_file_list or config.data.data_path):
        with problems.collect():
            open_datasets(config, tokenizer, tokens_needed=None)
