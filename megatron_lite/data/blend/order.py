"""The order of a run's samples: a function from a sample's number to a file and an offset."""

import bisect
import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from megatron_lite.data.blend.parts import BlendSource, FilePart
from megatron_lite.data.blend.shares import ShareTree
from megatron_lite.data.blend.windows import Position, Windows
from megatron_lite.runtime.errors import UserError

# Weights are whole numbers that sum to about this: exact in any JSON reader, and fine enough that
# their rounding moves no corpus by a sample in a run of any length that is possible.
_WEIGHT_SCALE = 1 << 52

Mix = dict[str, dict[str, int]]  # by corpus, by file key: the weight


@dataclass(frozen=True)
class Phase:
    """The stretch of a run, from sample `start` on, that has one mix and one sequence length."""

    start: int
    mix: Mix
    seq_length: int = 0  # 0: that of the order
    block: int = 0  # the tokens that are shuffled as one, in files that it opens; 0: one sample

    @functools.cached_property
    def tree(self) -> ShareTree:
        return ShareTree(self.mix.values())

    @functools.cached_property
    def corpus_of(self) -> dict[str, str]:
        return {key: corpus for corpus, files in self.mix.items() for key in files}

    @property
    def shares(self) -> dict[str, float]:
        total = sum(sum(files.values()) for files in self.mix.values())
        return {corpus: sum(files.values()) / total for corpus, files in self.mix.items()}


@dataclass(frozen=True)
class SampleLocation:
    corpus: str
    part: FilePart
    offset: int  # of its first token in the file


@dataclass(frozen=True)
class SampleOrder:
    seq_length: int  # of the last phase
    seed: int
    parts: dict[str, FilePart]  # by key; with the files that earlier phases read
    phases: tuple[Phase, ...]

    @classmethod
    def for_training(cls, sources: list[BlendSource], seq_length: int, seed: int) -> Self:
        parts = {item.part.key: item.part for item in sources}
        return cls(seq_length, seed, parts, (Phase(0, _mix_of(sources)),))

    @classmethod
    def for_evaluation(cls, corpus: str, parts: list[FilePart], seq_length: int) -> Self:
        """One corpus's samples, each once an epoch. Files have their shares by size, and the seed
        is fixed, so the order depends on nothing but the tokens.
        """
        mix = {corpus: {part.key: part.sample_count(seq_length) for part in parts}}
        return cls(seq_length, 0, {part.key: part for part in parts}, (Phase(0, mix),))

    def locate(self, sample: int) -> SampleLocation:
        index = self._phase_of(sample)
        phase = self.phases[index]
        key, number = phase.tree.locate(sample - phase.start)
        windows = self.windows(index, key)
        return SampleLocation(phase.corpus_of[key], self.parts[key], windows.offset(number))

    def length_of(self, sample: int) -> int:
        return self.phases[self._phase_of(sample)].seq_length or self.seq_length

    def samples_with(self, key: str, tokens: range, counts: Counter[str]) -> list[int]:
        """The inverse of `locate`: the samples that hold any of these tokens of a file, as inputs
        or as labels. `counts` is the result of `self.counts` for the samples so far.
        """
        bounds = [min(each[key], counts[key]) for each in (*self._counts_at_starts, counts)]
        return sorted(
            phase.start + phase.tree.sample_of(key, number)
            for index, phase in enumerate(self.phases)
            if (count := bounds[index + 1] - bounds[index])
            for number in self.windows(index, key).numbers_with(tokens, count)
        )

    def windows(self, index: int, key: str) -> Windows:
        """What the phase of that index reads of a file."""
        return self._windows(self.phases[index], key, self.positions_at_starts[index].get(key))

    @functools.cached_property
    def positions_at_starts(self) -> list[dict[str, Position]]:
        """For each phase, where the earlier ones left each file that they read."""
        found: list[dict[str, Position]] = [{}]
        for phase, following in zip(self.phases, self.phases[1:], strict=False):
            moved = {
                key: self._windows(phase, key, found[-1].get(key)).position_after(count)
                for key, count in phase.tree.counts(following.start - phase.start).items()
                if count
            }
            found.append(found[-1] | moved)
        return found

    def _windows(self, phase: Phase, key: str, position: Position | None) -> Windows:
        length = phase.seq_length or self.seq_length
        fresh = Windows(self.parts[key], f"{self.seed}/{key}", length, phase.block or length)
        return fresh.after(position) if position else fresh

    def _phase_of(self, sample: int) -> int:
        index = bisect.bisect_right(self.phases, sample, key=lambda phase: phase.start) - 1
        if index < 0:
            raise UserError(
                f"The samples before number {self.phases[0].start:,} were read by another trainer, "
                "in an order of its own."
            )
        return index

    def counts(self, samples: int) -> Counter[str]:
        """By file key, how many of the run's first `samples` it gives."""
        counts: Counter[str] = Counter()
        for phase, before in zip(self.phases, self._counts_at_starts, strict=True):
            if phase.start < samples:
                counts = before + Counter(phase.tree.counts(samples - phase.start))
        return counts

    @functools.cached_property
    def _counts_at_starts(self) -> list[Counter[str]]:
        counts: list[Counter[str]] = [Counter()]
        for phase, following in zip(self.phases, self.phases[1:], strict=False):
            counts.append(counts[-1] + Counter(phase.tree.counts(following.start - phase.start)))
        return counts


def _mix_of(sources: Iterable[BlendSource]) -> Mix:
    mix: Mix = {}
    for item in sources:
        weight = max(1, round(item.share * _WEIGHT_SCALE))
        mix.setdefault(item.corpus, {})[item.part.key] = weight
    return mix
