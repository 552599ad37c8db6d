"""The parts of scripts/gpu_check.sh. Each job is a process of its own, so a crash ends only it."""

import json
import os
import statistics
import sys
import sysconfig
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import runs
from step_profile import own_seconds
from turns import Job, training_job

from megatron_lite.config.options import override
from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.config.train import TrainConfig
from megatron_lite.monitoring.flops import flops_per_token, gpu_named, gpu_of_device
from megatron_lite.planner import workload
from megatron_lite.planner.layouts import USABLE_SHARE
from megatron_lite.planner.memory import GB, rank_memory
from megatron_lite.runtime.errors import UserError
from megatron_lite.training.plan.prepare import prepare_run

WARM_UP_STEPS, TIMED_STEPS = 2, 4
STEPS = WARM_UP_STEPS + TIMED_STEPS
KERNELS_SHOWN = 20
TOLERANCE = 0.02  # of a run in 16 bits, against fp32 or another layout
FP8_TOLERANCE = 0.1  # Its first gradient is rounded to two or three bits.
PACKED = {"reset_attention_mask": True, "reset_position_ids": True}
TIED = {"untie_embeddings_and_output_weights": False}  # so that two stages share a weight
LAYOUTS = {
    "ZeRO-1": {},
    "ZeRO-2": {"zero_stage": 2},
    "ZeRO-3": {"zero_stage": 3},
    "tensor 2": {"tensor_model_parallel_size": 2},
    "pipeline 2": {"pipeline_model_parallel_size": 2},
}
EXPERT_LAYOUTS = {"ZeRO-1": {}, "expert 2": {"expert_model_parallel_size": 2}}
OLMOE = {"num_experts": 64, "moe_router_topk": 8, "moe_ffn_hidden_size": 1024, "num_layers": 4}
OLMOE |= {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.01}
Result = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    model: str  # in runs.SIZES
    seq_length: int
    micro_batch_size: int
    accumulation: int
    compile: bool = True
    changes: dict[str, Any] = field(default_factory=dict)  # to the model


WORKLOADS = {
    "llama-1b": Workload("1b", 2048, 8, 8),
    "llama3-8b": Workload("llama3-8b", 8192, 1, 8),
    "loss-curve": Workload("56m", 512, 16, 1),
    "layouts": Workload("1b", 2048, 2, 8),
    "experts": Workload("1b", 4096, 4, 8, changes=OLMOE),
}
# Compiling is most of a rehearsal's time, so only the first model's parts do it.
REHEARSED = {name: Workload("tiny", 64, 2, 2, name == "llama-1b") for name in WORKLOADS}
REHEARSED["experts"].changes.update(OLMOE, moe_ffn_hidden_size=8, num_layers=2)


@dataclass(frozen=True)
class Machine:
    name: str
    devices: int
    memory_gb: float
    only_first_device: dict[str, str]  # With more in sight, Trainer would use DataParallel.
    has_fp8: bool = True  # A CPU emulates it.

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def precision(self) -> dict[str, Any]:
        """A GPU without bf16 gets fp16, where a scale that is still settling would skip steps."""
        return {"bf16": True} if self.is_cpu else {"auto_precision": True, "loss_scale": 128}


def find_machine(rehearse: bool) -> Machine:
    if rehearse:
        os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
        return Machine("cpu", 2, psutil.virtual_memory().total / GB, {})
    import torch

    from megatron_lite.model.kernels.nvidia import multiplies_in_fp8

    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        raise UserError(
            "PyTorch sees no GPU. Check the driver, and that this is a GPU build of torch. To try "
            "the check on a CPU, pass --rehearse."
        )
    module = torch.get_device_module(device)
    facts = module.get_device_properties(0)
    variable = "ZE_AFFINITY_MASK" if device.type == "xpu" else "CUDA_VISIBLE_DEVICES"
    first = {variable: os.environ.get(variable, "0").split(",")[0]}
    return Machine(
        facts.name, module.device_count(), facts.total_memory / GB, first, multiplies_in_fp8(device)
    )


