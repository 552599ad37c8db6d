"""megatron-lite data-list"""

import glob
import io
import itertools
import logging
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron_lite.config.options import REQUIRED, option
from megatron_lite.config.parsing.flags import parse_config
from megatron_lite.config.sections.data import DEFAULT_SPLIT
from megatron_lite.data.blend.dataset_config import series_name, token_count
from megatron_lite.data.blend.list_file import quote, read_list
from megatron_lite.data.blend.split import Split
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.data.indexed.prefixes import find_prefixes
from megatron_lite.data.indexed.tools import without_earlier_merges
from megatron_lite.runtime.atomic import write_text
from megatron_lite.runtime.errors import Problems, UserError, listed, suggest
from megatron_lite.runtime.output_guard import check_output
from megatron_lite.runtime.table import format_table

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataListConfig:
    """Write a data list for the indexed files in some folders. By default weights follow size."""

    folders: tuple[str, ...] = option(REQUIRED, "Searched at any depth.", positional=True)
    corpus_by: Literal["folder", "name"] = option(
        "folder", "A corpus is a given folder, or the files whose names differ only in numbers."
    )
    shares: tuple[str, ...] = option((), "CORPUS=WEIGHT for each corpus.")
    temperature: float | None = option(
        None, "Weigh corpora by tokens ** (1 / this): 1 is by size, and more is flatter."
    )
    max_epochs: float | None = option(
        None, "Most epochs over a corpus. The rest of its share goes to the others.", minimum=0
    )
    train_tokens: int | None = option(None, "The run's length, for --max-epochs.", minimum=1)
    split: str | None = option(
        None, f"The run's --split, for --max-epochs. Default: {DEFAULT_SPLIT}, as in `train`."
    )
    output: str | None = option(None, "File to write. Default: standard output.")
    overwrite: bool = option(False, "Replace that file.")


def run(argv: list[str]) -> None:
    config = parse_config(DataListConfig, argv, "data-list")
    output = Path(config.output).expanduser().absolute() if config.output else None
    if output:  # An indexed file is never a list, so the inputs are safe too.
        check_output(
            output,
            flag="--output",
            inputs=(),
            kind="a data list",
            is_ours=_is_list,
            overwrite=config.overwrite,
        )
    split = _split_to_cap_by(config)
    corpora = _find_corpora(config)
    if split:  # An epoch is a pass over the part that is trained on.
        corpora = {
            c: {p: _training_tokens(p, split) for p in files} for c, files in corpora.items()
        }
    if empty := [corpus for corpus, files in corpora.items() if not any(files.values())]:
        raise UserError(f"--split leaves nothing of {listed(empty)} for training. Hold out less.")
    sizes = {corpus: sum(files.values()) for corpus, files in corpora.items()}
    weights = _corpus_weights(config, sizes)
    shares = {corpus: weights[corpus] / sum(weights.values()) for corpus in corpora}
    if config.max_epochs is not None and config.train_tokens:
        shares = _capped(shares, sizes, config.max_epochs, config.train_tokens)

    lines = []
    for corpus, files in corpora.items():
        for prefix, tokens in files.items():
            # A list above its data stays right when the two are moved together.
            if output and prefix.is_relative_to(output.parent):
                prefix = prefix.relative_to(output.parent)
            weight = shares[corpus] * tokens / sizes[corpus]
            lines.append(f"{weight:.12g} {quote(prefix.as_posix())} {quote(corpus)}\n")
    if output:
        write_text(output, "".join(lines))
    elif isinstance(sys.stdout, io.TextIOWrapper):  # A list is UTF-8, whatever the locale.
        sys.stdout.buffer.write("".join(lines).encode())
    else:
        print("".join(lines), end="")
    heads, rows = ["corpus", "share", "files", "tokens"], []
    for name, size in sizes.items():
        epochs = [f"{shares[name] * config.train_tokens / size:.2f}"] if config.train_tokens else []
        rows.append((name, f"{shares[name]:.2%}", len(corpora[name]), size, *epochs))
    logger.info(format_table(heads + ["epochs"] * bool(config.train_tokens), rows))


def _split_to_cap_by(config: DataListConfig) -> Split | None:
    if (config.max_epochs is None) != (config.train_tokens is None):
        raise UserError("--max-epochs and --train-tokens need each other. Pass both or neither.")
    if config.max_epochs is None and config.split is not None:
        raise UserError("--split is for --max-epochs. Leave it out.")
    return None if config.max_epochs is None else Split.parse(config.split or DEFAULT_SPLIT)


def _training_tokens(prefix: Path, split: Split) -> int:
    with IndexedFile(prefix) as file:
        return len(split.cut(file)[0])


