"""Data that changed between two launches: text must not repeat unasked, nor be scored once it
has been trained on.
"""

import functools
from collections import Counter
from collections.abc import Collection, Sequence

from megatron_lite.data.blend.order import SampleOrder
from megatron_lite.data.blend.parts import FilePart
from megatron_lite.data.blend.resume import START_AFRESH
from megatron_lite.data.blend.token_files import TokenFiles, probe
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.data.indexed.overlap import shared_sequences
from megatron_lite.data.indexed.prefixes import absent_halves
from megatron_lite.runtime.errors import Problems, UserError, counted

OTHER_VALIDATION = (
    "Go on with the earlier data, name other text with --valid-data or --valid-data-path, or pass "
    f"--eval-iters 0. {START_AFRESH}"
)


class Changes:
    """The files that a run has trained on and that are gone, and those that take their place."""

    def __init__(self, saved: SampleOrder, order: SampleOrder, consumed: int, is_raw: bool) -> None:
        """`order` continues `saved`. Raw text is one file, so any new one replaces the old."""
        self._is_raw = is_raw
        today = order.phases[-1].corpus_of
        contents = {order.parts[key].content for key in today}
        self._absent = [part for part in saved.parts.values() if part.content not in contents]
        past = [phase for phase in saved.phases if phase.start < consumed]
        before = past[-1].corpus_of if past else today
        self._gone = [saved.parts[key] for key in saved.counts(consumed) if key not in today]
        self.entering = [order.parts[key] for key in today if key not in before]

        # A file that opens like one that is gone is taken for another version of it, unless
        # several files of one mix open that way: then it is a header that they all have.
        headers = set()
        for phase in past:
            uses = Counter(saved.parts[key].opening for key in phase.corpus_of)
            headers |= {opening for opening, count in uses.items() if count > 1}
        self._by_mark: dict[object, list[FilePart]] = {}
        for part in self._gone:
            marks = [part.content, part.prefix, *({part.opening} - headers)]
            for mark in marks:
                self._by_mark.setdefault(mark, []).append(part)

    def _versions(self, *marks: object) -> list[FilePart]:
        return [part for mark in marks for part in self._by_mark.get(mark, ())]

    @functools.cached_property
    def _rewritten(self) -> dict[FilePart, list[FilePart]]:
        """Each entering file that has earlier versions, with those."""
        found = {
            part: self._gone if self._is_raw else self._versions(part.prefix, part.opening)
            for part in self.entering
        }
        return {part: earlier for part, earlier in found.items() if earlier}

    def refuse_rewritten(self) -> None:
        if not self._rewritten:
            return
        part, (earlier, *_) = next(iter(self._rewritten.items()))
        if self._is_raw:
            cause = (
                "The run's text has changed since the checkpoint: --train-data has other files or "
                "rows, is tokenized differently, or is a stream of which a longer run takes more"
            )
        elif earlier.prefix == part.prefix:
            cause = f"{part.prefix} has changed since the run trained on it"
        else:
            cause = f"{part.prefix} is a changed version of {earlier.prefix}, which was trained on"
        if not self._is_raw and (more := len(self._rewritten) - 1):
            cause += f" (as with {counted(more, 'more file')})"
        raise UserError(
            f"{cause}. Its epoch would restart and repeat text. Go on with the earlier data, or "
            f"pass --accept-changed-data. {START_AFRESH}"
        )

    def refuse_lost_exclusions(
        self, excluded: Collection[str], named: Collection[str] | None
    ) -> None:
        """Both are contents of files: with exclusions, and in this launch's --exclude-documents."""
        if named is not None and (not named or any(p.content in named for p in self.entering)):
            return
        marks = {mark for part in self.entering for mark in (part.prefix, part.opening)}
        for part in self._absent:
            is_replaced = self._rewritten or marks & {part.prefix, part.opening}
            if is_replaced and part.content in excluded:
                raise UserError(
                    f"Documents of {part.prefix} are excluded, but changed data takes its place, "
                    "so they could be trained on again. Pass --exclude-documents with their "
                    "records in the new data, or with an empty file if it does not hold them."
                )

    def suspects(self, files: TokenFiles) -> set[str]:
        """The contents of the entering files whose held-out part may hold trained text.

        After a rewrite that text could be in any of them, unless the old files have merely grown.
        """
        if not self._rewritten:
            return set()
        trained_up_to: dict[str, int] = {}
        unexplained = set(self._gone)
        for part, versions in self._rewritten.items():
            grown = [earlier for earlier in versions if _starts_with(part, earlier, files)]
            trained_up_to[part.content] = max((each.tokens.stop for each in grown), default=0)
            unexplained.difference_update(grown)
        if unexplained:
            return {part.content for part in self.entering}
        return {p.content for p in self._rewritten if p.tokens.stop < trained_up_to[p.content]}

    def refuse_trained(self, held_out: Sequence[FilePart]) -> None:
        problems = Problems()
        for part in held_out:
            for source in self._versions(part.content, part.opening):
                if part.tokens and part.tokens.start < source.tokens.stop:
                    alias = f", as {source.prefix}" * (str(source.prefix) != str(part.prefix))
                    problems.add(
                        f"The run has trained on text that it would score in {part.prefix}{alias}. "
                        + OTHER_VALIDATION
                    )
        problems.raise_if_any()

    def refuse_trained_rows(self, own_sets: Sequence[FilePart]) -> None:
        """Rows of raw text move between files freely, so these are compared one by one."""
        for part, earlier in ((part, earlier) for part in own_sets for earlier in self._gone):
            if absent_halves(earlier.prefix):
                raise UserError(
                    "The validation data has changed, and cannot be compared with the text that "
                    f"the run trained on earlier: {earlier.prefix}.bin is gone. Use the earlier "
                    f"validation data, or pass --eval-iters 0. {START_AFRESH}"
                )
            with IndexedFile(part.prefix) as valid, IndexedFile(earlier.prefix) as train:
                shared = int(shared_sequences(valid, train, earlier.tokens.stop).sum())
                if shared:
                    raise UserError(
                        f"The run has trained on {shared:,} of {valid.sequence_count:,} rows that "
                        f"it would score. {OTHER_VALIDATION}"
                    )


def _starts_with(part: FilePart, earlier: FilePart, files: TokenFiles) -> bool:
    tokens, sequences = earlier.file_size
    if not tokens and not absent_halves(earlier.prefix):  # A version 1 state has no sizes.
        with IndexedFile(earlier.prefix) as file:
            tokens, sequences = file.token_count, file.sequence_count
    read = functools.partial(files.read, part.prefix)
    return 0 < tokens <= part.file_size[0] and probe(read, tokens, sequences) == earlier.content