@dataclass
class Check:
    machine: Machine
    folder: Path
    deadline: float = 0.0  # of the part that runs
    results: dict[str, Result] = field(default_factory=dict)
    logs: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # of the plain runs

    def workload(self, name: str) -> Workload:
        return (REHEARSED if self.machine.is_cpu else WORKLOADS)[name]

    def arguments(self, name: str, ranks: int = 1, **options: Any) -> list[str]:
        work = self.workload(name)
        job = {
            "seq_length": work.seq_length,
            "micro_batch_size": work.micro_batch_size,
            "global_batch_size": work.micro_batch_size * work.accumulation * ranks,
            "train_iters": 10**4,  # The job is ended before that, and so writes no checkpoint.
            **self.machine.precision,
            "compile": work.compile,
        }
        return runs.timed_llama(self.folder, work.model, **job | work.changes | options)

    @contextmanager
    def started(self, job: Job) -> Iterator[Callable[[int | None], list[dict[str, Any]]]]:
        """A function that waits until the job has logged so many lines, or has ended."""
        environment = self.machine.only_first_device if job.ranks == 1 else {}

        def wait(count: int | None) -> list[dict[str, Any]]:
            while True:
                has_ended = all(process.poll() is not None for process in ranks.processes)
                if count is not None and len(job.lines()) >= count:
                    return job.lines()[:count]
                ranks.exit_if_failed()
                if has_ended:
                    return (
                        [{"output": ranks.output()}] if count is None else sys.exit(ranks.output())
                    )
                if time.monotonic() > self.deadline:
                    raise TimeoutError(ranks.output())
                time.sleep(0.2)

        with runs.Ranks(job.command, job.ranks, environment) as ranks:
            yield wait

    def lines(self, job: Job, count: int) -> list[dict[str, Any]]:
        with self.started(job) as wait:
            return wait(count)


def planned(arguments: Sequence[str]) -> TrainConfig:
    return prepare_run(read_requests(arguments)[0], 1).config


def speed_of(
    check: Check, config: TrainConfig, lines: list[dict[str, Any]], ranks: int = 1
) -> Result:
    seconds = [line["seconds_per_step"] for line in lines[WARM_UP_STEPS:]]
    rate = config.batch.global_batch_size * config.batch.seq_length / statistics.median(seconds)
    gpu, flops = gpu_of_device(check.machine.name), flops_per_token(config) or 0
    return {
        "layers": config.model.num_layers,
        "tokens_per_second": rate,
        "mfu": gpu and rate * flops / (ranks * gpu.tflops_16 * 1e12),
        "peak_memory_gb": lines[-1]["peak_memory_gb"],
        "seconds_by_step": seconds,
    }


def layers_that_fit(check: Check, name: str) -> int:
    """As many as an earlier part ran with, or else as the planner expects."""
    if layers := check.results.get(name, {}).get("layers"):
        return layers
    config = planned(check.arguments(name))
    gpu = gpu_of_device(check.machine.name) or gpu_named("h100")
    for layers in range(config.model.num_layers, 1, -1):
        memory = rank_memory(workload.Workload.of(override(config, num_layers=layers), 1, gpu))
        if memory.total_gb <= USABLE_SHARE * check.machine.memory_gb:
            return layers
    return 1


def ours(
    check: Check, name: str, *, packed: bool = False, fp8: bool = False, profiled: bool = False
) -> Result:
    variant = (PACKED if packed else {}) | ({"fp8_format": "hybrid"} if fp8 else {})
    layers = layers_that_fit(check, name)
    while True:
        run = check.folder / f"{name}-{layers}-{packed}-{fp8}"
        arguments = check.arguments(name, num_layers=layers, **variant)
        extra = ["--trace-dir", check.folder, "--profile-steps", *[str(STEPS + 1)] * 2]
        try:
            with check.started(training_job(arguments + extra * profiled, run)) as wait:
                lines = wait(STEPS)
                result = speed_of(check, planned(arguments), lines)
                with suppress(SystemExit, TimeoutError):  # The part `kernels` says so.
                    wait(STEPS + 2 * profiled)
            break
        except SystemExit as failure:
            if "out of memory" not in str(failure) or layers == 1:
                raise
            layers = layers * 4 // 5
    if variant and check.results.get(name, {}).get("layers") == layers:
        ratio = result["tokens_per_second"] / check.results[name]["tokens_per_second"]
        result["speed_against_16_bits" if fp8 else "speed_against_unpacked"] = ratio
        if fp8:
            result |= agreement(lines, check.logs[name], FP8_TOLERANCE)
    if not variant:
        check.logs[name] = lines
    return result


