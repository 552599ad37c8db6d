"""`inspect --step` and `inspect --examples`: what a training command line reads."""

import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from megatron_lite.cli.inspect_data import builtin_tokenizer, for_terminal, print_examples
from megatron_lite.cli.inspect_stage import request_at
from megatron_lite.config.checks import batch_faults
from megatron_lite.config.options import options_of, override
from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.config.request import TrainRequest
from megatron_lite.config.sections.batch import LENGTHS
from megatron_lite.config.sections.data import TRAINING_SOURCES
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.batch import IGNORED, Integers, SampleStream
from megatron_lite.data.blend.exclusions import Exclusions
from megatron_lite.data.blend.reader import SampleReader
from megatron_lite.data.blend.resume import read_state, relocate
from megatron_lite.data.blend.stored_files import refuse_lost
from megatron_lite.data.blend.stream import Blend
from megatron_lite.data.blend.token_files import TokenFiles
from megatron_lite.data.history import Outcome, step_after
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.datasets import Datasets, finetuning, open_datasets
from megatron_lite.datasets.batch_schedule import BatchSchedule
from megatron_lite.datasets.packing import PackedExamples
from megatron_lite.datasets.streams import sample_reader
from megatron_lite.formats.checkpoint.store import (
    Checkpoint,
    checkpoint_folders,
    find_checkpoint,
    stage_folders,
)
from megatron_lite.formats.source import Progress
from megatron_lite.runtime.errors import Problems, UserError, counted
from megatron_lite.tokenizer import Tokenizer, load_tokenizer
from megatron_lite.training.kept_exclusions import kept_exclusions
from megatron_lite.training.plan.resolve import open_start, tokenizer_for
from megatron_lite.training.plan.stages import shuffled_for_stage, tokens_to_stream
from megatron_lite.training.plan.start import Start

logger = logging.getLogger(__name__)
_WARNINGS = {
    Outcome.SKIPPED: (
        "The run passes over this step, for --train-range-to-skip or because none of its tokens "
        "has a loss: it trains on nothing."
    ),
    Outcome.CANCELLED: "This step's update was cancelled for its gradient: it trained on nothing.",
    Outcome.UNRECORDED: "The release that made this step did not record whether it was skipped.",
}


def show_examples(count: int, argv: list[str]) -> None:
    request, start, tokenizer = _open_start(argv)
    config = request.config()
    if not finetuning.is_finetuning_data(config.data, config.finetuning):
        raise UserError(
            "--examples needs --train-data with chats, prompts and responses, or a "
            "--response-template. For plain text, use --step N."
        )
    # With no tokenizer to be found, load_tokenizer says how to name one.
    tokenizer = tokenizer or load_tokenizer(config.tokenizer)
    examples = finetuning.list_examples(
        config.data,
        config.finetuning,
        tokenizer,
        count,
        seq_length=config.batch.seq_length,
        encoder_decoder=start.backend.encoder_decoder,
    )
    if request.json:
        for example in examples:
            print(json.dumps({name: example[name] for name in example if name != "spans"}))
    else:
        print_examples(examples)


def show_step(step: int, argv: list[str], max_tokens: int, model: str | None) -> None:
    request, start, tokenizer = _open_start([*argv, *_run_of(model, argv)] if model else argv, step)
    progress = start.progress
    if progress.stage and not start.stage and step > progress.stage.last_step:
        raise UserError(
            f"Stage {progress.stage.name} ends at step {progress.stage.last_step:,}. For a stage "
            "that has not begun, name the recipe with --config."
        )
    run = start.source if isinstance(start.source, Checkpoint) and progress.iteration else None
    config = _complete_config(request, run)
    samples, outcome = _samples_of(step, config, progress)
    logger.info(f"Step {step} takes samples {samples.start:,} to {samples.stop - 1:,}.")
    marks = {}
    if outcome is not Outcome.TRAINED:
        logger.warning(_WARNINGS[outcome])
        marks["outcome"] = outcome.name.lower()

    stream, tokenizer = _stream_at(step, samples, request, config, start, tokenizer)
    if isinstance(stream, Blend):
        parts = [stream.order.locate(number).part for number in samples]
        refuse_lost(parts)
        if tokenizer is None:
            with IndexedFile(parts[0].prefix) as file:
                tokenizer = builtin_tokenizer(file)
    scores: Iterable[dict[str, Any]] = [{}] * len(samples)
    if model:
        from megatron_lite.cli import inspect_losses  # It imports torch.

        location, architecture = inspect_losses.weights_for_step(model, run, step)
        loaded = inspect_losses.load_for_samples(location, architecture, config, tokenizer)
        scores = inspect_losses.sample_losses(loaded, stream, samples)
    with_text = bool(model) or not request.json
    shown = (
        _text_samples(stream, samples, tokenizer, max_tokens, with_text)
        if isinstance(stream, Blend)
        else _packed_samples(stream, samples, tokenizer, max_tokens)
    )
    for score, (row, title) in zip(scores, shown, strict=True):
        if request.json:
            print(json.dumps(row | score | marks))
            continue
        if score:
            loss = "none" if score["loss"] is None else f"{score['loss']:.4f}"
            title += f", loss {loss} over {counted(score['loss_tokens'], 'token')}"
        trained = f"\n--- trained\n{row['trained']}" if "trained" in row else ""
        print(for_terminal(f"--- {title}\n{row['text']}{trained}"))


