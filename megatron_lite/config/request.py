"""The run that a command line asks for, before its checkpoint, tokenizer and data are opened."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_lite.config.megatron.flavor import Reading, meanings
from megatron_lite.config.options import build
from megatron_lite.config.train import TrainConfig


@dataclass(frozen=True)
class Stage:
    """A run's place in a recipe."""

    name: str
    folder: str  # the recipe's
    is_first: bool
    own: frozenset[str]  # the options that the stage sets itself
    may_change: bool  # whether --load names the recipe's folder, as for a change on resume
    longest: int  # the longest sequence of all stages
    # The stages with which it shares its count of steps and its position in the data.
    before: tuple[TrainConfig, ...]
    after: tuple[TrainConfig, ...]


@dataclass(frozen=True)
class TrainRequest:
    given: dict[str, Any]  # the options of TrainConfig that were given; no defaults
    typed: frozenset[str] = frozenset()  # the flags and keys that the user wrote, as spelled
    stored: frozenset[str] = frozenset()  # the given options that come from a run's config.yaml
    inherited: frozenset[str] = frozenset()  # those of them that a branch takes from its checkpoint
    reading: Reading = field(default_factory=Reading)
    notices: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    dry_run: bool = False
    json: bool = False
    world_size: int | None = None  # the ranks to plan for; None in a real run
    gpu_type: str | None = None
    stage: Stage | None = None
    # A recipe's shared options that this stage gets with the weights. They are not in `given`,
    # but they still decide what a Megatron means by the others.
    with_weights: Mapping[str, Any] = field(default_factory=dict)

    @property
    def values(self) -> dict[str, Any]:
        """`given`, as its Megatron means it. Nothing after this needs to know the flavor."""
        flavor = self.reading.flavor
        record = {"megatron_flavor": flavor} if flavor else {}
        meant = meanings(flavor, {**self.with_weights, **self.given}, self.typed)
        own = {name: value for name, value in meant.items() if name not in self.with_weights}
        return self.given | own | record

    def config(self, base: Mapping[str, Any] | None = None) -> TrainConfig:
        """The run's config. `base`, such as a loaded model's architecture, lies beneath."""
        return build(TrainConfig, {**(base or {}), **self.values})
