"""What a dry run can still say when the hub, which holds its model, is out of reach."""

import json

from megatron_lite.chat.catalog import find_source
from megatron_lite.config.checks import ModelRules, resolve
from megatron_lite.config.layout import SPLIT_OPTIONS
from megatron_lite.config.options import override
from megatron_lite.config.pipeline_split import STAGE_OPTIONS
from megatron_lite.config.sections.parallel import ParallelConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.corpus.sources import find_sources
from megatron_lite.evaluation.multiple_choice import read_tasks
from megatron_lite.formats.hf.files import is_hub_id


def unchecked_plan(config: TrainConfig, world_size: int, as_json: bool) -> str | None:
    """None if the model can be read, or if the hub answers that there is no such model."""
    model = config.checkpoint.hf_model
    if not model or config.checkpoint.load or not is_hub_id(model) or not _out_of_reach(model):
        return None
    # Whether the model can be split is unknown, so only the data-parallel arithmetic is checked.
    layout = config.parallel
    sizes = {name: getattr(ParallelConfig, name) for name in (*SPLIT_OPTIONS, *STAGE_OPTIONS)}
    replicas = max(1, layout.data_parallel_size(world_size))
    batch = resolve(override(config, **sizes), replicas, ModelRules()).batch
    names = [*config.data.train_data, *config.data.valid_data]
    find_sources([find_source(name).location for name in dict.fromkeys(names)])
    read_tasks(batch.eval_tasks)
    unchecked = (
        f"The hub is out of reach and {model} is not in the local cache, so these were NOT "
        "checked: its name, its size and context, the layout's fit to it, memory, time, and the "
        f"data's rows. Run `hf download {model}` where there is a network, then try again."
    )
    if as_json:
        facts = {"world_size": world_size, "global_batch_size": batch.global_batch_size}
        return json.dumps({"parameters": None, **facts, "unchecked": unchecked})
    return (
        f"The flags agree for a world size of {world_size}, with {batch.global_batch_size:,} "
        f"rows of {batch.seq_length:,} tokens a step.\n{unchecked}"
    )


def _out_of_reach(model: str) -> bool:
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download(model, "config.json")
    except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        return isinstance(error, errors.LocalEntryNotFoundError)
    return False
