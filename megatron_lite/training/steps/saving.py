"""Saving while training goes on.

Training waits only while each rank copies what it owns to the host. It then writes that part on a
thread, and the checkpoint gets its name once all parts are on disk.
"""

import logging
import os
import time
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from megatron_lite.config.options import flatten
from megatron_lite.engine.engine import Engine
from megatron_lite.formats.checkpoint.format import Manifest
from megatron_lite.formats.checkpoint.housekeeping import last_good, prune
from megatron_lite.formats.checkpoint.writer import CheckpointDraft, Files, Part
from megatron_lite.formats.source import Progress
from megatron_lite.parallel.agreement import on_every_rank
from megatron_lite.runtime.atomic import set_aside
from megatron_lite.runtime.errors import RunFailure, describe_os_error
from megatron_lite.runtime.tracer import PerformanceTracer
from megatron_lite.training.plan.prepare import RunPlan
from megatron_lite.training.run_files import write_lr_state

logger = logging.getLogger(__name__)

REQUEST_FILE = "save_now"


@dataclass(frozen=True)
class _Pending:
    draft: CheckpointDraft
    manifest: Manifest  # to which the parts add their tensors
    writes: list[Future[Files]]


class Saver(AbstractContextManager["Saver"]):
    """All ranks call each method at the same step."""

    def __init__(self, folder: Path, plan: RunPlan, engine: Engine, tracer: PerformanceTracer):
        self.folder, self.plan, self.tracer = folder, plan, tracer
        self.state, self.mesh = engine.state, engine.mesh
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: _Pending | None = None
        self._chores: list[Future[None]] = []  # rank 0's: naming a checkpoint, and pruning
        self._progress = plan.start.progress
        self.saved_step = plan.start.progress.iteration
        self._saved_at = time.monotonic()
        # The newest checkpoint, until a step is applied after it and the one before it can go.
        self._unproven = plan.start.progress if plan.start.is_own else None

    def __exit__(self, *_: object) -> None:
        self._disk.shutdown(cancel_futures=True)
        # Only the rank that commits knows whether the draft is being renamed this moment.
        if self._pending is not None and self.mesh.world.rank == 0:
            self._pending.draft.discard()

    def is_overdue(self) -> bool:
        """Whether a rolling checkpoint is due by this rank's clock. The ranks must then agree."""
        minutes = self.plan.config.checkpoint.rolling_save_minutes
        return 0 < 60 * minutes <= time.monotonic() - self._saved_at

    def take_request(self) -> bool:
        """Whether this rank found and removed the request for a save. The ranks must then agree."""
        path = self.folder / REQUEST_FILE
        if self.mesh.world.rank > 0 or not os.path.isfile(path):
            return False
        try:
            path.unlink(missing_ok=True)
        except OSError as error:  # To obey a request that stays would save at every step.
            logger.warning("No checkpoint is saved on request: %s", describe_os_error(error))
            return False
        return True

    def save(self, progress: Progress, *, rolling: bool = False) -> None:
        self._follow(progress)
        self.wait()
        config, mesh = self.plan.config, self.mesh
        optimizer = None if config.checkpoint.no_save_optim else self.state.describe_optimizer()
        manifest = Manifest(
            config=flatten(config),
            progress=progress,
            optimizer=optimizer,
            native=self.plan.backend.has_our_tensor_names,
            hub_details=self.plan.hub_details(),
        )
        draft = mesh.world.from_first(CheckpointDraft.begin(self.folder, progress.iteration))
        part, copies = self.state.snapshot(optimizer)
        writes = [self._disk.submit(self._write, draft, part, copies)]
        self._pending = _Pending(draft, manifest, writes)
        if mesh.world.rank == 0:
            writes.append(self._disk.submit(draft.write_tokenizer, self.plan.tokenizer))
            if rolling:
                writes.append(self._disk.submit(draft.mark_rolling))
        self.saved_step, self._saved_at = progress.iteration, time.monotonic()

    def poll(self, progress: Progress) -> None:
        """Name the checkpoint if every rank has written its files."""
        self._follow(progress)
        if all(chore.done() for chore in self._chores):
            self._await_chores()
        if self._pending is not None:
            unwritten = sum(not write.done() for write in self._pending.writes)
            if self.mesh.total([unwritten], self.mesh.world) == [0]:
                self._collect(self._pending)

    def wait(self) -> None:
        """A slow disk under one rank must not time out the ranks that have little to write."""
        if (pending := self._pending) is not None:
            on_every_rank(self.mesh, lambda: futures.wait(pending.writes))
            self._collect(pending)
        on_every_rank(self.mesh, self._await_chores)

    def finish(self) -> None:
        """The run has ended well, so its last checkpoint needs no earlier one to fall back on."""
        if self.mesh.world.rank == 0:
            self._chores.append(self._disk.submit(self._prune, None))
        self.wait()

    def last_good(self, progress: Progress) -> Path | None:
        self.wait()
        world = self.mesh.world
        return world.from_first(last_good(self.folder, progress) if world.rank == 0 else None)

    def _follow(self, progress: Progress) -> None:
        self._progress = progress
        if self._unproven is not None and progress.has_applied_a_step_since(self._unproven):
            self._unproven = None
            if self.mesh.world.rank == 0:
                self._chores.append(self._disk.submit(self._prune, progress))

    def _write(
        self, draft: CheckpointDraft, part: Part, copies: dict[str | None, dict[str, Tensor]]
    ) -> Files:
        with self.tracer.span("checkpoint write"):
            draft.write_part(part, copies.items())
        return {}  # The part tells of its files itself.

    def _collect(self, pending: _Pending) -> None:
        files: Files = {}
        failure = None
        for write in pending.writes:
            try:
                files |= write.result()
            except OSError as error:
                failure = failure or error
        world = self.mesh.world
        if self.mesh.total([failure is not None], world) != [0]:
            raise _not_saved(pending.draft, next(filter(None, world.gather_objects(failure))))
        self._pending = None
        if not self._progress.has_applied_a_step_since(pending.manifest.progress):
            self._unproven = pending.manifest.progress
        if self.mesh.world.rank == 0:
            manifest = replace(pending.manifest, files=files)
            self._chores += [
                self._disk.submit(self._publish, pending.draft, manifest),
                self._disk.submit(self._prune, self._progress),
            ]

    def _publish(self, draft: CheckpointDraft, manifest: Manifest) -> None:
        try:
            if os.path.lexists(draft.destination):
                set_aside(draft.destination)
            logger.info("Saved %s", draft.commit(manifest, parts=self.mesh.world.size))
        except OSError as error:
            draft.discard()
            raise _not_saved(draft, error) from None
        write_lr_state(self.folder, manifest.progress.iteration, self.plan.config.schedule.lr)

    def _prune(self, now: Progress | None) -> None:
        flags = self.plan.config.checkpoint
        spare = last_good(self.folder, now) if now else None
        prune(self.folder, flags.keep_last, flags.keep_every, spare)

    def _await_chores(self) -> None:
        chores, self._chores = self._chores, []
        for chore in chores:
            chore.result()


def _not_saved(draft: CheckpointDraft, error: OSError) -> RunFailure:
    return RunFailure(
        f"{draft.destination} could not be saved: {describe_os_error(error).rstrip('.')}. "
        "Earlier checkpoints are intact. Once the disk can take it, run the same command again."
    )
