"""Callbacks: a user's code that every rank runs after a step, an evaluation and a save."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.runtime.errors import UserError, listed, printable, suggest

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_lite.engine.engine import StepResult
    from megatron_lite.engine.state import TrainingState
    from megatron_lite.formats.source import Progress
    from megatron_lite.monitoring.metrics import TrainingMetrics
    from megatron_lite.training.stopping import StopConditions


class Callback:
    state: Any = None  # JSON values, which checkpoints keep

    def after_step(self, run: "Run") -> None:
        """After each step, also one that made no update."""

    def after_evaluation(self, run: "Run", results: Mapping[str, Any]) -> None:
        """`results` has the keys of its line in metrics.jsonl, such as `valid_loss`."""

    def after_save(self, run: "Run", path: Path) -> None:
        """Once the checkpoint is complete on disk."""


CALLBACKS: dict[str, Callable[[], Callback]] = {}
HOOKS = ("after_step", "after_evaluation", "after_save")


def overrides(callback: Callback, method: str) -> bool:
    return getattr(type(callback), method) is not getattr(Callback, method)


@dataclass
class Run:
    """The run as a callback sees it. All but `rank` is the same on every rank."""

    step: int
    tokens: int
    loss: float | None  # None if the step's data was passed over, or an earlier launch ran it
    grad_norm: float | None
    rank: int
    tensor_names: tuple[str, ...]
    _read: "Callable[[str], Tensor]"
    _values: dict[str, float] = field(default_factory=dict)
    _reason: str | None = None

    def log(self, name: str, value: float) -> None:
        """Rank 0's value goes to every log, as <callback>/<name>."""
        self._values[printable(name)] = float(value)

    def tensor(self, name: str) -> "Tensor":
        """An unsharded fp32 copy of a weight, on the CPU. One rank may ask alone."""
        if name not in self.tensor_names:
            hint = suggest(name, self.tensor_names) or f" They are {listed(self.tensor_names)}."
            raise UserError(f"A callback asks for {name}, which is no trained tensor.{hint}")
        return self._read(name)

    def stop(self, reason: str) -> None:
        """If any rank calls this, all save a checkpoint and leave."""
        self._reason = str(reason)


class CallbackRunner:
    """All ranks call each method at the same step."""

    def __init__(
        self,
        callbacks: Mapping[str, Callback],
        start: "Progress",
        state: "TrainingState",
        metrics: "TrainingMetrics | None",
        stop: "StopConditions",
    ) -> None:
        self._callbacks, self._state, self._metrics, self._stop = callbacks, state, metrics, stop
        self._progress = start
        self._result: StepResult | None = None
        self._shapes = dict(sorted(state.unsharded_shapes().items())) if callbacks else {}
        # As of the step's end. A resume repeats the calls for that step's save and evaluation.
        self.states = self.states_before_step = self._states()
        self.watches_saves = any(overrides(each, "after_save") for each in callbacks.values())

    def after_step(self, progress: "Progress", result: "StepResult | None") -> None:
        self._progress, self._result = progress, result
        values = self._call(lambda callback, run: callback.after_step(run))
        self.states_before_step, self.states = self.states, self._states()
        for name, value in values.items():
            if self._metrics is not None:
                self._metrics.record(name, value)

    def after_evaluation(self, results: Mapping[str, Any]) -> None:
        self._log(self._call(lambda callback, run: callback.after_evaluation(run, results)))

    def after_save(self, path: Path) -> None:
        self._log(self._call(lambda callback, run: callback.after_save(run, path)))

    def _log(self, values: dict[str, float]) -> None:
        if values and self._metrics is not None:
            self._metrics.callback(values)

    def _states(self) -> dict[str, str]:
        """Rank 0 writes the manifest, so its states are the ones that are kept."""
        states = {name: state_as_text(name, each) for name, each in self._callbacks.items()}
        return {name: text for name, text in states.items() if text != "null"}

    def _call(self, hook: Callable[[Callback, Run], None]) -> dict[str, float]:
        values, mesh = dict[str, float](), self._state.mesh
        for name, callback in self._callbacks.items():
            step, tokens = self._progress.iteration, self._progress.consumed_tokens
            loss, norm = (
                (self._result.loss, self._result.grad_norm) if self._result else (None, None)
            )
            run = Run(step, tokens, loss, norm, mesh.world.rank, tuple(self._shapes), self._read)
            hook(callback, run)
            while self._serve(None):
                pass
            if mesh.total([run._reason is not None], mesh.world) != [0]:
                reason = next(r for r in mesh.world.gather_objects(run._reason) if r is not None)
                self._stop.ask(f"the callback {name} ({printable(reason)})")
            values |= {f"{name}/{key}": value for key, value in run._values.items()}
        return values

    def _read(self, name: str) -> "Tensor":
        return self._serve(name)[name]

    def _serve(self, wanted: str | None) -> dict[str, "Tensor"]:
        """Put together what any rank wants. Ranks whose callback has returned go on doing this
        until none wants anything, so that one rank alone can ask.
        """
        mesh = self._state.mesh
        if mesh.total([wanted is not None], mesh.world) == [0]:
            return {}
        names = sorted(set(filter(None, mesh.world.gather_objects(wanted))))
        return {name: self._state.unsharded(name, self._shapes[name]) for name in names}


def state_as_text(name: str, callback: Callback) -> str:
    """Refuses a state that would come back as something else."""
    try:
        text = json.dumps(callback.state)
        if repr(json.loads(text)) == repr(callback.state):
            return text
    except (TypeError, ValueError):
        pass
    raise UserError(
        f"The state of the callback {name} would not survive a checkpoint. It may hold only what "
        "JSON does: dicts with text keys, lists, text, Python's numbers, booleans and None."
    )
