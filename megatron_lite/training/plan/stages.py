"""What a run does differently when it is a stage of a recipe."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megatron_lite.config.options import options_of, override
from megatron_lite.config.request import Stage, TrainRequest
from megatron_lite.config.sections.batch import BatchConfig
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.corpus.sources import find_sources
from megatron_lite.data.blend.resume import read_state
from megatron_lite.data.blend.stream import Blend
from megatron_lite.datasets import Datasets, tokens_needed
from megatron_lite.datasets.finetuning import is_finetuning_data
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.hf.run_facts import stages_of
from megatron_lite.formats.metrics_file import METRICS_FILE, read_metrics
from megatron_lite.formats.source import StageSpan
from megatron_lite.optim.schedule import warmup_fits
from megatron_lite.runtime.errors import UserError
from megatron_lite.training.plan.start import Start
from megatron_lite.training.run_files import FINISHED_FILE

logger = logging.getLogger(__name__)

SHORT_WARMUP = 0.1  # of a stage that a shared warm-up would fill
MOST_SAMPLES_IN_BLOCK = 32  # of the longest; a larger block would hardly be shuffled
_WARMUPS = {f"lr_warmup_{unit}": 0 for unit in ("iters", "samples", "tokens", "fraction")}
WITH_WEIGHTS = {*options_of(ModelConfig), *options_of(TokenizerConfig)} - {"trust_remote_code"}


def start_of_stage(start: Start, stage: Stage | None) -> Start:
    """A stage that begins notes where the run stands, and starts the schedule's clock anew."""
    progress, source = start.progress, start.source
    if stage is None or start.is_own:
        return replace(start, stage=stage)
    earlier = []
    if source and source.progress and (start.continues or not stage.is_first):
        if isinstance(source, Checkpoint) and not stage.is_first:
            _refuse_if_steps_were_lost(source)
        earlier = stages_of(
            source.progress, source.config if isinstance(source, Checkpoint) else {}
        )
    trained = progress.consumed_tokens - progress.idle_tokens
    progress = replace(
        progress,
        stage=StageSpan(stage.name, progress.iteration, progress.consumed_samples, trained),
        earlier_stages=earlier,
        schedule=None,
        schedule_samples=0,
        recent_grad_norms=(),  # At another length or on other data, they would make false spikes.
    )
    return replace(start, progress=progress, stage=stage)


def _refuse_if_steps_were_lost(end: Checkpoint) -> None:
    """A stage may also end before its plan, if its length was lowered to its checkpoint's step."""
    span, folder, step = end.progress.stage, end.path.parent, end.progress.iteration
    if span is None or step == span.last_step or not (folder / METRICS_FILE).exists():
        return
    if any(row["iteration"] > step for row, _ in read_metrics(folder / METRICS_FILE)):
        raise UserError(
            f"Stage {span.name} went on after its newest complete checkpoint, {end.path}. Restore "
            f"its last one, or delete {folder / FINISHED_FILE} to train those steps again."
        )


def under_earlier_stage(request: TrainRequest) -> TrainRequest:
    """The model and the tokenizer come with the weights, so shared options undo no change."""
    if request.stage is None or request.stage.is_first:
        return request
    shared = WITH_WEIGHTS - request.stage.own
    given = {name: value for name, value in request.given.items() if name not in shared}
    left_out = {name: request.given[name] for name in request.given.keys() & shared}
    return replace(request, given=given, with_weights=left_out)


def with_positions_for(config: TrainConfig, stage: Stage | None) -> TrainConfig:
    """For random weights. A table of learned positions cannot grow later."""
    model = config.model
    if stage is None or model.use_rotary_position_embeddings or model.max_position_embeddings:
        return config
    return override(config, max_position_embeddings=stage.longest or None)


def with_longer_context(
    stored: ModelConfig, asked: ModelConfig, seq_length: int, start: Start
) -> ModelConfig:
    """`stored`, at the longer length that a stage trains it for without scaling its RoPE."""
    is_plain = stored.use_rotary_position_embeddings and all(
        model.rope_scaling_type == "none" for model in (stored, asked)
    )
    follows = start.stage and not start.is_own and (start.continues or not start.stage.is_first)
    if not (follows and is_plain and seq_length > (stored.max_position_embeddings or 0)):
        return stored
    if asked.rotary_position_embeddings_theta <= stored.rotary_position_embeddings_theta:
        logger.info(
            f"The context grows to {seq_length:,} tokens with RoPE unchanged. A larger rotary_base "
            "or a rope_scaling_type in this stage usually adapts faster."
        )
    return override(stored, max_position_embeddings=seq_length)


