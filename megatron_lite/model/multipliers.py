"""Multipliers of the learning rate and the weight decay, by patterns of tensor names."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple, Self

from megatron_lite.config.sections.optimizer import OptimizerConfig
from megatron_lite.model.spec import TensorSpec
from megatron_lite.optim.muon_matrices import matrix_of
from megatron_lite.runtime.errors import Problems, UserError, listed


class Multipliers(NamedTuple):
    lr_mult: float = 1.0
    wd_mult: float = 1.0
    eps_mult: float = 1.0  # of Adam's epsilon, which only muP sets


@dataclass(frozen=True)
class ParameterGroup:
    """The tensors whose names match a shell pattern. Where groups overlap, the later one wins."""

    pattern: str
    lr_mult: float | None = None
    wd_mult: float | None = None

    @property
    def given(self) -> dict[str, float]:
        values = {"lr_mult": self.lr_mult, "wd_mult": self.wd_mult}
        return {key: float(value) for key, value in values.items() if value is not None}

    def __str__(self) -> str:
        return " ".join([self.pattern, *(f"{key}={value}" for key, value in self.given.items())])

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            pattern, *words = text.split()
            values = {key: float(value) for key, value in (word.split("=") for word in words)}
            if 0 < len(values) == len(words) and all(0 <= v < math.inf for v in values.values()):
                return cls(pattern, **values)
        except (ValueError, TypeError):
            pass
        raise UserError(
            f"--parameter-groups cannot read {text!r}. A group is one quoted word: a pattern, "
            'then multipliers of at least 0, such as "layers.*.mlp.* lr_mult=0.5 wd_mult=0".'
        )


PARAMETER_GROUPS: list[ParameterGroup] = []  # A run puts them before those of its flag.


def multipliers_of(name: str, groups: Iterable[ParameterGroup]) -> Multipliers:
    values: dict[str, float] = {}
    for group in groups:
        values |= group.given if fnmatchcase(name, group.pattern) else {}
    return Multipliers(**values)


def is_decayed_norm(name: str, config: OptimizerConfig) -> bool:
    return config.apply_wd_to_qk_layernorm and (".query_norm." in name or ".key_norm." in name)


def check_groups(config: OptimizerConfig, specs: Mapping[str, TensorSpec]) -> None:
    """`specs` are of the whole model, without its frozen parameters."""
    trained = {name: spec for name, spec in specs.items() if not spec.is_buffer}
    groups, problems = [ParameterGroup.parse(text) for text in config.parameter_groups], Problems()
    for group in groups:
        matched = [name for name in trained if fnmatchcase(name, group.pattern)]
        decayed = [n for n in matched if len(trained[n].shape) > 1 or is_decayed_norm(n, config)]
        if not matched:
            problems.add(
                f"The parameter group {group.pattern} matches no trained tensor. A pattern must "
                f"match a whole name, and the names are {listed([*trained], limit=8)}."
            )
        elif group.wd_mult not in (None, 0, 1) and not decayed:
            problems.add(
                f"The parameter group {group.pattern} matches only biases and norms, which have "
                "no weight decay to multiply. Remove its wd_mult."
            )
    problems.raise_if_any()
    found = {name: multipliers_of(name, groups) for name in trained}
    # Expert ranks would have different groups, and Muon's exchanges need the same on all.
    experts = {name: own for name, own in found.items() if trained[name].is_expert}
    if name := _set_apart(experts, lambda name: re.sub(r"experts\.\d+", "", name)):
        raise UserError(
            f"The parameter groups set {name} apart from the other experts of its layer, "
            "which must all have the same multipliers. Write experts.* in the pattern."
        )
    # ZeRO-3 steps one group at a time, so it would orthogonalize the parts apart.
    if name := _set_apart(found, lambda name: matrix_of(name, config)):
        raise UserError(
            f"The parameter groups set {name} apart from the tensors that Muon joins it with. "
            "Give them all the same multipliers, or pass --muon-split-qkv --muon-split-gate-up."
        )


def _set_apart(found: Mapping[str, Multipliers], kind_of: Callable[[str], str]) -> str | None:
    """A tensor whose multipliers differ from those of another of its kind."""
    first: dict[str, Multipliers] = {}
    differing = (name for name, own in found.items() if first.setdefault(kind_of(name), own) != own)
    return next(differing, None)
