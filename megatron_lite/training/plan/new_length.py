"""The refusal of a resume at another sequence length, with the recipe that does it."""

import textwrap
from typing import Any

import yaml

from megatron_lite.config.options import flatten, options_of, override
from megatron_lite.config.parsing.recipe import ORIGIN
from megatron_lite.config.parsing.stored import is_same_path
from megatron_lite.config.request import TrainRequest
from megatron_lite.config.sections.batch import LENGTHS
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.blend.resume import START_AFRESH, read_state
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.runtime.errors import UserError
from megatron_lite.training.plan.start import Start

_FURTHER_STEPS = 1000  # shown where the command does not say how many steps are left
_OF_THE_START = (*ORIGIN, "save", "finetune", "override_opt_param_scheduler", "vocab_size")


def refuse_new_length(request: TrainRequest, start: Start) -> None:
    state, source, new = start.progress.data, start.source, request.config().batch.seq_length
    if not (isinstance(source, Checkpoint) and state and state.get("kind") == "blend"):
        return
    old = state["seq_length"]
    if new in (0, old) or (start.stage and not start.is_own):
        return
    cause = (
        f"--seq-length is {new}, but the run's data order was made with {old}: samples would be "
        f"repeated and skipped. Pass --seq-length {old}."
    )
    if start.stage:
        raise UserError(f"{cause} A stage that has begun keeps its length: add another after it.")

    given = flatten(request.config())
    defaults = flatten(TrainConfig()) if request.stored else {}
    shared = {
        name: value
        for name, value in given.items()
        if name in request.given and value != defaults.get(name) and name not in LENGTHS
    }
    left = (given["train_iters"] or 0) - start.progress.iteration
    stage = {"name": f"length-{new}", "seq_length": shared.pop("seq_length")}
    stage["train_iters"] = left if left > 0 else _FURTHER_STEPS
    if shared.pop("step_batch_size_schedule", None):  # It cannot count across two lengths.
        stage["global_batch_size"] = source.config["global_batch_size"]
    save, model = given["save"], source.model_config
    if not save or is_same_path(save, source.path.parent):
        save = f"{source.path.parent.resolve()}-{new}"

    reach = model.max_position_embeddings or new
    if source.manifest.native and new > reach and not model.use_rotary_position_embeddings:
        way = (
            f"The model has {reach} learned positions, which cannot be stretched, so it cannot go "
            "on at that length. A recipe that plans it from the start trains a new one."
        )
        shared.pop("max_position_embeddings", None)
        main = {"name": "main", "seq_length": old, "train_iters": start.progress.iteration}
        if sizes := given["step_batch_size_schedule"]:
            main["step_batch_size_schedule"] = sizes
        recipe = {"save": save, **_without(shared, {*_OF_THE_START} - {"vocab_size"})}
        recipe["stages"] = [main, stage]
    else:
        way = "A recipe can go on at that length, with a schedule of the stage's own."
        if new > reach and (shared.get("max_position_embeddings") or new) < new:
            del shared["max_position_embeddings"]
        if _restarts_an_epoch(state, start.progress.consumed_samples, new):
            stage["accept_changed_data"] = True
            way += (
                " This run did not plan for it, so the files that it has read start a new epoch "
                "and may repeat text; with other files, leave out accept_changed_data."
            )
        if new > reach and model.rope_scaling_type != "none":
            way += " The model's RoPE is scaled, so the stage needs a larger rope_scaling_factor."
        # The weights bring the rest of the model's options.
        same = {n for n in options_of(ModelConfig) if override(model, **{n: given[n]}) == model}
        is_null = given["tokenizer_type"] == "NullTokenizer"  # which takes its size from the flag
        unsaid = {*_OF_THE_START, *same} - ({"vocab_size"} if is_null else set())
        recipe = {"load": str(source.path), "save": save, **_without(shared, unsaid)}
        recipe["stages"] = [stage]
    text = yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True, width=10**6)
    raise UserError(
        f"{cause} {START_AFRESH}\n{way} Save these lines as recipe.yaml, and pass only --config "
        f"recipe.yaml:\n{textwrap.indent(text.rstrip(), '  ')}"
    )


def _without(values: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def _restarts_an_epoch(state: dict[str, Any], consumed: int, length: int) -> bool:
    order = read_state(state)
    return any(order.windows(-1, key).block % length for key in order.counts(consumed))
