"""From a command line to its start, its tokenizer and its complete config.

This and `inheritance` are all that know which flags were given. What follows gets the config.
"""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

from megatron_lite.backends.choice import prepare_backend
from megatron_lite.config.checks import resolve
from megatron_lite.config.experts import balancing_warnings
from megatron_lite.config.megatron.flavor import NVIDIA_MUON, describe
from megatron_lite.config.options import as_typed, flatten, options_of, override
from megatron_lite.config.request import TrainRequest
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.datasets import open_datasets
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.source import ModelSource
from megatron_lite.model.multipliers import PARAMETER_GROUPS, ParameterGroup
from megatron_lite.optim.mup import mup_faults
from megatron_lite.runtime.errors import Problems, UserError, listed
from megatron_lite.tokenizer import Tokenizer, load_tokenizer
from megatron_lite.tokenizer.simple import NullTokenizer
from megatron_lite.tokenizer.stored import tokenizer_for_weights
from megatron_lite.training.plan.inheritance import under_start
from megatron_lite.training.plan.new_length import refuse_new_length
from megatron_lite.training.plan.requirements import check_requirements
from megatron_lite.training.plan.stages import (
    start_of_stage,
    under_earlier_stage,
    with_longer_context,
    with_positions_for,
)
from megatron_lite.training.plan.start import Start, choose_start

logger = logging.getLogger(__name__)


def resolve_request(
    request: TrainRequest,
    world_size: int,
    damaged: Mapping[Path, str],
    planned: Checkpoint | None = None,
) -> tuple[TrainConfig, Start, Tokenizer | None]:
    """Or an error that lists every problem."""
    problems = Problems()
    request, start, tokenizer = open_start(request, damaged, problems, planned)
    config = request.config()
    if start and start.continues:
        refuse_new_length(request, start)
    with problems.collect():
        _say_how_flags_are_read(request)
    with problems.collect():
        if start:  # Without one, the sizes that it would have given would be called missing.
            backend = prepare_backend(start.backend, _without_derived_sizes(request))
            start = dataclasses.replace(start, prepared=backend)
            start.backend.check_given(request.given.keys() - request.stored)
            if start.source:
                config = _under_stored_model(request, start)
                tokenizer = tokenizer_for(start, tokenizer, config)
            elif start.architecture:
                tokenizer = tokenizer_for(start, tokenizer, config)
                model = start.architecture.model_config(request.values, tokenizer)
                config = dataclasses.replace(config, model=model)
            else:
                config = with_positions_for(config, request.stage)
            config = resolve(config, world_size, start.backend.rules)
    with problems.collect():
        config = _with_parameter_groups(config)
    check_requirements(config, start, problems)
    for fault in mup_faults(config, request.given):
        problems.add(fault)
    data = config.data
    is_indexed = (data.data_file_list or data.data_path) and not data.train_data
    if problems.messages and is_indexed and config.batch.seq_length:
        with problems.collect():  # Opening indexed files is quick, so their faults join the report.
            open_datasets(config, tokenizer, tokens_needed=None)
    problems.raise_if_any()
    assert start is not None
    for warning in balancing_warnings(config.model):
        logger.warning("%s", warning)
    return config, start, tokenizer


def open_start(
    request: TrainRequest,
    damaged: Mapping[Path, str],
    problems: Problems,
    planned: Checkpoint | None = None,
) -> tuple[TrainRequest, Start | None, Tokenizer | None]:
    """The request as it reads beside its start, that start, and the tokenizer that it names."""

    def attempt(config: TrainConfig) -> tuple[Start | None, Tokenizer | None, Problems]:
        start, tokenizer, found = None, None, Problems()
        with found.collect():
            if config.tokenizer.names_a_tokenizer:
                tokenizer = load_tokenizer(config.tokenizer, vocab_size=config.model.vocab_size)
        with found.collect():
            start = start_of_stage(choose_start(config, tokenizer, damaged, planned), request.stage)
        return start, tokenizer, found

    if request.config().checkpoint.load:
        request = under_earlier_stage(request)
    asked = request.config()
    start, tokenizer, found = attempt(asked)
    request = under_start(request, start)
    config = request.config()
    if (config.tokenizer, config.model.vocab_size) != (asked.tokenizer, asked.model.vocab_size):
        start, tokenizer, found = attempt(config)
    with problems.collect():
        found.raise_if_any()
    return request, start, tokenizer


