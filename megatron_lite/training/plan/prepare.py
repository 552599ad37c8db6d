"""From flags to a checked plan. Nothing here builds a model or writes to the run folder."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.backends.interface import Backend
from megatron_lite.config.options import override
from megatron_lite.config.request import TrainRequest
from megatron_lite.config.train import TrainConfig
from megatron_lite.datasets import Datasets, names_training_data, open_datasets
from megatron_lite.datasets.batch_schedule import BatchSchedule
from megatron_lite.datasets.listing import Listing
from megatron_lite.evaluation.multiple_choice import MultipleChoice
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.megatron.source import MegatronSource
from megatron_lite.formats.source import HubDetails
from megatron_lite.model.fp8_spec import fp8_faults
from megatron_lite.optim.schedule import Schedule, build_schedule
from megatron_lite.runtime.errors import Problems, UserError
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.training.kept_exclusions import kept_exclusions
from megatron_lite.training.plan.continuity import check_continuity
from megatron_lite.training.plan.export import settle_export
from megatron_lite.training.plan.extensions import Extensions, open_extensions
from megatron_lite.training.plan.inheritance import check_inherited_mix
from megatron_lite.training.plan.resolve import resolve_request
from megatron_lite.training.plan.stages import (
    check_size_schedule,
    shuffled_for_stage,
    tokens_to_stream,
    with_warmup_that_fits,
    without_idle_exclusions,
)
from megatron_lite.training.plan.start import Start
from megatron_lite.training.plan.validation import check_cost, open_tasks

logger = logging.getLogger(__name__)

# A rank's work above which compiling repays its minute: roughly a quarter of an hour of training.
COMPILE_FROM_FLOP_ON_CPU = 1e14
COMPILE_FROM_FLOP_ON_ACCELERATOR = 1e17


@dataclass(frozen=True)
class RunPlan:
    config: TrainConfig  # resolved: nothing in it is left to be derived
    world_size: int
    tokenizer: Tokenizer | None
    data: Datasets | None  # at the start's position; a dry run may have none
    batches: BatchSchedule
    schedule: Schedule
    start: Start
    extensions: Extensions
    tasks: MultipleChoice | None = None

    @property
    def backend(self) -> Backend:
        return self.start.backend

    @property
    def datasets(self) -> Datasets:
        assert self.data is not None
        return self.data

    def wants_compiling(self, on_cpu: bool) -> bool:
        wanted = self.config.parallel.compile
        if wanted is not None or not self.backend.has_static_shapes:
            return bool(wanted)
        # By the whole run and not what is left of it, so that a resume decides the same way.
        tokens = self.batches.own_samples * self.config.batch.seq_length
        work = 6 * self.backend.parameter_counts(self.config)[0] * tokens / self.world_size
        return work > (COMPILE_FROM_FLOP_ON_CPU if on_cpu else COMPILE_FROM_FLOP_ON_ACCELERATOR)

    def hub_details(self) -> HubDetails:
        details = self.backend.hub_details()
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
    planned: Checkpoint | None = None,
) -> RunPlan:
    """`damaged` names checkpoints that failed their checksums, so that an earlier one is taken.

    `listing` is what another rank found of the data, so that this one need not open every file.
    `planned` is what the recipe's previous stage will save, if that has yet to run.
    """
    config, start, tokenizer = resolve_request(request, world_size, damaged or {}, planned)
    config = without_idle_exclusions(config, start.stage)
    check_size_schedule(config.batch, start)
    if fault := next(fp8_faults(config, start.backend.has_block_specs), None):
        raise UserError(fault)
    # Before the data, which may take hours to tokenize.
    tasks = open_tasks(config.batch, tokenizer, encoder_decoder=start.backend.encoder_decoder)
    opened_with, data = tokenizer, None
    if names_training_data(config.data) or not request.dry_run:
        data = open_datasets(
            config,
            tokenizer,
            tokens_needed=tokens_to_stream(config, start.stage),
            encoder_decoder=start.backend.encoder_decoder,
            position=start.progress.data if start.continues else None,
            listing=listing,
        )
        data, tokenizer = data.excluding(kept_exclusions(config.checkpoint.save)), data.tokenizer
        data = shuffled_for_stage(data, config, start)
    config = _with_vocabulary(config, tokenizer, start)
    progress = start.progress
    batches = BatchSchedule(
        config.batch,
        data.train.samples_per_epoch if data else None,
        start=(progress.iteration, progress.consumed_samples),
        origin=progress.origin,
    )
    if data:
        _warn_of_extra_epochs(config, batches.own_samples / data.train.samples_per_epoch)
    config = with_warmup_that_fits(config, start, batches.own_samples)
    problems = Problems()
    with problems.collect():
        config = settle_export(config, start, data)
        if tokenizer and config.export.export_hf and not start.continues:
            start.backend.check_export(config.model, tokenizer)
    with problems.collect():
        extensions = open_extensions(config, start, data)
    with problems.collect():
        check_continuity(start, config)
    problems.raise_if_any()
    schedule = build_schedule(
        config,
        batches.total_samples,
        progress.schedule,
        progress.schedule_samples,
        progress.consumed_samples,
        progress.origin[1],
    )
    if data and start.continues:
        data = data.resume(progress.data or None, progress.consumed_samples)
        check_inherited_mix(config.data, request.inherited, start, data.train)
    if tasks and tokenizer and tokenizer is not opened_with:  # The data has settled its reading.
        tasks = MultipleChoice(tasks.tasks, tokenizer, config.batch.seq_length)
    check_cost(config.batch, data.valid if data else (), tasks)
    return RunPlan(config, world_size, tokenizer, data, batches, schedule, start, extensions, tasks)


def _warn_of_extra_epochs(config: TrainConfig, epochs: float) -> None:
    if config.batch.epochs and epochs >= config.batch.epochs + 1:
        logger.warning(
            f"--epochs {config.batch.epochs:g} is rounded up to a whole step, which makes it "
            f"{epochs:,.1f} epochs, because one batch is larger than all the data. "
            "Lower --global-batch-size or --seq-length."
        )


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
