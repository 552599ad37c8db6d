"""This launch's entry in launches.jsonl: what it started from, and how it ended."""

import importlib
import logging
import os
import platform
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import deepspeed
import torch

from megatron_lite.config.options import flatten
from megatron_lite.config.parsing.stored import with_defaults
from megatron_lite.data.blend.resume import changes_mix, read_state
from megatron_lite.engine.device import device_name
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.launches_file import (
    LAUNCH,
    Entry,
    timestamp,
    with_new_entry,
    without_secrets,
    write_launches,
)
from megatron_lite.monitoring.metrics import read_run_id_in
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.errors import describe_os_error
from megatron_lite.runtime.tracer import PerformanceTracer
from megatron_lite.training.plan.continuity import changed_options
from megatron_lite.training.plan.prepare import RunPlan
from megatron_lite.training.run_files import FINISHED_FILE
from megatron_lite.training.stalls import StallWatch
from megatron_lite.training.stopping import StopConditions

logger = logging.getLogger(__name__)

_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID")
_MOST_REASON_CHARACTERS = 2000


class LaunchRecord(AbstractContextManager["LaunchRecord"]):
    """Enter it while the run folder is locked. Only rank 0 has a `folder`, and writes."""

    def __init__(
        self,
        folder: Path | None,
        stop: StopConditions,
        tracer: PerformanceTracer,
        watch: StallWatch,
    ) -> None:
        self._folder, self._stop, self._tracer, self._watch = folder, stop, tracer, watch
        self._entries: list[Entry] = []

    def begin(self, plan: RunPlan, mesh: Mesh, hosts: Sequence[str]) -> None:
        """All ranks call it, and again if the launch falls back to an earlier checkpoint."""
        if self._folder is not None:
            step, details = plan.start.progress.iteration, _describe(plan, mesh, hosts)
            if self._entries:
                self._entries[-1] |= {"step": step, **details}
            else:
                self._entries = with_new_entry(self._folder, LAUNCH, step, **details)
            self._write(self._folder)
        number = mesh.world.from_first(self._entries[-1]["number"] if self._entries else None)
        if save := plan.config.checkpoint.save:
            self._watch.folder = Path(save, "stacks", f"launch{number}")

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._folder is None or not self._entries:
            return
        finished = (self._folder / FINISHED_FILE).exists()
        outcome, reason = ("finished", None) if finished else ("stopped", self._stop.reason)
        if error is not None:
            self._watch.explain(error)
            words = [*getattr(error, "__notes__", ()), f"{type(error).__name__}: {error}"]
            outcome, reason = "failed", without_secrets(" ".join(words))[:_MOST_REASON_CHARACTERS]
        entry = self._entries[-1]
        entry |= {"outcome": outcome, "reason": reason, "ended": timestamp()}
        entry["last_step"] = max(self._tracer.step, entry["step"])
        self._write(self._folder)

    def _write(self, folder: Path) -> None:
        try:
            write_launches(folder, self._entries)
        except OSError as error:  # The run is worth more than its log.
            logger.warning("This launch could not be recorded: %s", describe_os_error(error))


def _describe(plan: RunPlan, mesh: Mesh, hosts: Sequence[str]) -> Entry:
    start, options, parent, changed = plan.start, flatten(plan.config), None, {}
    if isinstance(source := start.source, Checkpoint):
        path = Path(os.path.abspath(source.path))
        parent = {"path": str(path), "run_id": read_run_id_in(path.parent)}
        saved = with_defaults(source.config)
        for name in changed_options(saved, plan.config):
            changed[name] = without_secrets([saved[name], options[name]])
    elif source is not None:
        parent = {"path": without_secrets(source.description), "run_id": None}
    return {
        "hosts": list(dict.fromkeys(hosts)),
        "job_id": next(filter(None, map(os.environ.get, _JOB_IDS)), None),
        "working_directory": os.getcwd(),
        "save": os.path.abspath(plan.config.checkpoint.save or ""),
        "versions": {
            "megatron_lite": importlib.import_module("megatron_lite").__version__,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "deepspeed": deepspeed.__version__,
        },
        "layout": {
            "device": device_name(mesh.device),
            "ranks": mesh.world.size,
            "data": mesh.batch.size,
            **{axis: getattr(mesh, axis).size for axis in ("pipeline", "tensor", "context")},
            "expert": mesh.expert.size,
            "zero_stage": plan.config.parallel.zero_stage,
        },
        "parent": parent,
        "changed_options": changed,
        "new_mix": _new_mix(plan),
        "skipped_ranges": [
            [max(first, start.progress.iteration + 1), last]
            for first, last in plan.config.batch.skipped_ranges
            if last > start.progress.iteration
        ],
    }


def _new_mix(plan: RunPlan) -> dict[str, float] | None:
    """Each corpus's share, if the mix changes with this launch. A data list may be edited."""
    consumed = plan.start.progress.consumed_samples
    state = plan.datasets.train.state(consumed)
    if "phases" not in state or not changes_mix(order := read_state(state), consumed):
        return None
    return {name: float(share) for name, share in order.phases[-1].shares.items()}
