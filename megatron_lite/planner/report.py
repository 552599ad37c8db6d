"""The plan as facts, printed for people or as JSON."""

import itertools
import json
from typing import TYPE_CHECKING, Any

import psutil

from megatron_lite.config.options import as_typed, flatten, override
from megatron_lite.config.parsing.recipe import for_each_stage
from megatron_lite.config.pipeline_split import CHUNKS, chunk_count
from megatron_lite.config.train import TrainConfig
from megatron_lite.model.stage_costs import micro_batches
from megatron_lite.model.stages import stage_layers
from megatron_lite.monitoring.flops import GpuSpec, flops_per_token, gpu_named
from megatron_lite.monitoring.sinks.console import duration
from megatron_lite.planner.layouts import USABLE_SHARE, fitting_addition, fitting_layouts
from megatron_lite.planner.memory import checkpoint_gb, rank_memory
from megatron_lite.planner.speed import seconds_per_step, seconds_per_step_here
from megatron_lite.planner.workload import Workload, weight_bytes
from megatron_lite.runtime.errors import UserError, counted
from megatron_lite.runtime.table import format_table
from megatron_lite.training.plan.state_memory import GB, least_memory_gb

if TYPE_CHECKING:
    from megatron_lite.training.plan.prepare import RunPlan

FORMAT_VERSION = 1
REFERENCE_GPU = "h100"  # for a run that is too large for this machine and names no GPU
LAYOUTS_SHOWN = 8
_SIZE_COLUMNS = {
    "tensor": "tensor_model_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
    "chunks": CHUNKS,
    "context": "context_parallel_size",
    "expert": "expert_model_parallel_size",
}
_LENGTH_UNITS = {"iterations": "step", "samples": "sample", "tokens": "token"}


def describe_plan(plan: "RunPlan", *, as_json: bool, gpu_type: str | None) -> str:
    gpu = gpu_named(gpu_type) if gpu_type else None
    if gpu and plan.config.precision.bf16 and not gpu.has_bf16:
        raise UserError(f"A {gpu.name} cannot compute in bf16. Pass --fp16 or --auto-precision.")
    if gpu and plan.config.precision.fp8_format and not gpu.has_fp8:
        raise UserError(f"A {gpu.name} cannot compute in fp8. Leave out --fp8-format.")
    facts = _arithmetic(plan)
    if plan.backend.has_block_specs:
        facts |= _estimates(plan, gpu)
    else:
        config, counts, layout = plan.config, plan.backend.parameter_counts, plan.config.parallel
        width, shards = weight_bytes(config, gpu), plan.world_size // layout.model_size
        stages = range(layout.pipeline_model_parallel_size)
        least = max(least_memory_gb(config, shards, width, *counts(config, n)) for n in stages)
        trained = counts(config)[1]
        facts |= {"trained_parameters": trained, "least_memory_per_rank_gb": least}
    if as_json:
        return json.dumps(facts)
    return "\n".join(_lines(facts, plan.config))


def describe_stages(plans: "list[RunPlan]", *, as_json: bool, gpu_type: str | None) -> str:
    by_name = {plan.start.stage.name: plan for plan in plans if plan.start.stage}
    texts = for_each_stage(
        list(by_name), lambda name: describe_plan(by_name[name], as_json=as_json, gpu_type=gpu_type)
    )
    named = zip(by_name, texts, strict=True)
    if as_json:
        stages = [{"name": name, **json.loads(text)} for name, text in named]
        return json.dumps({"format_version": FORMAT_VERSION, "stages": stages})
    return "\n\n".join(f"{'Stage':12}{name}\n{text}" for name, text in named)


def _arithmetic(plan: "RunPlan") -> dict[str, Any]:
    config, batches, start = plan.config, plan.batches, plan.start.progress
    layout, batch = config.parallel, config.batch
    to_read = range(start.consumed_samples, max(start.consumed_samples, batches.total_samples))
    return {
        "format_version": FORMAT_VERSION,
        "parameters": plan.backend.parameter_counts(config)[0],
        "world_size": plan.world_size,
        "data_parallel_size": layout.data_parallel_size(plan.world_size),
        "tensor_model_parallel_size": layout.tensor_model_parallel_size,
        "pipeline_model_parallel_size": layout.pipeline_model_parallel_size,
        "context_parallel_size": layout.context_parallel_size,
        "expert_model_parallel_size": layout.expert_model_parallel_size,
        "sequence_parallel": layout.sequence_parallel,
        CHUNKS: chunk_count(config),
        "zero_stage": layout.zero_stage,
        "micro_batch_size": batch.micro_batch_size,
        "gradient_accumulation_steps": micro_batches(config, plan.world_size),
        "global_batch_size": batch.global_batch_size,
        "tokens_per_step": batch.global_batch_size * batch.seq_length,
        "start_iteration": start.iteration,
        "iterations": batches.total_iterations - start.origin[0],
        "samples": batches.own_samples,
        "tokens": batches.own_samples * batch.seq_length,
        "data": plan.data.train.summary(to_read) if plan.data else None,
    }


