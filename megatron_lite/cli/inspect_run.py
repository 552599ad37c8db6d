"""`inspect --step` and `inspect --examples`: what a training command line reads."""

import json
import logging
from typing import Any

from megatron_lite.cli.inspect_data import builtin_tokenizer, for_terminal, print_examples
from megatron_lite.config.checks import batch_faults
from megatron_lite.config.options import build, options_of, override
from megatron_lite.config.parsing.load import TrainRequest, read_train_request
from megatron_lite.config.sections.batch import LENGTHS
from megatron_lite.config.sections.data import TRAINING_SOURCES
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.batch import IGNORED, Integers, SampleStream
from megatron_lite.data.blend.order import SampleOrder
from megatron_lite.data.blend.reader import SampleReader
from megatron_lite.data.blend.resume import read_state, relocate
from megatron_lite.data.blend.steps import batch_history, step_after, step_before
from megatron_lite.data.blend.stream import Blend
from megatron_lite.data.blend.token_files import TokenFiles
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.datasets import Datasets, finetuning, open_datasets, tokens_needed
from megatron_lite.datasets.batch_schedule import BatchSchedule
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.source import Progress
from megatron_lite.runtime.errors import Problems, UserError, counted
from megatron_lite.tokenizer import Tokenizer, load_tokenizer
from megatron_lite.training.resolve import open_start, tokenizer_for
from megatron_lite.training.start import Start

logger = logging.getLogger(__name__)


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


def show_step(step: int, argv: list[str], max_tokens: int) -> None:
    request, start, tokenizer = _open_start(argv)
    progress = start.progress
    run = start.source if isinstance(start.source, Checkpoint) and progress.iteration else None
    config = _complete_config(request, run)
    is_past = step <= progress.iteration
    samples = _samples_of(step, config, run, progress)
    logger.info(f"Step {step} takes samples {samples.start:,} to {samples.stop - 1:,}.")
    at_that_step = build(TrainConfig, run.config) if run and is_past else config
    skips = at_that_step.batch.train_range_to_skip
    if any(first <= step <= last for first, last in zip(skips[::2], skips[1::2], strict=False)):
        logger.warning("--train-range-to-skip passes over this step: it trains on nothing.")

    if is_past and progress.data and progress.data.get("kind") == "blend":
        order = read_state(progress.data)
        if any(request.values.get(name) for name in TRAINING_SOURCES if name != "train_data"):
            today = _open(config, start, tokenizer, None).train  # The files may have moved since.
            order = relocate(order, today.order) if isinstance(today, Blend) else order
        _print_text(order, samples, tokenizer, max_tokens, as_json=request.json)
        return

    datasets = _open(config, start, tokenizer, progress.data)
    stream = datasets.train
    if progress.consumed_samples:
        stream = stream.resume(progress.data, progress.consumed_samples)
    if not is_past and any(request.values.get(name) for name in LENGTHS):
        length = BatchSchedule(config.batch, stream.samples_per_epoch).total_iterations
        if step > length and not progress.iteration:
            raise UserError(
                f"--step {step} is beyond the run, which has {counted(length, 'step')}."
            )
    if isinstance(stream, Blend):
        _print_text(stream.order, samples, tokenizer, max_tokens, as_json=request.json)
    elif is_past and stream.state(progress.consumed_samples) != progress.data:
        raise UserError("The examples are not those of the run. Pass the flags that it was given.")
    else:
        _print_rows(stream, samples, datasets.tokenizer, max_tokens, as_json=request.json)


def _open_start(argv: list[str]) -> tuple[TrainRequest, Start, Tokenizer | None]:
    """As `train` begins, but without the checks of a model that is not built here."""
    problems = Problems()
    request, start, tokenizer = open_start(read_train_request(argv, "inspect"), {}, problems)
    problems.raise_if_any()
    assert start is not None
    if start.source or start.architecture:
        tokenizer = tokenizer_for(start, tokenizer, request.config())
    return request, start, tokenizer


