"""A recipe's stages: which are left to run, and the plan of each before the first one starts."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
from megatron_lite.training.plan.continuity import check_new_folder
from megatron_lite.training.plan.inheritance import BRANCH_OPTIONS
from megatron_lite.training.plan.prepare import RunPlan, prepare_run
from megatron_lite.training.plan.stages import WITH_WEIGHTS
from megatron_lite.training.run_files import FINISHED_FILE

logger = logging.getLogger(__name__)

_AFRESH = ("finetune", "no_load_optim")
# Where they are shared, these speak of steps to come, and not of a finished stage.
_OF_LATER_STEPS = {"train_range_to_skip", "exclude_documents"}
_FIXED_ONCE_FINISHED = {
    name for name in (*BRANCH_OPTIONS, *ORIGIN, *_AFRESH) if not name.startswith("eval_")
} - {
    "micro_batch_size",
    "max_skipped_steps",
    "use_checkpoint_opt_param_scheduler",
    *_OF_LATER_STEPS,
}


class PlannedCheckpoint(Checkpoint):
    """The last checkpoint that a plan will write, without its tensors."""

    def __init__(self, plan: RunPlan) -> None:
        config, batches, start = plan.config, plan.batches, plan.start.progress
        samples, step = batches.total_samples, max(batches.total_iterations, start.iteration)
        added = (samples - start.consumed_samples) * config.batch.seq_length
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
    stage, folder = stage_of(request), request.given["save"]
    settled = _FIXED_ONCE_FINISHED | (_OF_LATER_STEPS & stage.own)
    if not stage.is_first or (stage.may_change and not request.given.get("load")):
        settled -= {"load"}  # It is the stage before, or the flag that named it names the recipe.
    if edits := [
        f"{name} {shown(recorded[name])} -> {shown(value)}"
        for name, value in flatten(request.config()).items()
        if name in settled and recorded.get(name, value) != value
    ]:
        problems.add(
            f"Stage {stage.name} is finished, but its options have changed: {listed(edits)}. Write "
            "the old values in that stage, or choose another --save. To change the stage from one "
            f"of its checkpoints on, also its last, run `megatron-lite rollback {folder} --to "
            "STEP`, which sets later stages aside."
        )


def plan_stages(requests: Sequence[TrainRequest], world_size: int) -> list[RunPlan]:
    """Of the stages that are left to run, or an error with the problems of them all."""
    left = {stage_of(request).name: request for request in requests[first_to_run(requests) :]}
    first = next(iter(left.values()))
    origin = {name: first.given[name] for name in ORIGIN if name in first.given}
    planned: list[Checkpoint] = []
    afresh: dict[str, bool] = {}  # of the stages that could not be planned since the last that was

    def plan(name: str) -> RunPlan:
        logger.info("Checking stage %s.", name)
        request = left[name]
        afresh.update({key: True for key in _AFRESH if request.given.get(key)})
        given = request.given | afresh
        if request is not first and not planned:  # It starts as the first would have.
            has_weights = origin.get("load") or origin.get("hf_model")
            given |= {"load": None} | origin | ({} if has_weights else {"finetune": False})
        with _with_recipe_advice(request):
            previous = planned[-1] if planned else None
            made = prepare_run(replace(request, given=given), world_size, planned=previous)
        planned.append(PlannedCheckpoint(made))
        afresh.clear()
        return made

    return for_each_stage(list(left), plan)


@contextmanager
def _with_recipe_advice(request: TrainRequest) -> Iterator[None]:
    """A run's errors advise flags, and some of those would reach only a recipe's first stage."""
    found, problems = Problems(), Problems()
    with found.collect():
        yield
    has_begun = bool(checkpoint_folders(Path(request.given["save"])))
    place = "a new stage after it" if has_begun else "this stage"
    for message in found.messages:
        names = [name.replace("-", "_") for name in re.findall(r"--([a-z][\w-]*)", message)]
        keys = [
            f"`{name}: true`" if name in _AFRESH else name
            for name in dict.fromkeys(names)
            if name in _AFRESH or (name in WITH_WEIGHTS and not has_begun)
        ]
        if keys and (has_begun or not stage_of(request).is_first):
            message = re.sub(r"(--finetune) (and|with) (another|a new) --save", r"\1", message)
            message += f" In a recipe, set {listed(keys)} in {place}, and not as a flag."
        problems.add(message)
    problems.raise_if_any()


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
