"""megatron-lite preprocess: raw text to indexed files."""

import logging
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack

from megatron_lite.config.megatron.flavor import preprocess_flags_as_meant
from megatron_lite.config.options import flag, options_of
from megatron_lite.config.parsing.flags import parse_config
from megatron_lite.config.sections.preprocess import (
    SHUFFLE_SEED,
    MegatronPreprocessFlags,
    PreprocessConfig,
)
from megatron_lite.corpus.records import with_separator
from megatron_lite.corpus.snapshot import Snapshot
from megatron_lite.corpus.sources import find_shards
from megatron_lite.data.indexed.file import IndexedFile, Sidecar, beside
from megatron_lite.data.indexed.tools import check_output_prefix
from megatron_lite.preprocess import outputs
from megatron_lite.preprocess.job import Job, describe_skips, usable_cores
from megatron_lite.preprocess.ordering import Ordering
from megatron_lite.preprocess.ranks import Ranks
from megatron_lite.runtime.errors import Problems, UserError
from megatron_lite.runtime.launch import detect_launch
from megatron_lite.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)


def run(argv: Sequence[str]) -> None:
    started = time.monotonic()
    config, notice = preprocess_flags_as_meant(parse_config(PreprocessConfig, argv, "preprocess"))
    launch = detect_launch()
    ranks = Ranks.of(launch)
    if notice and ranks.rank == 0:
        logger.info("%s", notice)
    planned: list[Job] = []
    threads = config.workers or max(1, usable_cores() // launch.local_size)
    ranks.each(lambda: planned.append(_plan(config, ranks, threads)))
    (job,) = planned
    with ExitStack() as stack:
        ranks.first(lambda: stack.enter_context(outputs.writing(job.prefixes)))
        is_done = not config.overwrite and ranks.first(lambda: _is_done(job))
        counts = None if is_done else job.run()
        ranks.first(lambda: shutil.rmtree(job.parts_folder, ignore_errors=True))
    if ranks.rank > 0:
        return
    for prefix in job.prefixes:
        print(outputs.describe(prefix))
    if counts is None:
        print("already made from this input with these settings; --overwrite makes it again")
    else:
        print(f"{describe_skips(counts)}; {time.monotonic() - started:.1f} s")


def _plan(config: PreprocessConfig, ranks: Ranks, threads: int) -> Job:
    problems = Problems()
    keys = config.reading.json_keys
    _check_megatron_flags(config.megatron, problems, is_talking=ranks.rank == 0)
    if len(set(keys)) < len(keys) or any("/" in key for key in keys):
        problems.add("--json-keys go into file names, so each must be given once, with no '/'.")
    if config.seed is not None and not config.shuffle:
        problems.add("--seed chooses the order of --shuffle. Pass that too, or drop --seed.")
    with problems.collect():
        prefix = outputs.output_prefix(config.output_prefix)
    with problems.collect():
        snapshot = Snapshot(config.input)
    with problems.collect():
        tokenizer = load_tokenizer(config.tokenizer, config.vocab_size)
        reading = with_separator(config.reading, tokenizer)
        if config.add_bos and tokenizer.bos_id is None:
            problems.add(f"--add-bos: {tokenizer.name} has no BOS token. Drop the flag.")
        if config.vocab_size and config.tokenizer.tokenizer_type != "NullTokenizer":
            logger.info(f"--vocab-size has no effect: the tokenizer has {tokenizer.vocab_size:,}.")
    problems.raise_if_any()
    prefixes = [beside(prefix, f"_{key}_document") for key in keys]
    if ranks.rank == 0:
        tokenizer_files = [
            name for name in vars(config.tokenizer).values() if isinstance(name, str)
        ]
        for each in prefixes:
            # Whether existing output is this very job's is decided later, under the lock.
            check_output_prefix(each, [*snapshot.files, *tokenizer_files], overwrite=True)
    add_bos = tokenizer.adds_bos if config.add_bos is None else config.add_bos
    append_eod = config.append_eod or tokenizer.adds_eod
    seed = SHUFFLE_SEED if config.seed is None else config.seed
    return Job(
        snapshot=snapshot,
        shards=find_shards(snapshot.sources, "train"),
        tokenizer=tokenizer,
        reading=reading,
        frame=Sidecar.of(tokenizer, add_bos=add_bos, append_eod=append_eod),
        prefixes=prefixes,
        parts_folder=prefixes[0].with_name(f".{prefixes[0].name}.parts"),
        threads=threads,
        log_interval=config.log_interval,
        ranks=ranks,
        id_key=config.id_key,
        ordering=Ordering(seed if config.shuffle else None, config.deduplicate),
    )


def _check_megatron_flags(
    flags: MegatronPreprocessFlags, problems: Problems, *, is_talking: bool
) -> None:
    if flags.split_sentences:
        problems.add("--split-sentences is not supported: it makes data for BERT. Drop the flag.")
    if flags.dataset_impl not in ("mmap", "infer"):
        problems.add(
            f"--dataset-impl {flags.dataset_impl} is not supported. Pass mmap, or drop it."
        )
    for name, found in options_of(MegatronPreprocessFlags).items():
        is_given = getattr(flags, name) != found.default
        if is_talking and is_given and found.help.startswith("No effect"):
            logger.info(f"{flag(name)} has n{found.help[1:]}")


def _is_done(job: Job) -> bool:
    """Whether this very job has finished before. Any other job's output is refused."""
    existing = [prefix for prefix in job.prefixes if beside(prefix, ".idx").exists()]
    for prefix in existing:
        try:
            sidecar = IndexedFile(prefix).sidecar
        except UserError:
            sidecar = None
        if sidecar is None or sidecar.recipe != job.recipe():
            raise UserError(
                f"{prefix}.idx already exists, from other input or settings or from an earlier "
                "release. Choose another --output-prefix, or pass --overwrite."
            )
    return len(existing) == len(job.prefixes)
