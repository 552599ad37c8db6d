"""Opening a blend's files once: to check them, recognize them and cut them into parts."""

import logging
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from megatron_lite.data.blend.dataset_config import DatasetConfig, shares_by_corpus
from megatron_lite.data.blend.split import Split
from megatron_lite.data.blend.token_files import BeyondVocabulary, TokenFiles
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.data.indexed.prefixes import absent_halves
from megatron_lite.data.indexed.sidecar import Sidecar, check_rules, check_tokenizer
from megatron_lite.runtime.errors import Problems, counted
from megatron_lite.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FilePart:
    """The stretch of one file that a stream reads."""

    # "<hash of the opening>-<hash of the size and three probes>-<number among equal files>".
    # It holds no path, so moving or renaming the data changes nothing.
    key: str
    prefix: Path
    tokens: range
    file_size: tuple[int, int] = (0, 0)  # tokens and sequences; zeros where they are not known

    @property
    def opening(self) -> str:
        return self.key.partition("-")[0]

    @property
    def content(self) -> str:
        return self.key.rpartition("-")[0]

    def sample_count(self, seq_length: int) -> int:
        """A sample takes seq_length + 1 tokens, all from this part. A shorter part gives one."""
        return max((len(self.tokens) - 1) // seq_length, int(len(self.tokens) > 1))


@dataclass(frozen=True)
class BlendSource:
    part: FilePart
    corpus: str
    share: Fraction


def cut_files(
    dataset: DatasetConfig, split: Split, tokenizer: Tokenizer | None, files: TokenFiles
) -> tuple[list[BlendSource], list[BlendSource], list[BlendSource]]:
    """Every file's training, validation and test part. Reports all unfit files at once."""
    problems = Problems()
    with problems.collect():
        dataset.check_files()
    sets: tuple[list[BlendSource], list[BlendSource], list[BlendSource]] = ([], [], [])
    copies: dict[str, list[Path]] = {}
    sidecars: dict[Path, Sidecar | None] = {}
    beyond: list[BeyondVocabulary] = []
    for source in dataset.sources:
        if absent_halves(source.prefix):
            continue
        with problems.collect(), IndexedFile(source.prefix) as file:
            made = sidecars[source.prefix] = file.sidecar
            if tokenizer and made and made.tokenizer_fingerprint != tokenizer.fingerprint:
                continue  # It is reported below, and its ids would only add a second message.
            try:
                content = files.add(file).content
            except BeyondVocabulary as error:
                beyond.append(error)
                continue
            key = f"{content}-{len(copies.setdefault(content, []))}"
            copies[content].append(source.prefix)
            for sources, tokens in zip(sets, split.cut(file), strict=True):
                part = FilePart(key, source.prefix, tokens, (file.token_count, file.sequence_count))
                sources.append(BlendSource(part, source.corpus, source.share))
    if tokenizer:
        with problems.collect():
            check_tokenizer(sidecars, tokenizer)
            check_rules(sidecars, tokenizer)
    if beyond:
        more = f" In all, {len(beyond):,} files have such ids." if beyond[1:] else ""
        problems.add(f"{beyond[0]}{more}")
    problems.raise_if_any()
    if repeated := [prefixes for prefixes in copies.values() if len(prefixes) > 1]:
        logger.warning(
            f"{sum(map(len, repeated))} files look like copies of each other, such as "
            f"{repeated[0][0]} and {repeated[0][1]}. Each is read as a file of its own."
        )
    return sets


def long_enough(sources: list[BlendSource], seq_length: int) -> list[BlendSource]:
    """Training parts that hold a whole sample. A short file's share stays in its corpus."""
    kept = [item for item in sources if len(item.part.tokens) > seq_length]
    short = [item for item in sources if len(item.part.tokens) <= seq_length]
    if not short:
        return kept
    wanted = shares_by_corpus((item.corpus, item.share) for item in sources)
    left = shares_by_corpus((item.corpus, item.share) for item in kept)
    problems = Problems()
    for item in short:
        if item.corpus not in left:
            problems.add(
                f"{item.part.prefix} has {counted(len(item.part.tokens), 'token')} for training, "
                f"and one sample takes {seq_length + 1}. Lower --seq-length, give training more "
                "of --split, or use more data."
            )
    problems.raise_if_any()
    logger.warning(
        f"Left out {len(short):,} of {len(sources):,} files as too short for one sample, "
        f"such as {short[0].part.prefix}. The other files of their corpora take up their shares."
    )
    return [
        replace(item, share=item.share * wanted[item.corpus] / left[item.corpus]) for item in kept
    ]