def _capped(
    shares: dict[str, float], sizes: dict[str, int], epochs: float, tokens: int
) -> dict[str, float]:
    """Corpora below their caps keep their ratios. Those that fill up first are settled first."""
    used = sorted((name for name in shares if shares[name]), key=lambda n: sizes[n] / shares[n])
    held = sum(sizes[name] for name in used)
    if epochs * held < tokens:
        raise UserError(
            f"The corpora hold {held:,} tokens for training, so --max-epochs {epochs:g} allows "
            f"{int(epochs * held):,} and not --train-tokens {tokens:,}. Add data, train on fewer "
            f"tokens, or pass --max-epochs {math.ceil(100 * tokens / held) / 100:g}."
        )
    # Summed from the end: taking each share off the total would round tiny ones away.
    wanted = list(itertools.accumulate(shares[name] for name in reversed(used)))
    capped, left = dict(shares), 1.0
    for name in used:
        capped[name] = min(epochs * sizes[name] / tokens, left * shares[name] / wanted.pop())
        left -= capped[name]
    return capped


def _is_list(path: Path) -> bool:
    """With weights, since any file of single words would pass for a list without them."""
    try:
        entries = read_list(path)
    except UserError:
        return False
    return all(entry.weight is not None for entry in entries)


def _find_corpora(config: DataListConfig) -> dict[str, dict[Path, int]]:
    problems = Problems()
    found: dict[Path, tuple[str, int]] = {}  # each file's corpus and tokens
    seen: dict[Path, Path] = {}
    by_name: dict[str, Path] = {}
    for word in [match for given in config.folders for match in _matches(given)]:
        folder = Path(word).expanduser()
        prefixes = find_prefixes("**", folder) if folder.is_dir() else []
        if folder.is_file():
            problems.add(f"Name folders, not files: {folder.parent} in place of its files.")
        elif not prefixes:
            state = "holds no .bin and .idx files" if folder.is_dir() else "is not a folder"
            problems.add(f"{word} {state}. Name folders that `preprocess` wrote to.")
        name = folder.name if folder.name not in ("", "..") else folder.resolve().name
        if config.corpus_by == "folder" and prefixes and by_name.setdefault(name, folder) != folder:
            logger.warning(f"{by_name[name]} and {folder} have one name, so they are one corpus.")
        for prefix in prefixes:
            if prefix in seen:
                problems.add(f"{seen[prefix]} and {folder} hold the same files. Name one of them.")
                continue
            seen[prefix] = folder
            with problems.collect():
                corpus = name if config.corpus_by == "folder" else series_name(prefix)
                found[prefix] = corpus, token_count(prefix)
    problems.raise_if_any()
    if empty := [prefix for prefix, (_, tokens) in found.items() if not tokens]:
        logger.warning(f"Leaving out what holds no tokens: {listed(empty)}.")
    corpora: dict[str, dict[Path, int]] = {}
    for prefix in without_earlier_merges([prefix for prefix in found if found[prefix][1]]):
        corpus, tokens = found[prefix]
        corpora.setdefault(corpus, {})[prefix] = tokens
    if not corpora:
        raise UserError("Every file is empty, so there is nothing to list.")
    return corpora


def _matches(word: str) -> list[str]:
    """The folders that a quoted glob matches, or else the word itself."""
    path = Path(word).expanduser()
    return [word] if path.exists() else sorted(glob.glob(f"{path}/")) or [word]


def _corpus_weights(config: DataListConfig, sizes: dict[str, int]) -> dict[str, float]:
    if config.shares and config.temperature is not None:
        raise UserError("--shares and --temperature each set the weights. Give one of them.")
    if config.shares:
        return _parse_shares(config.shares, list(sizes))
    temperature = 1 if config.temperature is None else config.temperature
    if temperature <= 0:
        raise UserError(f"--temperature must be above 0, not {temperature:g}.")
    largest = max(sizes.values())
    return {corpus: (size / largest) ** (1 / temperature) for corpus, size in sizes.items()}


def _parse_shares(words: tuple[str, ...], corpora: list[str]) -> dict[str, float]:
    problems = Problems()
    weights = {}
    for word in words:
        corpus, _, number = word.rpartition("=")
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not corpus or not 0 <= weight < math.inf:
            problems.add(f"--shares takes CORPUS=WEIGHT, such as web=0.7, not {word!r}.")
        elif corpus not in corpora:
            problems.add(f"--shares: there is no corpus {corpus}.{suggest(corpus, corpora)}")
        elif corpus in weights:
            problems.add(f"--shares names {corpus} twice.")
        weights[corpus] = weight
    if missing := [corpus for corpus in corpora if corpus not in weights]:
        problems.add(f"--shares lacks {listed(missing)}. To leave a corpus out, give it 0.")
    problems.raise_if_any()
    if not any(weights.values()):
        raise UserError("--shares: every weight is 0.")
    return weights