def _estimates(plan: "RunPlan", gpu: GpuSpec | None) -> dict[str, Any]:
    config, world_size = plan.config, plan.world_size
    timed_on = gpu or gpu_named(REFERENCE_GPU)
    on_gpu, here = (
        Workload.of(override(config, compile=plan.wants_compiling(not device)), world_size, device)
        for device in (timed_on, gpu)
    )
    memory = rank_memory(here)
    if gpu is None and memory.total_gb * world_size * GB < psutil.virtual_memory().total:
        time_device, seconds = "cpu", seconds_per_step_here(config)
    else:
        time_device, seconds = timed_on.name, seconds_per_step(on_gpu, timed_on)
    samples_left = max(plan.batches.total_samples - plan.start.progress.consumed_samples, 0)
    full_steps = samples_left / config.batch.global_batch_size
    facts: dict[str, Any] = {
        "flops_per_token": flops_per_token(config),
        "layers_by_stage": [len(stage) for stage in stage_layers(config)],
        "checkpoint_gb": checkpoint_gb(config),
        "device": gpu.name if gpu else "cpu",
        "memory_per_rank_gb": memory.total_gb,
        "memory_parts_gb": memory.parts_gb,
        "offloaded_per_rank_gb": memory.host_gb,
        "gpu_memory_per_rank_gb": rank_memory(on_gpu).total_gb,
        "time_device": time_device,
        "seconds_per_step": seconds,
        "seconds": seconds * full_steps,
    }
    if gpu:
        facts["usable_gb"] = USABLE_SHARE * gpu.memory_gb
        facts["fits"] = memory.total_gb <= USABLE_SHARE * gpu.memory_gb
        facts["flags_to_fit"] = None
        if not facts["fits"] and (fitting := fitting_addition(on_gpu.config, world_size, gpu)):
            given = flatten(config)
            added = (as_typed(name, v) for name, v in fitting.options.items() if v != given[name])
            facts |= {"flags_to_fit": " ".join(added), "fitted_memory_gb": fitting.memory_gb}
            facts["fitted_seconds"] = fitting.seconds_per_step * full_steps
        facts["layouts"] = [
            found.options
            | {
                "memory_per_rank_gb": found.memory_gb,
                "seconds": found.seconds_per_step * full_steps,
            }
            for found in fitting_layouts(on_gpu.config, world_size, gpu)
        ]
    return facts


def _lines(facts: dict[str, Any], config: TrainConfig) -> list[str]:
    rows = {
        "Parameters": _parameters(facts, config),
        "Ranks": _ranks(facts, config),
        "Batch": (
            "{global_batch_size:,} samples = {micro_batch_size} in a micro-batch x "
            "{gradient_accumulation_steps:,} accumulated x {data_parallel_size:,} data-parallel; "
            "{tokens_per_step:,} tokens".format(**facts)
        ),
        "Length": ", ".join(counted(facts[key], unit) for key, unit in _LENGTH_UNITS.items()),
    }
    if config.batch.rampup_batch_size:
        first, _, samples = config.batch.rampup_batch_size
        rows["Batch"] += f"\nramping up from {first} over the first {samples:,} samples"
    if config.batch.size_schedule:
        sizes = (f"{size:,} from sample {start:,}" for start, size in config.batch.size_schedule)
        rows["Batch"] += f"\nscheduled: {'; '.join(sizes)}"
    if facts["start_iteration"]:
        rows["Length"] += f"; goes on after step {facts['start_iteration']:,}"
    rows["Data"] = facts["data"] or "none given, so none checked"
    if "seconds" in facts:
        rows |= {"Checkpoint": _size(facts["checkpoint_gb"]), **_estimate_rows(facts)}
    else:
        rows["Memory"] = (
            f"{_size(facts['least_memory_per_rank_gb'])} a device for weights, gradients and "
            "optimizer state\nactivations and time are not estimated for a transformers model"
        )
    lines = [f"{label:12}" + text.replace("\n", "\n" + " " * 12) for label, text in rows.items()]
    if "layouts" in facts:
        lines += ["", *_layout_lines(facts, config)]
    if "seconds" in facts:
        hint = "" if "layouts" in facts else " --gpu-type TYPE lists the layouts that fit."
        lines += ["", f"Memory and time are estimates, not measurements.{hint}"]
    return lines