def _run_of(model: str, argv: list[str]) -> list[str]:
    """The flags that make the model's own run that of the step, if the command names no other."""
    given = read_requests(argv, "inspect")[0].values
    if any(given.get(name) for name in (*TRAINING_SOURCES, "load", "save", "hf_model")):
        return []
    checkpoint = find_checkpoint(Path(model).expanduser())
    if checkpoint is None:
        raise UserError(
            f"--model {model} is no run of ours, so name the run or the data too, as in "
            f"`inspect RUN --step N --model {model}`."
        )
    # The run's newest checkpoint knows what a step after this one really read.
    if stage_folders(Path(model).expanduser()):
        return ["--load", model]
    is_in_run = checkpoint.path in checkpoint_folders(checkpoint.path.parent).values()
    return ["--load", str(checkpoint.path.parent if is_in_run else checkpoint.path)]


def _stream_at(
    step: int,
    samples: range,
    request: TrainRequest,
    config: TrainConfig,
    start: Start,
    tokenizer: Tokenizer | None,
) -> tuple[SampleStream, Tokenizer | None]:
    progress = start.progress
    is_past = step <= progress.iteration
    if is_past and progress.data and progress.data.get("kind") == "blend":
        order = read_state(progress.data)
        if any(request.values.get(name) for name in TRAINING_SOURCES if name != "train_data"):
            today = _open(config, start, tokenizer, None).train  # The files may have moved since.
            order = relocate(order, today.order) if isinstance(today, Blend) else order
        reader = sample_reader(config.data, order.length_of(samples.start), tokenizer, TokenFiles())
        return Blend(order, reader, 0, exclusions=Exclusions.from_state(progress.data)), tokenizer
    if is_past and progress.data:
        examples, tokenizer = _past_examples(config, start, tokenizer)
        if samples.start < progress.data["first_sample"]:
            raise UserError(
                f"The run's examples changed after step {step}. Pass a checkpoint from before "
                "that change as --load."
            )
        return examples, tokenizer

    datasets = _open(config, start, tokenizer, progress.data)
    folder = config.checkpoint.save or config.checkpoint.load
    stream = shuffled_for_stage(datasets.excluding(kept_exclusions(folder)), config, start).train
    if progress.consumed_samples:
        stream = stream.resume(progress.data, progress.consumed_samples)
    if any(request.values.get(name) for name in LENGTHS):
        length = BatchSchedule(config.batch, stream.samples_per_epoch).total_iterations
        if step > length and not progress.iteration:
            raise UserError(
                f"--step {step} is beyond the run, which has {counted(length, 'step')}."
            )
    return stream, tokenizer if isinstance(stream, Blend) else datasets.tokenizer


def examples_of(run: Checkpoint) -> tuple[PackedExamples, Tokenizer | None]:
    """The fine-tuning examples that a checkpoint was trained on, from its own options."""
    request, start, tokenizer = _open_start(["--load", str(run.path)])
    return _past_examples(_complete_config(request, run), start, tokenizer)


def _past_examples(
    config: TrainConfig, start: Start, tokenizer: Tokenizer | None
) -> tuple[PackedExamples, Tokenizer | None]:
    position = start.progress.data or {}
    datasets = _open(config, start, tokenizer, position)
    stream = datasets.train
    if not isinstance(stream, PackedExamples) or not stream.is_stream_of(position):
        raise UserError(
            "The examples are not those of the run. Restore its --train-data, and give no flag "
            "that differs from its own."
        )
    return stream.resume(position, start.progress.consumed_samples), datasets.tokenizer


def _open_start(
    argv: list[str], step: int | None = None
) -> tuple[TrainRequest, Start, Tokenizer | None]:
    """As `train` begins, but without the checks of a model that is not built here."""
    request, plan = request_at(argv, step)
    if plan:
        return request, plan.start, plan.tokenizer
    problems = Problems()
    request, start, tokenizer = open_start(request, {}, problems)
    problems.raise_if_any()
    assert start is not None
    if start.source or start.architecture:
        tokenizer = tokenizer_for(start, tokenizer, request.config())
    return request, start, tokenizer


