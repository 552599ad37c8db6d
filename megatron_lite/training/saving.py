"""Saving while training goes on.

Training waits only while tensors are gathered and copied to the host. Each rank then writes its
share of the files on a thread, and the checkpoint gets its name once all of them are on disk.
"""

import logging
import math
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from torch import Tensor

from megatron_lite.checkpoint.format import Manifest, plan_files
from megatron_lite.checkpoint.housekeeping import prune
from megatron_lite.checkpoint.source import Progress
from megatron_lite.checkpoint.writer import CheckpointDraft, Files
from megatron_lite.config.options import flatten
from megatron_lite.engine.engine import Engine
from megatron_lite.parallel.agreement import on_every_rank
from megatron_lite.runtime.errors import RunFailure
from megatron_lite.runtime.tracer import PerformanceTracer
from megatron_lite.training.prepare import RunPlan
from megatron_lite.training.run_folder import write_lr_state

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Pending:
    draft: CheckpointDraft
    manifest: Manifest  # with this stage's tensors only
    writes: list[Future[Files]]


class Saver:
    """All ranks call each method at the same step."""

    def __init__(self, folder: Path, plan: RunPlan, engine: Engine, tracer: PerformanceTracer):
        self.folder, self.plan, self.tracer = folder, plan, tracer
        self.state, self.mesh = engine.state, engine.mesh
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: _Pending | None = None
        self._commit: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._disk.shutdown(cancel_futures=True)
        # Only the rank that commits knows whether the draft is being renamed this moment.
        if self._pending is not None and self.mesh.world.rank == 0:
            self._pending.draft.discard()

    def save(self, progress: Progress) -> None:
        self.wait()
        config, mesh = self.plan.config, self.mesh
        optimizer = None if config.checkpoint.no_save_optim else self.state.describe_optimizer()
        manifest = Manifest(
            config=flatten(config),
            progress=progress,
            shapes=self.state.shapes(),
            optimizer=optimizer,
            native=self.plan.base is None,
            hub_details=self.plan.hub_details(),
        )
        draft = mesh.world.from_first(CheckpointDraft.begin(self.folder, progress.iteration))
        self._pending = _Pending(draft, manifest, [])
        if mesh.world.rank == 0:
            self._pending.writes.append(
                self._disk.submit(draft.write_tokenizer, self.plan.tokenizer)
            )

        loads = [0] * (mesh.data.size * mesh.tensor.size)  # elements, by rank within the stage
        own_place = mesh.data.rank * mesh.tensor.size + mesh.tensor.rank
        files = plan_files(manifest.shapes, optimizer.tensor_keys if optimizer else {})
        for (file, key), names in files.items():
            writer = loads.index(min(loads))
            loads[writer] += sum(math.prod(manifest.shapes[name]) for name in names)
            tensors = {}
            for name in names:
                whole = self.state.whole(name, key)
                if writer == own_place:
                    tensors[name] = whole.cpu()
            if tensors:
                self._pending.writes.append(self._disk.submit(self._write, draft, file, tensors))
        self.state.release()

    def poll(self) -> None:
        """Name the checkpoint if every rank has written its files."""
        if self._commit is not None and self._commit.done():
            self._await_commit()
        if self._pending is not None:
            unwritten = sum(not write.done() for write in self._pending.writes)
            if self.mesh.total([unwritten], self.mesh.world) == [0]:
                self._collect(self._pending)

    def wait(self) -> None:
        """A slow disk under one rank must not time out the ranks that have little to write."""
        if (pending := self._pending) is not None:
            on_every_rank(self.mesh, lambda: futures.wait(pending.writes))
            self._collect(pending)
        on_every_rank(self.mesh, self._await_commit)

    def _write(self, draft: CheckpointDraft, file: str, tensors: dict[str, Tensor]) -> Files:
        with self.tracer.span("checkpoint write"):
            return draft.write_tensors(file, tensors)

    def _collect(self, pending: _Pending) -> None:
        files: Files = {}
        failure = None
        for write in pending.writes:
            try:
                files |= write.result()
            except OSError as error:
                failure = failure or error
        share = replace(pending.manifest, files=files, config={}, progress=Progress())
        shares = self.mesh.world.gather_objects((share, failure))
        for _, failure in shares:
            if failure is not None:
                raise _not_saved(pending.draft, failure)
        self._pending = None
        if self.mesh.world.rank == 0:
            manifest = _merged(pending.manifest, [share for share, _ in shares])
            self._commit = self._disk.submit(self._publish, pending.draft, manifest)

    def _publish(self, draft: CheckpointDraft, manifest: Manifest) -> None:
        flags = self.plan.config.checkpoint
        try:
            logger.info("Saved %s", draft.commit(manifest))
        except OSError as error:
            draft.discard()
            raise _not_saved(draft, error) from None
        write_lr_state(self.folder, manifest.progress.iteration, self.plan.config.schedule.lr)
        if flags.keep_last:
            prune(self.folder, flags.keep_last, flags.keep_every)

    def _await_commit(self) -> None:
        commit, self._commit = self._commit, None
        if commit is not None:
            commit.result()


def _merged(own: Manifest, shares: list[Manifest]) -> Manifest:
    shapes: dict[str, list[int]] = {}
    files: Files = {}
    keys: dict[str, list[str]] = {}
    scalars: dict[str, float] = {}
    for share in shares:
        shapes |= share.shapes
        files |= share.files
        if share.optimizer is not None:
            keys |= share.optimizer.tensor_keys
            scalars |= share.optimizer.scalars
    optimizer = own.optimizer and replace(own.optimizer, tensor_keys=keys, scalars=scalars)
    return replace(own, shapes=shapes, files=dict(sorted(files.items())), optimizer=optimizer)


def _not_saved(draft: CheckpointDraft, error: OSError) -> RunFailure:
    return RunFailure(
        f"{draft.destination} could not be saved: {error}. Earlier checkpoints are intact. "
        "Free some space or mend the disk, then run the same command again."
    )
