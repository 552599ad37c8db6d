"""What the checkpoint that a run starts from has to say about the run's command line."""

import dataclasses
from typing import Any

from megatron_lite.config.megatron.flavor import FORCED_BY_CHECKPOINT, Reading
from megatron_lite.config.options import as_typed, convert_values, flag, options_of
from megatron_lite.config.parsing.stored import with_defaults
from megatron_lite.config.request import TrainRequest
from megatron_lite.config.sections.batch import BatchConfig
from megatron_lite.config.sections.data import TRAINING_SOURCES, DataConfig
from megatron_lite.config.sections.finetune import FinetuneConfig
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.sections.optimizer import OptimizerConfig
from megatron_lite.config.sections.parallel import PrecisionConfig
from megatron_lite.config.sections.schedule import ScheduleConfig
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.batch import SampleStream
from megatron_lite.data.blend.stream import Blend
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.megatron.source import MegatronSource
from megatron_lite.formats.source import ModelSource
from megatron_lite.runtime.errors import UserError, listed
from megatron_lite.training.plan.start import Start

# What a run computes. Its layout, saving and logging suit today's machine, and stay the file's.
BRANCH_OPTIONS = {
    name
    for section in (
        *(ModelConfig, TokenizerConfig, DataConfig, BatchConfig, FinetuneConfig),
        *(OptimizerConfig, ScheduleConfig, PrecisionConfig),
    )
    for name in options_of(section)
} - {"vocab_size", "data_cache_path", "accept_changed_data", "override_opt_param_scheduler"}


def under_start(request: TrainRequest, start: Start | None) -> TrainRequest:
    """The request as it reads beside this start. Its notices say what the start changed in it."""
    if start is None or (source := start.source) is None:
        return dataclasses.replace(request, notices=())
    if start.continues and not request.given.get("megatron_flavor"):
        request = dataclasses.replace(request, reading=_reading_of_run(request, source))
    given, notices = dict(request.given), []

    def take(reason: str, values: dict[str, Any]) -> None:
        values = convert_values(TrainConfig, values)
        changed = [as_typed(name, v) for name, v in values.items() if given.get(name, v) != v]
        if changed:
            notices.append(f"{reason} takes from {source.description}: {listed(changed)}.")
        given.update(values)

    if start.continues and isinstance(source, Checkpoint):
        saved, names = with_defaults(source.config), request.inherited & BRANCH_OPTIONS
        take("The branch", {name: value for name, value in saved.items() if name in names})
    if "use_checkpoint_args" in request.typed and request.reading.flavor:
        take("--use-checkpoint-args", _checkpoint_args(request, start))
    if "openai_gelu" in request.values:  # Megatron's default is for new weights.
        given.setdefault("openai_gelu", source.model_config.openai_gelu)
    typed = request.typed
    if _has_tokenizer_as_named(source, given):
        typed -= {"tokenizer_type"}
    return dataclasses.replace(request, given=given, typed=typed, notices=tuple(notices))


def check_inherited_mix(
    data: DataConfig, inherited: frozenset[str], start: Start, stream: SampleStream
) -> None:
    """A list of files may have been edited under its name since the branch's checkpoint."""
    sources = [name for name in TRAINING_SOURCES if getattr(data, name)]
    if start.is_own or not inherited.issuperset(sources) or not start.progress.data:
        return
    consumed = start.progress.consumed_samples
    if isinstance(stream, Blend) and consumed and stream.order.phases[-1].start == consumed:
        assert start.source is not None
        named = as_typed(sources[0], getattr(data, sources[0]))
        raise UserError(
            f"{named} gives another data mix today than {start.source.description} was trained "
            f"on. Restore it, or pass {flag(sources[0])} as a flag to branch with today's mix."
        )


def _reading_of_run(request: TrainRequest, source: ModelSource) -> Reading:
    """A run is read as it was when it began, so the same command gives the same values."""
    reading = request.reading
    if isinstance(source, Checkpoint) and "optimizer" in source.config:  # not a converted one
        flavor = source.config.get("megatron_flavor")
        if flavor != reading.flavor or reading.is_torn:
            return Reading(flavor, f"it goes on from {source.description}")
    elif isinstance(source, MegatronSource):
        # Flags with no sign may be written for us, so they never get the fork's default unasked.
        is_coupled = source.optimizer is not None and source.optimizer.name == "adam"
        if reading.is_torn or (not reading.flavor and (source.flavor == "nvidia" or is_coupled)):
            return Reading(source.flavor, f"it wrote {source.description}")
    return reading


def _checkpoint_args(request: TrainRequest, start: Start) -> dict[str, Any]:
    source, recorded = start.source, start.backend.recorded_flags()
    if source is None or recorded is None:
        return {}
    flavor = request.reading.flavor or ""
    values = {name: getattr(source.model_config, name) for name in FORCED_BY_CHECKPOINT[flavor]}
    if recorded.get("seq_length") and not request.given.get("seq_length"):
        values["seq_length"] = recorded["seq_length"]
    opt_outs = {f"{word}_use_tokenizer_model_from_checkpoint_args" for word in ("no", "disable")}
    if flavor == "nvidia" and not opt_outs & request.typed:
        names = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file")
        if isinstance(source, Checkpoint) and source.tokenizer():
            values |= {name: recorded.get(name) for name in names}
        elif isinstance(source, MegatronSource) and source.find_tokenizer():
            values |= dict.fromkeys(names)  # It finds its own again.
    return values


def _has_tokenizer_as_named(source: ModelSource, given: dict[str, Any]) -> bool:
    """Whether the weights were trained with the flags' tokenizer in our own meaning of them."""
    kind = given.get("tokenizer_type")
    if isinstance(source, MegatronSource):
        return kind == source.args.get("tokenizer_type") and not source.has_nvidias_tokenizer
    if not isinstance(source, Checkpoint):
        return False
    if kind == "NullTokenizer" and (stored := source.tokenizer()):
        return stored.eod_id == given.get("vocab_size")
    return kind == source.config.get("tokenizer_type")