def in_fp8(check: Check, name: str) -> Result:
    if not check.machine.has_fp8:
        return {"status": "skipped", "reason": "this GPU has no fp8"}
    if name not in check.results:
        check.results[name] = {"status": "ok", **ours(check, name)}
    return ours(check, name, fp8=True)


def trainer(check: Check, name: str) -> Result:
    work, layers = check.workload(name), layers_that_fit(check, name)
    config, log = planned(check.arguments(name, num_layers=layers)), check.folder / f"{name}.jsonl"
    settings = vars(work) | {"log": str(log), "steps": STEPS + 1, "layers": layers}
    settings |= {"precision": "bf16", "documents": "joined"}
    settings |= {"mode": "compiled" if work.compile else "eager"}
    command = [sys.executable, runs.ROOT / "benchmarks/trainer_peer.py", json.dumps(settings)]
    try:
        result = speed_of(check, config, check.lines(Job(command, log), STEPS))
    except SystemExit as failure:
        if "out of memory" not in str(failure):
            raise
        return {"status": "skipped", "reason": f"Trainer runs out of memory with {layers} layers"}
    if own := check.results.get(name, {}).get("tokens_per_second"):
        result["our_speed_against_it"] = own / result["tokens_per_second"]
    return result


def kernels(check: Check) -> Result:
    """Of one step of the 1B Llama. On a CPU, operators stand in for kernels."""
    if "llama-1b" not in check.results:
        ours(check, "llama-1b", profiled=True)
    trace = next(check.folder.glob("*.torch-*.json"), None) or sys.exit("No step was profiled.")
    seconds: Counter[str] = own_seconds(trace) if check.machine.is_cpu else Counter()
    for event in json.loads(trace.read_text())["traceEvents"]:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            seconds[event["name"]] += event["dur"] / 1e6
    if not seconds:
        sys.exit("The profiler saw no kernel. It may lack the right to trace the GPU.")
    rows = [
        {
            "share": round(spent / seconds.total(), 4),
            "ms": round(1e3 * spent, 2),
            "name": name[:160],
        }
        for name, spent in seconds.most_common(KERNELS_SHOWN)
    ]
    return {"busy_seconds": seconds.total(), "kernels": rows}


def agreement(
    lines: list[dict[str, Any]], expected: list[dict[str, Any]], tolerance: float = TOLERANCE
) -> Result:
    """The last losses, and the first gradient norm, which the same weights and data give."""
    found, wanted = (statistics.mean(row["loss"] for row in run[-5:]) for run in (lines, expected))
    differences = {
        "loss_difference": abs(found / wanted - 1),
        "grad_norm_difference": abs(lines[0]["grad_norm"] / expected[0]["grad_norm"] - 1),
    }
    status = (
        {} if all(value < tolerance for value in differences.values()) else {"status": "failed"}
    )
    return {"final_loss": lines[-1]["loss"], **differences, **status}


