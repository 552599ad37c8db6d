"""Master weights and Adam's state in ZeRO's files, for any number of data-parallel ranks.

ZeRO-1 and 2 lay a group's parameters end to end and give each rank one stretch of that.
ZeRO-3 cuts each parameter into equal pieces, and a rank lays its own pieces end to end.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.formats.megatron.adam import ADAM_KEYS, MASTER, step_of
from megatron_lite.formats.megatron.layouts import Contents, OptimizerState, load_all
from megatron_lite.formats.tensor_files.stored import StoredTensor
from megatron_lite.runtime.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class _Scattered:
    shape: tuple[int, ...]
    pieces: list[StoredTensor]

    def read(self) -> "Tensor":
        import torch

        flat = [piece.read() for piece in self.pieces]
        joined = flat[0] if len(flat) == 1 else torch.cat(flat)
        return joined[: math.prod(self.shape)].view(self.shape)


def read_zero_state(folder: Path, contents: Contents, tensor_size: int) -> OptimizerState | None:
    first = next(folder.glob("*zero_pp_rank_*_optim_states.pt"), None)
    if first is None:
        return None
    prefix = first.name.partition("zero_pp")[0]
    result = OptimizerState(tensor_size)
    for model_rank, header in enumerate(contents.headers):
        paths = [
            folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_{model_rank:02}_optim_states.pt"
            for rank in range(header["dp_world_size"])
        ]
        try:
            states = [saved["optimizer_state_dict"] for saved in load_all(paths)]
            flats = [_flat_tensors(state) for state in states]
            for key in flats[0]:
                by_rank = [flat[key] for flat in flats]
                if "fp32_flat_groups" in states[0]:
                    found = _stage_3(header["param_shapes"], by_rank)
                else:
                    paddings = states[0].get("param_alignment_paddings")
                    found = _stages_1_and_2(header["param_shapes"], by_rank, paddings)
                named = ((contents.parameter_name(name), tensor) for name, tensor in found.items())
                result.add(key, model_rank % tensor_size, named)
            moments, group = _optimizer(states[0])
            result.step = step_of(moments[0] if moments else {}, group)
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise UserError(
                f"{paths[0]} is not laid out as ZeRO's files are ({error!r})."
            ) from None
    return result


def _optimizer(state: dict[str, Any]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The inner optimizer's state for each flat tensor, and its first group's settings."""
    inner = state.get("base_optimizer_state") or state["optimizer_state_dict"]
    if isinstance(inner, list):  # an "elastic" checkpoint
        return inner, {"step": state.get("base_optimizer_state_step")}
    return [inner["state"][i] for i in sorted(inner["state"])], inner["param_groups"][0]


def _flat_tensors(state: dict[str, Any]) -> dict[str, list[StoredTensor]]:
    masters = state.get("fp32_flat_groups") or state["single_partition_of_fp32_groups"]
    moments, _ = _optimizer(state)
    if len(moments) != len(masters) or not all(key in moments[0] for key in ADAM_KEYS):
        return {MASTER: masters}
    return {MASTER: masters} | {key: [group[key] for group in moments] for key in ADAM_KEYS}


def _stretch(flats: list[StoredTensor], start: int, size: int) -> list[StoredTensor]:
    """A stretch of flat tensors that are laid end to end."""
    pieces = []
    for flat in flats:
        if size and start < flat.shape[0]:
            taken = min(size, flat.shape[0] - start)
            pieces.append(flat.part(start, start + taken))
            size -= taken
        start = max(0, start - flat.shape[0])
    if size:
        raise IndexError("the parameters are larger than their partitions")
    return pieces


def _stages_1_and_2(
    groups: list[dict[str, Any]], by_rank: list[list[StoredTensor]], paddings: Any
) -> dict[str, _Scattered]:
    found = {}
    for group, shapes in enumerate(groups):
        flats = [rank[group] for rank in by_rank]
        start = 0
        for number, (name, shape) in enumerate(shapes.items()):
            found[name] = _Scattered(shape, _stretch(flats, start, math.prod(shape)))
            start += math.prod(shape) + (paddings[group][number] if paddings else 0)
    return found


def _stage_3(
    groups: list[dict[str, Any]], by_rank: list[list[StoredTensor]]
) -> dict[str, _Scattered]:
    found = {}
    start = 0
    for name, shape in [item for shapes in groups for item in shapes.items()]:
        size = -(-math.prod(shape) // len(by_rank))
        pieces = [piece for flats in by_rank for piece in _stretch(flats, start, size)]
        found[name] = _Scattered(shape, pieces)
        start += size
    return found
