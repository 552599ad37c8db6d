"""One launch of a recipe: its stages in turn, on the same ranks."""

import functools
import gc
import logging
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

import torch

from megatron_lite.config.request import TrainRequest
from megatron_lite.engine.distributed import join
from megatron_lite.formats.checkpoint.store import checkpoint_folders
from megatron_lite.parallel.agreement import on_every_rank, on_first_rank
from megatron_lite.runtime.atomic import write_text
from megatron_lite.runtime.launch import Launch
from megatron_lite.training import run_folder
from megatron_lite.training.plan.recipe import first_to_run, plan_stages, record_stage, stage_of
from megatron_lite.training.run_files import FINISHED_FILE
from megatron_lite.training.stopping import StopConditions

logger = logging.getLogger(__name__)


def run_recipe(
    requests: Sequence[TrainRequest],
    launch: Launch,
    stop: StopConditions,
    run_stage: Callable[[TrainRequest], bool],  # says whether the stage was finished
) -> None:
    """A single rank has checked the stages already, before it imported torch."""
    minutes = max(request.config().parallel.distributed_timeout_minutes for request in requests)
    ranks = join(launch, timedelta(minutes=minutes))
    folder, is_first = Path(stage_of(requests[0]).folder), ranks.world.rank == 0
    if launch.world_size > 1:
        on_every_rank(ranks, lambda: is_first and bool(plan_stages(requests, launch.world_size)))

    def begin(request: TrainRequest) -> None:
        (folder / FINISHED_FILE).unlink(missing_ok=True)
        record_stage(request)

    with run_folder.claimed(folder, ranks), stop.noting_signals():
        # Asked again under the lock: the job before this one may have got further since.
        found = on_every_rank(ranks, lambda: first_to_run(requests) if is_first else 0)
        for index in range(ranks.world.from_first(found), len(requests)):
            request, name = requests[index], stage_of(requests[index]).name
            logger.info("Stage %s (%d of %d)", name, index + 1, len(requests))
            on_first_rank(ranks, functools.partial(begin, request))
            stop.config = request.config().exit
            if not run_stage(request):
                return
            if index + 1 < len(requests):
                step = max(checkpoint_folders(folder / name), default=0)
                if reason := stop.vote(step, ranks)[0]:
                    logger.info("Stopped after stage %s: %s.", name, reason)
                    return
                gc.collect()  # Frees the model.
                torch.compiler.reset()  # The next has other shapes, and recompiles are limited.
        on_first_rank(ranks, lambda: write_text(folder / FINISHED_FILE, ""))
