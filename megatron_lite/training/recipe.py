"""A recipe's stages: which are left to run, and the plan of each before the first one starts."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_lite.config.options import flatten, shown
from megatron_lite.config.parsing.recipe import ORIGIN, for_each_stage
from megatron_lite.config.request import Stage, TrainRequest
from megatron_lite.formats.checkpoint.format import Manifest, folder_name
from megatron_lite.formats.checkpoint.store import Checkpoint, checkpoint_folders, iteration_folders
from megatron_lite.formats.launches_file import UNFINISHED, rollbacks
from megatron_lite.formats.recipe_file import read_stages, write_stages
from megatron_lite.formats.source import SavedOptimizer
from megatron_lite.runtime.errors import Problems, listed
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.training.continuity import check_new_folder
from megatron_lite.training.inheritance import BRANCH_OPTIONS
from megatron_lite.training.prepare import RunPlan, prepare_run
from megatron_lite.training.start import FINISHED_FILE

logger = logging.getLogger(__name__)

# What a finished stage's weights depend on. The shared ones of _AHEAD speak of steps to come.
_AHEAD = {"train_range_to_skip", "exclude_documents"}
_SETTLED = {
    name
    for name in (*BRANCH_OPTIONS, *ORIGIN, "finetune", "no_load_optim")
    if not name.startswith("eval_")
} - {"micro_batch_size", "max_skipped_steps", "use_checkpoint_opt_param_scheduler", *_AHEAD}


class PlannedCheckpoint(Checkpoint):
    """The last checkpoint that a plan will write, without its tensors."""

    def __init__(self, plan: RunPlan) -> None:
        config, batches, start = plan.config, plan.batches, plan.start.progress
        samples, step = batches.total_samples, batches.total_iterations
        added = max(samples - start.consumed_samples, 0) * config.batch.seq_length
        progress = replace(
            start,
            iteration=step,
            consumed_samples=samples,
            consumed_tokens=start.consumed_tokens + added,
            data=plan.data.train.state(samples) if plan.data else {},
            fingerprints=plan.extensions.fingerprints,
            stage=start.stage and replace(start.stage, last_step=step),
        )
        optimizer = SavedOptimizer(config.optimizer.optimizer, {})
        manifest = Manifest(
            flatten(config),
            progress,
            optimizer=None if config.checkpoint.no_save_optim else optimizer,
            native=plan.backend.has_our_tensor_names,
            hub_details=plan.hub_details() if plan.data else plan.backend.hub_details(),
        )
        super().__init__(Path(config.checkpoint.save or "", folder_name(step)), manifest)
        self._tokenizer = plan.tokenizer

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer


def stage_of(request: TrainRequest) -> Stage:
    assert request.stage is not None
    return request.stage


def first_to_run(requests: Sequence[TrainRequest]) -> int:
    """The first stage that is not finished, or else the last, whose export may be asked for."""
    folder = Path(stage_of(requests[0]).folder)
    recorded = read_stages(folder)
    problems = Problems()
    if not recorded:
        check_new_folder(folder, problems)
    if iteration_folders(folder):
        problems.add(
            f"--save {folder} holds a run without stages. Give the recipe another folder; to go on "
            f"with that run, add `load: {folder}`."
        )
    # Once a later stage has a checkpoint, the folders of earlier ones may be deleted.
    begun = list(recorded)
    while begun and not checkpoint_folders(folder / begun[-1]):
        begun.pop()
    finished = len(begun) - (bool(begun) and not _is_finished(folder / begun[-1]))
    names = [stage_of(request).name for request in requests]
    if names[: len(begun)] != begun:
        problems.add(
            f"{folder} holds the stages {listed(begun)}, so the recipe must begin with those. "
            "Restore them, or choose another --save."
        )
    else:
        for request in requests[:finished]:
            _refuse_edits(request, recorded[stage_of(request).name], problems)
        for name in names[max(len(begun), 1) :]:
            if checkpoint_folders(folder / name):
                problems.add(f"{folder / name} holds no stage of this recipe. Move it away.")
    problems.raise_if_any()
    return min(finished, len(requests) - 1)


def _is_finished(folder: Path) -> bool:
    is_rolling_back = any(entry["outcome"] == UNFINISHED for entry in rollbacks(folder))
    return (folder / FINISHED_FILE).exists() and not is_rolling_back


def _refuse_edits(request: TrainRequest, recorded: dict[str, Any], problems: Problems) -> None:
    stage = stage_of(request)
    settled = (_SETTLED | (_AHEAD & stage.own)) - ({"load"} if not stage.is_first else set())
    if edits := [
        f"{name} {shown(recorded[name])} -> {shown(value)}"
        for name, value in flatten(request.config()).items()
        if name in settled and recorded.get(name, value) != value
    ]:
        problems.add(
            f"Stage {stage.name} is finished, but its options have changed: {listed(edits)}. Write "
            "the old values in that stage, or choose another --save, or take the run back into "
            f"the stage with `megatron-lite rollback {request.given['save']} --to STEP`."
        )


def plan_stages(requests: Sequence[TrainRequest], world_size: int) -> list[RunPlan]:
    """Of the stages that are left to run, or an error with the problems of them all."""
    left = {stage_of(request).name: request for request in requests[first_to_run(requests) :]}
    first = next(iter(left.values()))
    origin = {name: first.given[name] for name in (*ORIGIN, "finetune") if name in first.given}
    planned: list[Checkpoint] = []

    def plan(name: str) -> RunPlan:
        logger.info("Checking stage %s.", name)
        request = left[name]
        if request is not first and not planned:  # None before it could be planned.
            given = {k: v for k, v in request.given.items() if k not in ("load", "finetune")}
            request = replace(request, given=given | origin)
        made = prepare_run(request, world_size, planned=planned[-1] if planned else None)
        planned.append(PlannedCheckpoint(made))
        return made

    return for_each_stage(list(left), plan)


def record_stage(request: TrainRequest) -> None:
    """As it begins. What was recorded after it has no checkpoint, and may be gone."""
    stage = stage_of(request)
    folder, kept = Path(stage.folder), {}
    previous = None if stage.is_first else Path(request.given["load"]).name
    for name, options in read_stages(folder).items() if previous else ():
        kept[name] = options
        if name == previous:
            break
    write_stages(folder, kept | {stage.name: flatten(request.config())})
