"""Which indexed files make up a blend, and the share and the corpus of each."""

import difflib
import functools
import glob
import logging
import os
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Self

from megatron_lite.data.blend.list_file import ListEntry, parse_words, read_list
from megatron_lite.data.indexed.file import SUFFIXES, IndexedFile
from megatron_lite.data.indexed.prefixes import absent_halves, absolute, find_prefixes, names_in
from megatron_lite.runtime.errors import Problems, UserError, listed, suggest

logger = logging.getLogger(__name__)
# Beyond this many files without a corpus name, a corpus for each would drown the logs.
_MOST_UNNAMED_CORPORA = 20
_MOST_HINTS = 10


@dataclass(frozen=True)
class DataSource:
    share: Fraction  # of all samples
    prefix: Path  # without .bin or .idx
    corpus: str
    origin: str = ""  # the flag or line that named it

    @property
    def weight(self) -> float:
        return float(self.share)


@dataclass(frozen=True)
class DatasetConfig:
    """The files of a blend, each once, with weights that sum to 1. Globs are expanded, and files
    of weight 0 are left out. Other files need not exist until `check_files` or training.
    """

    sources: tuple[DataSource, ...]

    @classmethod
    def from_file_list(cls, path: str | os.PathLike[str]) -> Self:
        """From a file of `<weight> <prefix> [<corpus>]` lines."""
        path = Path(path).expanduser()
        return cls._from_entries(read_list(path), [path.parent, Path()], str(path))

    @classmethod
    def from_data_path(cls, words: Sequence[str], flag: str = "--data-path") -> Self:
        """From prefixes, `weight prefix` pairs or `weight prefix corpus` triples."""
        words = [words] if isinstance(words, str) else without_companions([*map(str, words)])
        return cls._from_entries(parse_words(words, flag), [Path()], flag)

    @classmethod
    def _from_entries(cls, entries: list[ListEntry], folders: list[Path], where: str) -> Self:
        entries = [entry for entry in entries if entry.weight != 0]
        if not entries:
            raise UserError(f"{where}: every weight is 0, so there is nothing to read.")
        problems = Problems()
        sources, ambiguous = [], []
        cached_names = functools.cache(names_in)
        for entry in entries:
            pattern = os.path.expanduser(without_suffix(entry.pattern))
            found = [each for at in folders if (each := find_prefixes(pattern, at, cached_names))]
            if found[1:] and not found[0][0].parent.samefile(found[1][0].parent):
                ambiguous.append(f"{entry.origin} ({pattern})")
            if not found and glob.has_magic(pattern):
                problems.add(f"{entry.origin}: no .bin and .idx files match {entry.pattern}.")
                continue
            with problems.collect():
                prefixes = found[0] if found else [absolute(folders[0] / pattern)]
                sources += _expand(entry, prefixes, is_alone=len(entries) == 1)
        if ambiguous:
            logger.warning(
                "Taking the files beside the list, although the working folder has others of the "
                f"same name: {listed(ambiguous)}."
            )
        if problems.messages or not all(source.share for source in sources):
            _find_missing(sources, problems)
        problems.raise_if_any()
        if near := list(_near_names({entry.corpus for entry in entries if entry.corpus})):
            logger.warning(
                f"{where}: names that nearly match count as two corpora: {listed(near)}."
            )
        total = sum(source.share for source in sources)
        named = _name_corpora(_merge_repeats(sources))
        return cls(tuple(replace(source, share=source.share / total) for source in named))

    @property
    def corpus_shares(self) -> dict[str, float]:
        shares = shares_by_corpus((source.corpus, source.share) for source in self.sources)
        return {corpus: float(share) for corpus, share in shares.items()}

    def check_files(self) -> None:
        """Raise a UserError that names every missing file."""
        problems = Problems()
        _find_missing(self.sources, problems)
        problems.raise_if_any()


def shares_by_corpus(files: Iterable[tuple[str, Fraction]]) -> dict[str, Fraction]:
    shares: dict[str, Fraction] = {}
    for corpus, share in files:
        shares[corpus] = shares.get(corpus, 0) + share
    return shares


def without_suffix(name: str) -> str:
    return name[:-4] if name.endswith((".bin", ".idx")) else name


def without_companions(words: Sequence[str]) -> list[str]:
    """A shell turns data/* into every file of each prefix. Of those, keep the .bin."""
    data = [word.removesuffix(".bin") for word in words if word.endswith(".bin")]
    companions = {stem + suffix for stem in data for suffix in SUFFIXES if suffix != ".bin"}
    return [word for word in words if word not in companions]


def token_count(prefix: Path) -> int:
    with IndexedFile(prefix) as file:
        return file.token_count


