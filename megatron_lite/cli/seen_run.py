"""From a checkpoint to what `seen` says of each document."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from megatron_lite.config.options import build
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.blend.dataset_config import DatasetConfig
from megatron_lite.data.blend.exclusions import Exclusions
from megatron_lite.data.blend.order import SampleOrder
from megatron_lite.data.blend.parts import cut_files
from megatron_lite.data.blend.resume import read_state, relocate
from megatron_lite.data.blend.token_files import TokenFiles
from megatron_lite.data.history import Outcome
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.datasets.listing import split_of
from megatron_lite.datasets.past import Past, PastExamples, PastText, Visit
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer

logger = logging.getLogger(__name__)
Record = dict[str, Any]


class SeenRun:
    past: Past

    def __init__(
        self, checkpoint: Checkpoint, moved: DatasetConfig | None, steps: Sequence[int]
    ) -> None:
        """`steps` is the first and the last to report on, or empty for all that are known."""
        self.checkpoint, progress = checkpoint, checkpoint.progress
        self._history = progress.history
        self._examples_tokenizer: Tokenizer | None = None
        if progress.is_average_of_runs:
            raise UserError(f"{checkpoint.path} is an average of several runs. Ask each of them.")
        if not progress.data or not progress.history.stretches:
            raise UserError(
                f"{checkpoint.path} does not record which samples its steps took: another trainer "
                "made them, or release 0.1.0 did, on examples and with a batch size that changed."
            )
        self._open_data(progress.data, moved)
        known = max(self.past.first_sample, progress.history.stretches[0].first_sample)
        earliest = progress.history.step_of(known)[0]
        first, last = steps or (earliest, progress.iteration)
        start, end = progress.history.step(first), progress.history.step(last)
        if first < earliest or start is None or end is None:
            raise UserError(
                f"{checkpoint.path} knows the data of steps {earliest} to {progress.iteration}. "
                "Keep --steps within those; `inspect --step` shows a step that is still to come."
            )
        self._samples = range(start.first_sample, end.samples.stop)

        logger.info(f"Steps {first} to {last} of {checkpoint.path}.")
        if earliest > 1 and not steps:
            logger.warning(
                f"Steps 1 to {earliest - 1} are not covered. Another trainer made them, or they "
                "took other examples, which a checkpoint from that time knows."
            )
        if first <= (unrecorded := progress.history.unrecorded_steps(progress.iteration)):
            logger.warning(
                f"Release 0.1.0 did not record which of the steps up to {unrecorded} it skipped, "
                "so they all count as trained."
            )

    def _open_data(self, state: dict[str, Any], moved: DatasetConfig | None) -> None:
        consumed = self.checkpoint.progress.consumed_samples
        if state.get("kind") == "examples":
            from megatron_lite.cli.inspect_run import examples_of  # slow to import

            if moved:
                raise UserError("The run was trained on examples. Drop the flag that names data.")
            stream, self._examples_tokenizer = examples_of(self.checkpoint)
            self.past = PastExamples(stream, state["first_sample"], consumed)
            return
        order = read_state(state)
        if moved:
            split = split_of(build(TrainConfig, self.checkpoint.config).data)
            sources = cut_files(moved, split, None, TokenFiles())[0]
            today = SampleOrder.for_training(sources, order.seq_length, order.seed)
            # Files that the run has yet to read are searched too, for --exclude-documents.
            known = {part.content for part in order.parts.values()}
            unread = {key: part for key, part in today.parts.items() if part.content not in known}
            order = replace(order, parts=relocate(order, today).parts | unread)
        self.past = PastText(order, consumed, Exclusions.from_state(state))

    def tokenizer(self) -> Tokenizer | None:
        return self._examples_tokenizer or self.checkpoint.tokenizer()

    def of_steps(self) -> Iterator[Record]:
        for prefix, documents in self.past.documents_in(self._samples):
            with IndexedFile(prefix) as file:
                for document in sorted(documents):
                    yield self.record(file, document, documents[document])

    def record(self, file: IndexedFile, document: int, visits: list[Visit] | None = None) -> Record:
        place, origin = self.past.place(file, document), file.origin(document)
        steps: dict[str, set[int]] = {"steps": set(), "skipped_steps": set()}
        for sample, is_excluded in visits or self.past.visits(file, document):
            if sample in self._samples:
                step, outcome = self._history.step_of(sample)
                keys = ["skipped_steps"] if outcome.is_idle else ["steps"]
                keys += ["unrecorded_steps"] * (outcome is Outcome.UNRECORDED)
                for key in ["excluded_steps"] if is_excluded else keys:
                    steps.setdefault(key, set()).add(step)
        return {
            "file": str(file.prefix),
            "document": document,
            "source": origin.source if origin else place.source,
            "row": origin and origin.row,
            "id": origin and origin.id,
            **{key: sorted(numbers) for key, numbers in steps.items()},
            "held_out": place.is_held_out,
            "corpus": place.corpus,
            "fingerprint": place.fingerprint,
        }
