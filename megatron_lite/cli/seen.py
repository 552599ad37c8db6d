"""megatron-lite seen: which documents a run has read, and in which steps."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from megatron_lite.cli.seen_run import Record, SeenRun
from megatron_lite.config.options import REQUIRED, flag, option
from megatron_lite.config.parsing.flags import parse_config
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.data.blend.dataset_config import DatasetConfig
from megatron_lite.data.blend.stored_files import WHERE_NOW
from megatron_lite.data.indexed.file import IndexedFile, as_prefix
from megatron_lite.data.text_search import TextSearch
from megatron_lite.formats.checkpoint.store import Checkpoint, checkpoint_folders, find_checkpoint
from megatron_lite.formats.recipe_file import read_stages, recipe_of
from megatron_lite.runtime.errors import UserError, counted, listed, printable
from megatron_lite.runtime.progress import with_progress
from megatron_lite.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)
RUN_WORDS = 13  # as in the contamination study of GPT-3
_LABELS = {
    "steps": "trained in step",
    "unrecorded_steps": "perhaps skipped in step",
    "skipped_steps": "read without an update in step",
    "excluded_steps": "excluded from step",
    "contains": "contains text",
    "overlaps": "overlaps text",
}


@dataclass(frozen=True)
class SeenConfig:
    """Find the documents that a run has read, and the steps that trained on each."""

    run: str = option(REQUIRED, "A run's folder, or one of its checkpoints.", positional=True)
    text: str | None = option(
        None, "File of texts to look for: one a line, or rows.", only_once=True
    )
    json_keys: tuple[str, ...] = option((), "Keys or columns of --text that hold the texts.")
    ngram_words: int = option(
        RUN_WORDS, "So many words in a row match too; 0 matches only whole texts.", minimum=0
    )
    steps: tuple[int, ...] = option(
        (), "FIRST LAST: the documents of these steps.", minimum=1, only_once=True
    )
    document: tuple[str, ...] = option(
        (), "PREFIX NUMBER: one document, counted from 0.", only_once=True
    )
    load_tag: str | None = option(None, "The checkpoint to count up to. Default: the newest.")
    json: bool = option(False, "Print JSON, one document a line.")
    data_file_list: str | None = option(None, "Files that have moved, or are yet to be read.")
    data_path: tuple[str, ...] = option((), "The same, as prefixes.")
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)


def run(argv: Sequence[str]) -> None:
    config = parse_config(SeenConfig, argv, "seen")
    _check_flags(config)
    checkpoint = find_checkpoint(Path(config.run).expanduser(), config.load_tag)
    if checkpoint is None:
        tag = f" {config.load_tag}" if config.load_tag else ""
        others = listed(checkpoint_folders(Path(config.run).expanduser()), 10)
        fix = f"It has those of steps {others}." if others else "Name a run's --save."
        raise UserError(f"{config.run} has no megatron_lite checkpoint{tag}. {fix}")
    moved = DatasetConfig.from_data_path(config.data_path) if config.data_path else None
    if config.data_file_list:
        moved = DatasetConfig.from_file_list(config.data_file_list)
    lost: dict[str, None] = {}
    for seen in _runs(config, checkpoint, moved):
        if config.text:
            records = _search(seen, config)
        else:
            records = _one_document(seen, *config.document) if config.document else seen.of_steps()
        for record in records:
            print(json.dumps(record) if config.json else printable(_as_line(record)))
        lost |= seen.past.lost
    if lost:
        raise UserError(f"The report is incomplete: {listed(lost)}. {WHERE_NOW}")


def _runs(config: SeenConfig, newest: Checkpoint, moved: DatasetConfig | None) -> Iterator[SeenRun]:
    """In a recipe, a stage with --finetune starts a record of its own. A text is looked for in
    them all, and steps or a document in the first that has them.
    """
    folder, ends = Path(config.run).expanduser(), []
    for name, following in pairwise(stages := read_stages(folder)):
        if name == newest.path.parent.name:
            break
        if stages[following].get("finetune"):
            if not (end := find_checkpoint(folder / name)):
                raise UserError(f"{folder / name} has lost its checkpoints. Name a stage's folder.")
            ends.append(end)
    if not config.steps and _began_from_weights(ends[0] if ends else newest):
        logger.info("The run began from trained weights, whose own data is not covered.")
    for end in (*ends, newest):
        is_last = end is newest
        if config.steps and config.steps[1] > end.progress.iteration and not is_last:
            continue
        has_examples = ends and (end.progress.data or {}).get("kind") == "examples"
        seen = SeenRun(end, None if has_examples else moved, config.steps)
        if config.document and not is_last and not _prefix_of(seen, config.document[0]):
            continue
        yield seen
        if config.steps or config.document:
            return


def _began_from_weights(checkpoint: Checkpoint) -> bool:
    """In a recipe, an earlier stage may be the one that named them."""
    options, folder = [checkpoint.config], checkpoint.path.resolve().parent
    if recipe := recipe_of(folder):
        stages = read_stages(recipe)
        options += [stages[name] for name in takewhile(lambda name: name != folder.name, stages)]
    return any(each.get("finetune") or each.get("hf_model") for each in options)


def _check_flags(config: SeenConfig) -> None:
    if not (config.text or config.steps or config.document):
        raise UserError("Say what to look for, with --text, --steps or --document.")
    if config.steps and (len(config.steps) != 2 or config.steps[0] > config.steps[1]):
        raise UserError("--steps takes FIRST and LAST, such as --steps 100 110.")
    if config.document and (len(config.document) != 2 or not config.document[1].isdecimal()):
        raise UserError("--document takes PREFIX and NUMBER, such as --document data/web 17.")
    for pair in (("text", "document"), ("data_file_list", "data_path")):
        if all(getattr(config, name) for name in pair):
            raise UserError(f"{' and '.join(map(flag, pair))} exclude each other. Keep one.")
    for_text = config.json_keys, config.ngram_words, config.tokenizer
    if not config.text and for_text != ((), RUN_WORDS, TokenizerConfig()):
        raise UserError("--json-keys, --ngram-words and a tokenizer go with --text. Drop them.")


def _prefix_of(seen: SeenRun, name: str) -> Path | None:
    wanted = as_prefix(Path(name).expanduser()).resolve()
    return next((each for each in seen.past.prefixes if each.resolve() == wanted), None)


def _one_document(seen: SeenRun, name: str, number: str) -> Iterator[Record]:
    prefix = _prefix_of(seen, name)
    if prefix is None:
        raise UserError(f"{name} is not among the run's files: {listed(seen.past.prefixes, 3)}.")
    if seen.past.is_usable(prefix):
        with IndexedFile(prefix) as file:
            if int(number) >= file.document_count:
                raise UserError(f"--document needs a number below {file.document_count:,}.")
            yield seen.record(file, int(number))


def _search(seen: SeenRun, config: SeenConfig) -> Iterator[Record]:
    from megatron_lite.corpus.query_texts import read_queries

    queries = read_queries(Path(str(config.text)).expanduser(), config.json_keys)
    rows, texts = zip(*queries, strict=True)
    tokenizer = seen.tokenizer()
    if tokenizer and config.tokenizer != TokenizerConfig():
        raise UserError("The checkpoint has its own tokenizer. Drop the tokenizer's flags.")
    tokenizer = tokenizer or load_tokenizer(config.tokenizer, seen.checkpoint.config["vocab_size"])
    search = TextSearch(texts, tokenizer, config.ngram_words)
    if lost := sorted({rows[number] for number in search.unspellable}):
        logger.warning(f"The tokenizer keeps nothing of text {listed(lost)}, so none is found.")

    trained: dict[str, set[int]] = {"contains": set(), "overlaps": set()}
    count, prefixes = 0, list(filter(seen.past.is_usable, seen.past.prefixes))
    for prefix in with_progress(prefixes, "Searching", lambda p: Path(f"{p}.bin").stat().st_size):
        with IndexedFile(prefix) as file:
            if config.tokenizer.names_a_tokenizer:
                file.check_tokenizer(tokenizer)
            for document, match in search.find(prefix):
                record = seen.record(file, document)
                if config.steps and not any(record.get(key) for key in _LABELS):
                    continue
                whole = {rows[number] for number in match.contained}
                record["contains"] = sorted(whole)
                record["overlaps"] = sorted({rows[number] for number in match.overlapping} - whole)
                for key in trained if record["steps"] else ():
                    trained[key].update(record[key])
                count += 1
                yield record
    partly = len(trained["overlaps"] - trained["contains"])
    logger.info(
        f"Found {counted(count, 'document')} in {counted(len(prefixes), 'file')}. Those that were "
        f"trained on contain {len(trained['contains']):,} of {counted(len(set(rows)), 'text')}"
        + f", and share {config.ngram_words} words in a row with {partly:,} more" * bool(partly)
        + "."
    )
    if short := sum(len(text.split()) < config.ngram_words for text in texts):
        logger.info(
            f"Under {config.ngram_words} words, a text is found only with its exact case and "
            f"punctuation. That holds for {short:,} of these; a lower --ngram-words covers more."
        )


def _as_line(record: dict[str, Any]) -> str:
    origin = [f"{key} {record[key]}" for key in ("source", "row", "id") if record[key] is not None]
    title = f"{record['file']}, document {record['document']}"
    facts = [f"{label} {_spans(record[key])}" for key, label in _LABELS.items() if record.get(key)]
    if not record["steps"]:
        facts.insert(0, "held out" if record["held_out"] else "not trained")
    return title + f" ({', '.join(origin)})" * bool(origin) + f": {'; '.join(facts)}"


def _spans(numbers: Sequence[int]) -> str:
    """Such as "3, 7-9"."""
    known = set(numbers)
    firsts = [number for number in numbers if number - 1 not in known]
    lasts = [number for number in numbers if number + 1 not in known]
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