def _parameters(facts: dict[str, Any], config: TrainConfig) -> str:
    model = config.model
    if "trained_parameters" in facts:
        return "{parameters:,}, of which {trained_parameters:,} are trained".format(**facts)
    return (
        f"{facts['parameters']:,}: {counted(model.num_layers, 'layer')} of width "
        f"{model.hidden_size:,}, vocabulary {model.vocab_size:,}"
        + f", and {counted(model.mtp_num_layers, 'layer')} for multi-token prediction"
        * bool(model.mtp_num_layers)
    )


def _ranks(facts: dict[str, Any], config: TrainConfig) -> str:
    layout, chunks = config.parallel, facts[CHUNKS]
    context, experts = layout.context_parallel_size, layout.expert_model_parallel_size
    text = (
        "{world_size:,} = {data_parallel_size:,} data x {tensor_model_parallel_size} tensor x "
        "{pipeline_model_parallel_size} pipeline".format(**facts)
        + f" x {context} context" * (context > 1)
        + f", ZeRO-{layout.zero_stage}"
        + ", sequence parallelism" * layout.sequence_parallel
        + ", fp8" * bool(config.precision.fp8_format)
        + f", experts divided among {experts} ranks" * (experts > 1)
    )
    if layout.pipeline_model_parallel_size > 1:
        text += f"\n{chunks} chunks on each pipeline rank" * (chunks > 1)
        runs = (
            (count, len([*same])) for count, same in itertools.groupby(facts["layers_by_stage"])
        )
        stages = (f"{count} (x{n})" if n > 4 else " ".join([str(count)] * n) for count, n in runs)
        text += f"; layers by stage {' '.join(stages)}"
    return text


def _estimate_rows(facts: dict[str, Any]) -> dict[str, str]:
    memory = f"{_size(facts['memory_per_rank_gb'])} a rank"
    if "fits" in facts:
        verdict = "fits" if facts["fits"] else "DOES NOT FIT"
        memory += f": {verdict} in the {_size(facts['usable_gb'])} usable on {facts['device']}"
    else:
        memory = (
            f"{_size(facts['gpu_memory_per_rank_gb'])} a rank on a GPU; {memory} on a CPU, where:"
        )
    parts = ", ".join(
        f"{name} {_size(size)}" for name, size in facts["memory_parts_gb"].items() if size
    )
    if facts["offloaded_per_rank_gb"]:
        parts += f"; {_size(facts['offloaded_per_rank_gb'])} more in host memory"
    if facts.get("flags_to_fit"):
        cost = f"{_size(facts['fitted_memory_gb'])} a rank and {duration(facts['fitted_seconds'])}"
        parts += f"\nTo make it fit, add {facts['flags_to_fit']} ({cost}, for the same result)."
    device = f"{facts['world_size']:,} x {facts['time_device']}"
    where = "this machine's CPU" if facts["time_device"] == "cpu" else device
    step = float(f"{facts['seconds_per_step']:.3g}")
    time = f"{duration(facts['seconds'])} on {where}, {step:,g} s a step"
    return {"Memory": f"{memory}\n{parts}", "Time": time}


def _layout_lines(facts: dict[str, Any], config: TrainConfig) -> list[str]:
    layouts, gpus = facts["layouts"], f"{facts['world_size']:,} x {facts['device']}"
    if not layouts:
        return [f"No layout fits on {gpus}. Raise --world-size, or lower --seq-length."]
    shown = layouts[:LAYOUTS_SHOWN]
    sizes = {
        title: name
        for title, name in _SIZE_COLUMNS.items()
        if title in ("tensor", "pipeline") or any((layout[name] or 1) > 1 for layout in shown)
    }
    rows = [
        (
            *(layout[name] or 1 for name in sizes.values()),
            layout["zero_stage"],
            _offloaded(layout),
            layout["recompute_granularity"] or "-",
            layout["micro_batch_size"],
            _size(layout["memory_per_rank_gb"]),
            duration(layout["seconds"]),
        )
        for layout in shown
    ]
    header = (*sizes, "ZeRO", "offload", "recompute", "micro-batch", "memory", "time")
    given, defaults = flatten(config), flatten(TrainConfig())
    # What a preset turned on must be turned off in so many words.
    best = [
        as_typed(name, value)
        for name, value in layouts[0].items()
        if name in given and not value == given[name] == defaults[name]
    ]
    return [
        f"Layouts that fit on {gpus}, best first ({len(rows)} of {len(layouts)}):",
        format_table(header, rows),
        f"In place of your layout flags, the first is: {' '.join(best)}",
    ]


def _offloaded(layout: dict[str, Any]) -> str:
    if layout["offload_param"]:
        return "all"
    return "optimizer" if layout["offload_optimizer"] else "-"


def _size(gb: float) -> str:
    if gb >= 1:
        return f"{gb:,.1f} GB"
    return f"{gb * 2**10:.0f} MB" if gb >= 2**-10 else f"{gb * 2**20:.0f} KB"
