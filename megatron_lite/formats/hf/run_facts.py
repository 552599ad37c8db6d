"""What a model card says of a run's past, from its record and not from its latest flags."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_lite.data.blend.exclusions import Exclusions
from megatron_lite.data.blend.resume import read_state
from megatron_lite.data.history import Outcome
from megatron_lite.formats.source import Progress, StageSpan
from megatron_lite.runtime.errors import listed

_MOST_CORPORA = 30
_STAGE_OPTIONS = ("seq_length", "global_batch_size", "lr", "lr_decay_style")


def counts(progress: Progress) -> dict[str, Any]:
    tokens: int | str = progress.consumed_tokens - progress.idle_tokens
    if tokens and (unrecorded := progress.history.unrecorded_steps(progress.iteration)):
        tokens = f"at most {tokens:,} (skips up to step {unrecorded:,} were not recorded)"
    excluded = Exclusions.from_state(progress.data).by_file
    return {
        "Steps": progress.iteration,
        "Steps without an update": progress.skipped_steps + progress.history.count(Outcome.SKIPPED),
        "Tokens": tokens,
        "Excluded documents": sum(map(len, excluded.values())),
    }


def averaged_shares(averaged: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    several = any(each["run"] > 1 for each in averaged)
    return {
        f"Step {each['step']:,}" + f" of run {each['run']}" * several: f"{each['share']:.2%}"
        for each in averaged
    }


def stages_of(progress: Progress, config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A recipe's stages up to a checkpoint, whose options are `config`. It holds no path."""
    span = progress.stage or StageSpan("before the recipe", 0, 0, 0)
    own = {
        "name": span.name,
        "steps": progress.iteration - span.steps_before,
        "tokens": progress.consumed_tokens - progress.idle_tokens - span.tokens_before,
        **{name: config.get(name) for name in _STAGE_OPTIONS},
    }
    if progress.data and progress.data.get("kind") == "blend":
        own["data"] = _shares(read_state(progress.data).phases[-1].shares)
    elif progress.data:
        own["data"] = "fine-tuning examples"
    return [*progress.earlier_stages, own]


def options(progress: Progress) -> dict[str, Any]:
    """Those that a resume can change, by their names in a run's config."""
    found = _curve(progress.schedule, progress, progress.iteration) if progress.schedule else {}
    if sizes := [stretch.size for stretch in progress.history.stretches]:
        least, most = min(sizes), max(sizes)
        found["global_batch_size"] = most if least == most else f"{least:,} to {most:,}"
    for step in sorted(progress.earlier_schedules, key=int):
        curve = _curve(progress.earlier_schedules[step], progress, int(step))
        found[f"earlier schedule, up to step {int(step):,}"] = [
            f"{name.replace('_', '-')} {value}" for name, value in curve.items() if value
        ]
    return found


def _curve(schedule: Mapping[str, Any], progress: Progress, last_step: int) -> dict[str, Any]:
    curve = {
        "lr": schedule.get("max_lr"),
        "min_lr": schedule.get("min_lr"),
        "lr_decay_style": schedule.get("lr_decay_style"),
        "lr_warmup_samples": round(schedule.get("lr_warmup_steps") or 0),
    }
    if closing := schedule.get("closing_samples"):
        curve["closing decay"] = f"{schedule['closing_shape']} over {round(closing):,} samples"
    last = progress.history.step(last_step)
    start = int(schedule.get("cooldown_start", 0))
    if schedule.get("cooldown_samples") and last and start < last.samples.stop:
        is_known = start >= progress.history.stretches[0].first_sample
        where = f"step {progress.history.step_of(start)[0]:,}" if is_known else f"sample {start:,}"
        curve["cooldown"] = (
            f"{schedule['cooldown_shape']} to {schedule['cooldown_lr']:g} from {where}, "
            f"over {round(schedule['cooldown_samples']):,} samples"
        )
    return curve


def mixes(progress: Progress) -> dict[str, str]:
    """The shares of the corpora in each stretch of one mix, and in all steps that trained."""
    history = progress.history
    if not progress.data or progress.data.get("kind") != "blend" or not history.stretches:
        return {}
    order = read_state(progress.data)
    phases = [at for at in order.phases if at.start < progress.consumed_samples]
    if phases[0].start < history.stretches[0].first_sample:
        return {}
    trained = [each.samples for each in history.stretches if not each.outcome.is_idle]
    stops = [*(phase.start for phase in phases[1:]), progress.consumed_samples]
    rows, overall = {}, dict[str, float]()
    for phase, stop in zip(phases, stops, strict=True):
        first, last = history.step_of(phase.start)[0], history.step_of(stop - 1)[0]
        rows[f"Steps {first:,} to {last:,}"] = _shares(phase.shares)
        count = sum(len(range(max(at.start, phase.start), min(at.stop, stop))) for at in trained)
        for corpus, share in phase.shares.items():
            overall[corpus] = overall.get(corpus, 0) + share * count * order.length_of(phase.start)
    if len(rows) > 1 and any(overall.values()):
        rows["All trained tokens"] = _shares(overall)
    return rows if len(overall) > 1 else {}


def _shares(weights: Mapping[str, float]) -> str:
    total = sum(weights.values())
    ranked = Counter(weights).most_common()
    return listed((f"{name} {weight / total:.2%}" for name, weight in ranked), _MOST_CORPORA)