def check_size_schedule(batch: BatchConfig, start: Start) -> None:
    """Its thresholds in tokens become counts of samples, which holds for one length only."""
    if not (batch.size_schedule and start.continues and isinstance(start.source, Checkpoint)):
        return
    lengths, state = {start.source.config.get("seq_length")}, start.progress.data
    if state and state.get("kind") == "blend":
        lengths |= {phase.seq_length for phase in read_state(state).phases}
    if lengths - {None, 0, batch.seq_length}:
        raise UserError(
            "--step-batch-size-schedule cannot count across a change of sequence length. Replace "
            "it with --global-batch-size, in a recipe by giving the stage a global_batch_size."
        )


def without_idle_exclusions(config: TrainConfig, stage: Stage | None) -> TrainConfig:
    """A shared --exclude-documents names text, which a stage on examples does not read."""
    is_shared = stage and config.data.exclude_documents and "exclude_documents" not in stage.own
    if is_shared and is_finetuning_data(config.data, config.finetuning):
        return override(config, exclude_documents=None)
    return config


def tokens_to_stream(config: TrainConfig, stage: Stage | None) -> int | None:
    """Stages that read one streamed data set share one file, which must suffice for them all."""
    if stage is None:
        return tokens_needed(config.batch)
    needs = []
    for each in (config, *stage.before, *stage.after):
        batch = each.batch
        sizes = [size for _, size in batch.size_schedule] or [batch.global_batch_size]
        # A batch grows by the running count, so a stage may have its largest from its first step.
        largest = replace(
            batch,
            global_batch_size=max(sizes) or config.batch.global_batch_size or 1,
            rampup_batch_size=(),
            step_batch_size_schedule=(),
        )
        if each.data.train_data == config.data.train_data and batch.seq_length:
            needs.append(tokens_needed(largest))
    return None if None in needs else sum(filter(None, needs))


def shuffled_for_stage(data: Datasets, config: TrainConfig, start: Start) -> Datasets:
    """The text is shuffled in blocks that this stage's length and all later ones divide."""
    if (stage := start.stage) is None or not isinstance(data.train, Blend):
        return data
    lengths = sorted({each.batch.seq_length for each in (config, *stage.after)} - {0})
    if (block := math.lcm(*lengths)) > MOST_SAMPLES_IN_BLOCK * lengths[-1]:
        raise UserError(
            f"The sequence lengths {' and '.join(map(str, lengths))} have no common multiple below "
            f"{block:,}, and text is shuffled in blocks of that size so that none repeats. Choose "
            "lengths that divide the longest."
        )
    starts = not start.is_own
    has_other_text = starts and _has_other_text(config, stage.before)
    train = data.train.in_stage(block, starts=starts, has_other_text=has_other_text)
    return replace(data, train=train)


def _has_other_text(config: TrainConfig, before: Sequence[TrainConfig]) -> bool:
    """Whether --train-data is not the last stage's, and overlaps no earlier stage's in part."""

    def sources(names: Sequence[str]) -> set[object]:
        try:
            found = find_sources(names, quiet=True)
        except UserError:  # A finished stage's files may be gone.
            return set(names)
        return {each.resolve() if isinstance(each, Path) else each.location for each in found}

    if not before:
        return False
    own, *earlier = (sources(each.data.train_data) for each in (config, *before))
    return own != earlier[-1] and all(own == each or own.isdisjoint(each) for each in earlier)


def with_warmup_that_fits(config: TrainConfig, start: Start, samples: int) -> TrainConfig:
    """A shared warm-up is made for the main run, and may be longer than a later stage."""
    stage, span = start.stage, start.progress.stage
    if not (stage and span) or stage.own & _WARMUPS.keys() or warmup_fits(config, samples):
        return config
    if stage.is_first and not span.steps_before:
        return config
    logger.info(
        f"The shared warm-up would fill stage {stage.name}, so that warms up over "
        f"{SHORT_WARMUP:.0%} of its length. Give the stage lr_warmup_iters to choose."
    )
    return override(config, **_WARMUPS | {"lr_warmup_fraction": SHORT_WARMUP})
