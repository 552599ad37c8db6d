"""Giving the engine its starting state. Each rank draws or reads only the slices that it holds."""

import functools

import numpy as np
import torch
from numpy.typing import NDArray

from megatron_lite.engine.engine import Engine
from megatron_lite.formats.checkpoint.format import DamagedCheckpoint
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.model.blocks.own_tensors import latest_initial_block
from megatron_lite.parallel.agreement import on_every_rank
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.errors import RunFailure
from megatron_lite.training.plan.prepare import RunPlan


class Misread(RunFailure):
    """Raised on all ranks, when what they read of a checkpoint is not what was saved."""


def load_state(engine: Engine, plan: RunPlan) -> None:
    state, mesh, source = engine.state, engine.mesh, plan.start.source
    optimizer_from = source if plan.start.with_optimizer else None
    if optimizer_from is not None:
        state.allocate_optimizer(optimizer_from)

    ours = source if isinstance(source, Checkpoint) else None

    def read_own_slices() -> NDArray[np.int64] | None:
        """The tally of what was read of our checkpoint, or None if that could not be read."""
        try:
            state.load_weights(functools.partial(plan.backend.starting_weight, plan.config))
            if optimizer_from is not None:
                state.load_optimizer(optimizer_from)
            return ours.tensors.tally() if ours else None
        except DamagedCheckpoint as error:
            if ours is None or error.path != ours.path:
                raise
            return None

    tally = on_every_rank(mesh, read_own_slices)
    latest_initial_block.cache_clear()
    if ours and not _was_read_right(ours, tally, mesh):
        raise Misread(
            f"The files of {ours.description} are intact, but the ranks read something else from "
            "them. Check the hosts and the file system, and run the command again."
        )
    state.shards.refresh_model()
    engine.restore_loss_scaler(plan.start.progress.loss_scaler)


def _was_read_right(source: Checkpoint, tally: NDArray[np.int64] | None, mesh: Mesh) -> bool:
    if mesh.total([tally is None], mesh.world) != [0]:
        return False
    if not source.manifest.has_index:  # Its files were verified before.
        return True
    total = mesh.world.sum_(torch.tensor(tally, device=mesh.device))
    return source.tensors.matches(total.cpu().numpy())