def _complete_config(request: TrainRequest, run: Checkpoint | None) -> TrainConfig:
    """The run's saved options lie beneath the flags, so its folder alone is enough."""
    given = request.values
    replaced = {*options_of(TokenizerConfig), "load", "load_tag", "save", "finetune"}
    for group in (TRAINING_SOURCES, LENGTHS, ("global_batch_size", "rampup_batch_size")):
        if given.keys() & set(group):
            replaced |= set(group)
    saved = run.config if run else {}
    config = request.config({name: saved[name] for name in saved.keys() - replaced})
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


def _samples_of(
    step: int, config: TrainConfig, run: Checkpoint | None, progress: Progress
) -> range:
    if step > progress.iteration:
        return step_after(config.batch, progress.consumed_samples, step - progress.iteration - 1)
    history = (progress.data or {}).get("batch_sizes")
    if run and progress.data and not history:
        batch = build(TrainConfig, run.config).batch
        if step_after(batch, 0, progress.iteration).start != progress.consumed_samples:
            raise UserError("This run's batch size changed. Pass an earlier checkpoint as --load.")
        history = batch_history(batch)
    samples = step_before(history or [], progress.consumed_samples, progress.iteration - step)
    if samples is None:
        raise UserError(f"Step {step} was made by another trainer, in a data order of its own.")
    return samples


def _open(
    config: TrainConfig, start: Start, tokenizer: Tokenizer | None, position: dict[str, Any] | None
) -> Datasets:
    return open_datasets(
        override(config, eval_iters=0),
        tokenizer,
        tokens_needed=tokens_needed(config.batch),
        encoder_decoder=start.backend.encoder_decoder,
        position=position,
    )


def _print_text(
    order: SampleOrder,
    samples: range,
    tokenizer: Tokenizer | None,
    max_tokens: int,
    *,
    as_json: bool,
) -> None:
    located = [order.locate(number) for number in samples]
    if as_json:
        for sample in located:
            place = {"file": str(sample.part.prefix), "offset": sample.offset}
            print(json.dumps({"corpus": sample.corpus} | place))
        return
    files = TokenFiles()
    for part in dict.fromkeys(sample.part for sample in located):
        with IndexedFile(part.prefix) as file:
            tokenizer = tokenizer or builtin_tokenizer(file)
            if files.add(file).content != part.content:
                raise UserError(f"{part.prefix} has changed since the run trained on it.")
    reader = SampleReader(files, order.seq_length)
    for number, sample in zip(samples, located, strict=True):
        title = f"sample {number}: {sample.corpus}, {sample.part.prefix}, offset {sample.offset}"
        print(
            for_terminal(f"--- {title}\n{_as_text(reader.tokens(sample), tokenizer, max_tokens)}")
        )


def _print_rows(
    stream: SampleStream,
    samples: range,
    tokenizer: Tokenizer | None,
    max_tokens: int,
    *,
    as_json: bool,
) -> None:
    """A row of packed examples has no one place in a file, so its text stands in for that."""
    for number in samples:
        batch = stream.batch(range(number, number + 1))
        corpus = stream.corpora[batch.corpora[0]]
        inputs = batch.tokens if batch.source_tokens is None else batch.source_tokens
        row: dict[str, Any] = {"corpus": corpus, "file": None, "offset": None}
        row["text"] = _as_text(inputs[inputs != IGNORED], tokenizer, max_tokens)
        row["trained"] = _as_text(batch.labels[batch.labels != IGNORED], tokenizer, max_tokens)
        shown = f"--- sample {number}: {corpus}\n{row['text']}\n--- trained\n{row['trained']}"
        print(json.dumps(row) if as_json else for_terminal(shown))


def _as_text(tokens: Integers, tokenizer: Tokenizer | None, max_tokens: int) -> str:
    ids = tokens[: max_tokens or None].tolist()
    cut = " [...]" if len(ids) < len(tokens) else ""
    if tokenizer is None:
        return " ".join(map(str, ids)) + cut
    ends = [place for place, token in enumerate(ids) if token == tokenizer.eod_id]
    bounds = zip([0, *(end + 1 for end in ends)], [*ends, len(ids)], strict=True)
    return "<EOD>".join(tokenizer.decode(ids[start:stop]) for start, stop in bounds) + cut
