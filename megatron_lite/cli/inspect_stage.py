"""Which stage `inspect --step` and `inspect --examples` mean, where they are given a recipe."""

import logging
from dataclasses import replace
from pathlib import Path

from megatron_lite.config.options import flatten
from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.config.request import TrainRequest
from megatron_lite.formats.checkpoint.store import checkpoint_folders, stage_folders
from megatron_lite.runtime.errors import UserError
from megatron_lite.training.plan.prepare import RunPlan
from megatron_lite.training.plan.recipe import plan_stages

logger = logging.getLogger(__name__)


def request_at(argv: list[str], step: int | None) -> tuple[TrainRequest, RunPlan | None]:
    """Of the first stage with that step, or without one, with examples. A plan comes with a
    stage that has yet to take the step. A run without stages is left as it is.
    """
    requests = read_requests(argv, "inspect")
    request, given = requests[0], requests[0].given
    folder = request.stage.folder if request.stage else given.get("save") or given.get("load")
    stages = stage_folders(Path(folder)) if folder and not given.get("load_tag") else []
    past = [stage for stage in stages if step and step <= max(checkpoint_folders(stage))]
    if past or (stages and not request.stage):
        stage = past[0] if past else stages[-1]
        logger.info("Inspecting %s. For another stage, name its folder.", stage)
        kept = {} if request.stage else {name: given[name] for name in given.keys() - {"save"}}
        return replace(request, given=kept | {"load": str(stage)}, stage=None), None
    if not request.stage:
        return request, None
    for plan in plan_stages(requests, request.world_size or 1):
        if step <= plan.batches.total_iterations if step else plan.data and plan.data.examples:
            logger.info("Inspecting %s.", plan.config.checkpoint.save)
            return TrainRequest(flatten(plan.config), json=request.json), plan
    raise UserError(f"No stage that is left to run has {f'a step {step}' if step else 'examples'}.")