def loss_curve(check: Check) -> Result:
    """16 bits, compiled and packed, against eager fp32, on the bytes of Python's own library."""
    work, steps = check.workload("loss-curve"), 20 if check.machine.is_cpu else 60
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:60]
    texts = (
        text for path in sources for text in path.read_text("utf-8", "replace").split("\n\n\n")
    )
    corpus = check.folder / "python.jsonl"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    common = runs.LLAMA | runs.SIZES[work.model] | PACKED | {"lr": 5e-4, "lr_warmup_iters": 10}
    common |= {"train_data": corpus, "tokenizer_type": "ByteTokenizer", "vocab_size": 0}
    common |= {"seq_length": work.seq_length, "micro_batch_size": work.micro_batch_size}
    common |= {"train_iters": steps + 1, "log_interval": 1, "eval_iters": 0}
    common |= {"data_cache_path": check.folder / "cache"}
    tuned = check.machine.precision | {"compile": work.compile}
    first, second = (
        training_job(runs.flags(**common | options), check.folder / name)
        for name, options in (("tuned", tuned), ("fp32", {"compile": False}))
    )
    with check.started(first) as wait_first, check.started(second) as wait_second:
        both = wait_first(steps), wait_second(steps)
    losses, expected = ([row["loss"] for row in lines] for lines in both)
    if not expected[-1] < expected[0]:
        sys.exit(f"The fp32 run did not learn: its losses are {expected}")
    return agreement(*both) | {"losses": losses, "fp32_losses": expected}


def tests(check: Check) -> Result:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    command += ["--show-capture=no"]
    command += ["-m", "gpu", runs.ROOT / "tests/gpu", *["--on-gpu"] * (not check.machine.is_cpu)]
    with check.started(Job(["env", "-u", "RANK", *command], check.folder / "none")) as wait:
        return {"summary": wait(None)[0]["output"].strip().splitlines()[-1]}


def layouts(check: Check, work: str, tried: dict[str, Any]) -> Result:
    """The same steps on all GPUs. Every layout must have the first one's losses and gradients."""
    ranks, rows, expected = check.machine.devices // 2 * 2, [], None
    for name, layout in tried.items():
        arguments = check.arguments(work, ranks, **layout | TIED)
        job = training_job(arguments, check.folder / f"{work} {name}")
        job.ranks = ranks
        try:
            lines = check.lines(job, STEPS)
        except (SystemExit, TimeoutError) as failure:
            reason = f"{type(failure).__name__}: {str(failure)[-1000:]}"
            rows.append({"layout": name, "status": "failed", "reason": reason})
            continue
        expected = expected or lines
        speed = speed_of(check, planned(check.arguments(work, ranks, **TIED)), lines, ranks)
        rows.append({"layout": name, **speed, **agreement(lines, expected)})
    failed = any("status" in row for row in rows)
    return {"status": "failed" if failed else "ok", "ranks": ranks, "layouts": rows}


@dataclass(frozen=True)
class Part:
    run: Callable[[Check], Result]
    seconds: float  # its own limit, so that a hang leaves time for the others
    packages: Sequence[str] = ()
    devices: int = 1
    is_extra: bool = False  # It gets what time is left, and running out of that is no failure.


PARTS = {
    "llama-1b": Part(partial(ours, name="llama-1b", profiled=True), 150),
    "llama-1b-trainer": Part(partial(trainer, name="llama-1b"), 200, ["accelerate"]),
    "llama3-8b": Part(partial(ours, name="llama3-8b"), 180),
    "llama3-8b-fp8": Part(partial(in_fp8, name="llama3-8b"), 180),
    "llama-1b-packed": Part(partial(ours, name="llama-1b", packed=True), 120),
    "kernels": Part(kernels, 150),
    "loss-curve": Part(loss_curve, 120),
    "tests": Part(tests, 180, ["pytest", "hypothesis"]),
    "experts": Part(partial(ours, name="experts"), 120),
    "layouts": Part(partial(layouts, work="layouts", tried=LAYOUTS), 300, devices=2),
    "expert-layouts": Part(partial(layouts, work="experts", tried=EXPERT_LAYOUTS), 150, devices=2),
    "llama3-8b-packed": Part(partial(ours, name="llama3-8b", packed=True), 150, is_extra=True),
    "llama3-8b-trainer": Part(partial(trainer, name="llama3-8b"), 200, ["accelerate"], 1, True),
}