def _complete_config(request: TrainRequest, run: Checkpoint | None) -> TrainConfig:
    """The run's saved options lie beneath the flags, so its folder alone is enough."""
    given = request.values
    replaced = {*options_of(TokenizerConfig), "load", "load_tag", "save", "finetune"}
    replaced.add("exclude_documents")  # The checkpoint has what that file held.
    sizes = ("global_batch_size", "rampup_batch_size", "step_batch_size_schedule")
    for group in (TRAINING_SOURCES, LENGTHS, sizes):
        if given.keys() & set(group):
            replaced |= set(group)
    saved = run.config if run else {}
    config = request.config({name: saved[name] for name in saved.keys() - replaced})
    if config.batch.size_schedule and not config.batch.global_batch_size:
        config = override(config, global_batch_size=config.batch.default_size(1))
    batch = config.batch
    if not batch.seq_length or not (batch.global_batch_size or batch.micro_batch_size):
        raise UserError(
            "--step needs --seq-length and --global-batch-size, or a saved run as --load."
        )
    if not batch.global_batch_size:
        replicas = max(1, config.parallel.data_parallel_size(request.world_size or 1))
        logger.info(
            f"The batch is that of {counted(replicas, 'data-parallel rank')}; --world-size "
            "changes it."
        )
        config = override(config, global_batch_size=batch.micro_batch_size * replicas)
    if fault := next(batch_faults(config.batch), None):
        raise UserError(fault)
    return config


def _samples_of(step: int, config: TrainConfig, progress: Progress) -> tuple[range, Outcome]:
    """A past step follows the checkpoint's record, and a later one the flags."""
    if step > progress.iteration:
        samples = step_after(config.batch, progress.consumed_samples, step - progress.iteration - 1)
        return samples, Outcome.SKIPPED if config.batch.is_skipped(step) else Outcome.TRAINED
    if found := progress.history.step(step):
        return found.samples, found.outcome
    if progress.is_average_of_runs:
        raise UserError(
            "An average of several runs or stages has no steps. Name the run, and pass the "
            f"average as the model: inspect RUN --step {step} --model AVERAGE."
        )
    cause = "another trainer, in a data order of its own"
    if progress.data and progress.data.get("kind") == "examples":
        cause += ", or by release 0.1.0 with a batch size that it did not record"
    raise UserError(f"Step {step} was made by {cause}.")


def _open(
    config: TrainConfig, start: Start, tokenizer: Tokenizer | None, position: dict[str, Any] | None
) -> Datasets:
    return open_datasets(
        override(config, eval_iters=0),
        tokenizer,
        tokens_needed=tokens_to_stream(config, start.stage),
        encoder_decoder=start.backend.encoder_decoder,
        position=position,
    )


def _text_samples(
    stream: Blend, samples: range, tokenizer: Tokenizer | None, max_tokens: int, with_text: bool
) -> Iterator[tuple[dict[str, Any], str]]:
    """Each one's row of JSON, and its title. The text is as it was before fill-in-the-middle."""
    order, exclusions = stream.order, stream.exclusions
    reader = SampleReader(TokenFiles(), order.length_of(samples.start))
    for number in samples:
        sample = order.locate(number)
        prefix, excluded = sample.part.prefix, list(reader.excluded(sample, number, exclusions))
        row: dict[str, Any] = {
            "corpus": sample.corpus,
            "file": str(prefix),
            "offset": sample.offset,
        }
        title = f"sample {number}: {sample.corpus}, {prefix}, offset {sample.offset}"
        if excluded:
            row["excluded_documents"] = excluded
            title += f", without the excluded documents {', '.join(map(str, excluded))}"
        if with_text:
            ids = reader.row(sample, number, order.seed, exclusions)[0]
            row["text"] = _as_text(ids, tokenizer, max_tokens)
        yield row, title


def _packed_samples(
    stream: SampleStream, samples: range, tokenizer: Tokenizer | None, max_tokens: int
) -> Iterator[tuple[dict[str, Any], str]]:
    """A row of packed examples has no one place in a file, so its text stands in for that."""
    for number in samples:
        batch = stream.batch(range(number, number + 1))
        corpus = stream.corpora[batch.corpora[0]]
        inputs = batch.tokens if batch.source_tokens is None else batch.source_tokens
        row: dict[str, Any] = {"corpus": corpus, "file": None, "offset": None}
        row["text"] = _as_text(inputs[inputs != IGNORED], tokenizer, max_tokens)
        row["trained"] = _as_text(batch.labels[batch.labels != IGNORED], tokenizer, max_tokens)
        yield row, f"sample {number}: {corpus}"


def _as_text(tokens: Integers, tokenizer: Tokenizer | None, max_tokens: int) -> str:
    ids = tokens[: max_tokens or None].tolist()
    cut = " [...]" if len(ids) < len(tokens) else ""
    if tokenizer is None:
        return " ".join(map(str, ids)) + cut
    ends = [place for place, token in enumerate(ids) if token == tokenizer.eod_id]
    bounds = zip([0, *(end + 1 for end in ends)], [*ends, len(ids)], strict=True)
    return "<EOD>".join(tokenizer.decode(ids[start:stop]) for start, stop in bounds) + cut