def _without_derived_sizes(request: TrainRequest) -> TrainConfig:
    """A run's config.yaml holds the sizes that the run worked out. They ask nothing of its base."""
    unset = {"vocab_size": 0, "max_position_embeddings": None}
    return override(request.config(), **{name: unset[name] for name in request.stored & {*unset}})


def _say_how_flags_are_read(request: TrainRequest) -> None:
    if request.reading.reason:
        given = {**request.with_weights, **request.given}
        logger.info("%s", describe(request.reading, given, request.typed))
    for notice in request.notices:
        logger.info("%s", notice)
    optimizer = request.config().optimizer
    if not request.reading.flavor and optimizer.optimizer == "adam" and optimizer.weight_decay:
        logger.warning(
            "--optimizer adam adds the weight decay to the gradient (coupled L2), as "
            "Megatron-DeepSpeed does. For decoupled decay, which is what NVIDIA's Megatron-LM "
            "calls adam, pass --optimizer adamw."
        )
    is_new = not request.stage or request.stage.is_first or "optimizer" in request.stage.own
    if is_new and not request.reading.flavor and optimizer.optimizer == "muon":
        theirs = NVIDIA_MUON | {"muon_split_gate_up": False}
        if unsaid := [as_typed(name, v) for name, v in theirs.items() if name not in request.given]:
            logger.info(
                "Muon has our defaults. NVIDIA's Megatron-LM has others: %s.", " ".join(unsaid)
            )


def _under_stored_model(request: TrainRequest, start: Start) -> TrainConfig:
    """The flags, with the stored model's settings wherever they are silent."""
    assert start.source is not None
    stored, config = start.source.model_config, request.config()
    given = {name: v for name, v in request.values.items() if name in options_of(ModelConfig)}
    # The vocabulary may have grown past the flag, which for NullTokenizer also leaves out the EOD.
    if start.continues or config.tokenizer.tokenizer_type == "NullTokenizer":
        given.pop("vocab_size", None)
    stored = with_longer_context(stored, override(stored, **given), config.batch.seq_length, start)
    model = override(stored, **given)
    if not (start.continues and model == stored):
        try:
            model = start.backend.fit(stored, given, config.batch.seq_length)
        except UserError as error:
            way_out = " For a new run, choose another --save." if start.is_own else ""
            origin = f"The stored weights are those of {start.source.description}.{way_out}"
            raise UserError(f"{error}\n{origin}") from None
    if "num_layers" in given:  # The flags seem to describe the model, so say where they do not.
        _name_inherited_settings(model, config.model, start.source)
    config = dataclasses.replace(config, model=model)

    saved = start.source.config if isinstance(start.source, Checkpoint) and start.continues else {}
    if saved.get("global_batch_size") and not (
        config.batch.global_batch_size or config.batch.size_schedule
    ):
        # The default follows the rank count, and a new layout must not change the result.
        config = override(config, global_batch_size=saved["global_batch_size"])
    return config


def _name_inherited_settings(model: ModelConfig, flags: ModelConfig, source: ModelSource) -> None:
    stated = flatten(flags)
    inherited = [
        as_typed(name, value)
        for name, value in flatten(model).items()
        # Sizes that are unset in the flags are derived, here as there.
        if (given := stated[name]) != value and (given or given is False) and name != "vocab_size"
    ]
    if inherited:
        logger.warning(
            "The flags leave out what %s has, so that is kept: %s.",
            source.description,
            listed(inherited, limit=10),
        )


def tokenizer_for(start: Start, given: Tokenizer | None, config: TrainConfig) -> Tokenizer | None:
    source = start.source or start.architecture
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


def _with_parameter_groups(config: TrainConfig) -> TrainConfig:
    """Each once, in one spelling: a stored config already has those that a script registers."""
    given = [*map(str, PARAMETER_GROUPS), *config.optimizer.parameter_groups]
    latest_first = dict.fromkeys(str(ParameterGroup.parse(text)) for text in reversed(given))
    return override(config, parameter_groups=[*reversed(latest_first)])