def _expand(entry: ListEntry, prefixes: list[Path], *, is_alone: bool) -> list[DataSource]:
    """The entry's files, with weights that are not yet normalized. Where a weight depends on the
    size of a file that is missing, it is 0.
    """
    corpus = entry.corpus or ""
    if len(prefixes) > 1 and not corpus:
        common = Path(os.path.commonpath([at.parent for at in prefixes]))
        name = Path(without_suffix(entry.pattern)).name
        corpus = _short_name(re.sub(r"[*?]|\[.*?\]", "", name), common)
    sources = [DataSource(entry.weight or Fraction(1), at, corpus, entry.origin) for at in prefixes]
    if len(sources) == 1 and (entry.weight or is_alone):
        return sources

    if any(map(absent_halves, prefixes)):
        return [replace(source, share=Fraction(0)) for source in sources]
    problems, sizes = Problems(), []
    for prefix in prefixes:
        with problems.collect():
            sizes.append(token_count(prefix))
    problems.raise_if_any()
    if not any(sizes):
        raise UserError(f"{entry.origin}: {entry.pattern} holds no tokens.")
    per_token = entry.weight / sum(sizes) if entry.weight else Fraction(1)
    pairs = zip(sources, sizes, strict=True)
    return [replace(source, share=per_token * size) for source, size in pairs if size]


def _find_missing(sources: Sequence[DataSource], problems: Problems) -> None:
    for source in sources:
        prefix, absent = source.prefix, absent_halves(source.prefix)
        if len(absent) == 1:
            problems.add(f"{source.origin}: {prefix}{absent[0]} is missing.")
        elif absent:  # A hint searches the folder, which is too slow for thousands of files.
            hint = _hint(prefix) if len(problems.messages) < _MOST_HINTS else ""
            problems.add(f"{source.origin}: {prefix}.bin and .idx are missing.{hint}")


def _hint(prefix: Path) -> str:
    if os.path.isdir(prefix):
        return f" That is a folder: for the files in it, write {prefix}/*."
    if os.path.isfile(prefix):
        return " Raw text goes to --train-data, and a list to --data-file-list."
    nearby = names_in(prefix.parent)
    as_written = f"{prefix.name}_text_document"
    return suggest(as_written if as_written in nearby else prefix.name, nearby)


def _merge_repeats(sources: list[DataSource]) -> list[DataSource]:
    """Two readers of one file would repeat each other's samples."""
    merged: dict[Path, DataSource] = {}
    repeats = []
    for source in sources:
        if first := merged.get(source.prefix):
            repeats.append(f"{source.prefix} ({first.origin} and {source.origin})")
            source = replace(first, share=first.share + source.share)
        merged[source.prefix] = source
    if repeats:
        logger.warning(
            "A file that is listed twice gets the sum of its weights, in its first corpus: "
            f"{listed(repeats)}."
        )
    return list(merged.values())


def _name_corpora(sources: list[DataSource]) -> list[DataSource]:
    """Name a file without a corpus after itself or, where there are many, after its series."""
    unnamed = [source.prefix for source in sources if not source.corpus]
    if len(unnamed) > _MOST_UNNAMED_CORPORA:
        names = {at: series_name(at) for at in unnamed}
    else:
        names = {at: _short_name(at.name, at.parent) for at in unnamed}
        uses = Counter(names.values())
        clashing = [at for at in unnamed if uses[names[at]] > 1]
        common = os.path.commonpath([at.parent for at in clashing]) if clashing else ""
        names |= {at: at.relative_to(common).as_posix() for at in clashing}
    return [replace(source, corpus=source.corpus or names[source.prefix]) for source in sources]


def series_name(prefix: Path) -> str:
    """The name without its shard number: c4 for c4-0017_text_document."""
    return _short_name(re.sub(r"[-_.]\d+(?![^-_.])|\d{3,}", "", prefix.name), prefix.parent)


def _short_name(name: str, folder: Path) -> str:
    return re.sub(r"_?text_document$", "", name).strip("-_.") or folder.name or "data"


def _near_names(names: set[str]) -> Iterator[str]:
    # Names that differ in their numbers (cc-2019, cc-2020) differ on purpose.
    by_numbers: dict[tuple[str, ...], deque[tuple[str, str]]] = {}
    for name in sorted(names, key=lambda name: (name.casefold(), name)):
        # Only neighbours in the alphabet: all pairs of thousands of names would take minutes.
        earlier = by_numbers.setdefault(tuple(re.findall(r"\d+", name)), deque(maxlen=20))
        plain, neighbours = re.sub(r"[-_ .]", "", name.casefold()), dict(earlier)
        for near in difflib.get_close_matches(plain, neighbours, n=1, cutoff=0.87):
            yield f"{neighbours[near]} and {name}"
        earlier.append((plain, name))
