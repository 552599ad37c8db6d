"""The weighted mean of checkpoints, as a checkpoint that is computed a tensor at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.config.options import flag, shown
from megatron_lite.families.equivalence import behaviour
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.source import HubDetails, Progress
from megatron_lite.model.blocks.own_spec import differs
from megatron_lite.runtime.errors import Problems, UserError, listed

if TYPE_CHECKING:
    from torch import Tensor


class Average(Checkpoint):
    """For `write_checkpoint`. It has the options of its latest input, and no optimizer state."""

    def __init__(self, inputs: Sequence[Checkpoint], weights: Sequence[float]) -> None:
        problems = Problems()
        for each in inputs:
            for fault in _faults(each, inputs[0]):
                problems.add(fault)
        problems.raise_if_any()
        relative = [weight / max(weights) for weight in weights]  # Their own sum could overflow.
        self._inputs, self._shares = inputs, [each / math.fsum(relative) for each in relative]
        latest = max(inputs, key=lambda each: each.progress.iteration)
        details = _credits(latest.hub_details(), [each.hub_details() for each in inputs])
        progress = self._progress(latest.progress)
        manifest = replace(latest.manifest, progress=progress, optimizer=None, hub_details=details)
        super().__init__(latest.path, manifest)

    def weight(self, name: str) -> "Tensor":
        import torch

        total = torch.zeros(self.manifest.shapes[name], dtype=torch.float64)
        for each, share in zip(self._inputs, self._shares, strict=True):
            tensor = each.weight(name)
            if not tensor.isfinite().all():
                raise UserError(f"{name} is not finite in {each.description}. Leave that one out.")
            total.add_(tensor, alpha=share)
        return total.float()

    def _progress(self, latest: Progress) -> Progress:
        """A run's latest checkpoint knows all that its earlier ones read. Several runs have no one
        history or place in the data.
        """
        folders = [Path(each.description).absolute().parent.resolve() for each in self._inputs]
        runs = list(dict.fromkeys(folders))
        averaged = [
            {"run": runs.index(folder) + 1, "step": each.progress.iteration, "share": share}
            for each, folder, share in zip(self._inputs, folders, self._shares, strict=True)
        ]
        if len(runs) > 1:
            counts = latest.iteration, latest.consumed_samples, latest.consumed_tokens
            latest = Progress(*counts, fingerprints=latest.fingerprints)
        return replace(latest, averaged=tuple(averaged))


def _faults(each: Checkpoint, first: Checkpoint) -> Iterator[str]:
    if (each.hub_details().transformers or {}).get("lora"):
        yield (
            f"{each.description} holds LoRA factors, and the product of their means is not the "
            "mean of their products. Convert each run with --to hf --merge-lora and then with "
            "--to native, and average those."
        )
        return
    if each is first:
        return
    ours, theirs = _identity(each), _identity(first)
    odd = [
        f"{name} is {shown(value)}, not {shown(theirs[name])}"
        for name, value in ours.items()
        if theirs.get(name, value) != value
    ]
    if odd := odd or [f"only one has {name}" for name in sorted({*each.names} ^ {*first.names})]:
        yield f"{each.description} is another model than {first.description}: {listed(odd, 3)}."
    elif block := next(_changed_blocks(each, first), None):
        yield (
            f"{block} computed something else in {each.description} than in {first.description}. "
            "Leave one of them out."
        )
    own, other = each.tokenizer(), first.tokenizer()
    if (own and own.fingerprint) != (other and other.fingerprint):
        names = [tokenizer.name if tokenizer else "none" for tokenizer in (own, other)]
        yield (
            f"{each.description} has another tokenizer ({names[0]}) than {first.description} "
            f"({names[1]}), so their rows stand for different tokens."
        )


def _changed_blocks(each: Checkpoint, first: Checkpoint) -> Iterator[str]:
    """The user's blocks that have one name in both, and other code."""
    for option, name in each.model_config.own_blocks.items():
        block = f"{flag(option)} {name}"
        old, new = (side.progress.fingerprints.get(block) for side in (first, each))
        if old and new and differs(old, new):
            yield block


def _identity(checkpoint: Checkpoint) -> dict[str, Any]:
    """All that must agree for tensors to mean the same, by its name in a message."""
    record, model = checkpoint.hub_details().transformers or {}, checkpoint.model_config
    found: dict[str, Any] = {"its base in transformers": record.get("location")}
    if checkpoint.manifest.native:
        options = behaviour(model) | {"num_key_value_heads": model.kv_heads}
        found |= {flag(name): value for name, value in options.items()}
    else:
        found["that base's version"] = record.get("revision") or record.get("stamp")
    shapes = checkpoint.manifest.shapes
    return found | {f"the shape of {name}": shape for name, shape in shapes.items()}


def _credits(latest: HubDetails, inputs: Sequence[HubDetails]) -> HubDetails:
    """The model card names the data of all inputs, and a base model only if they share it."""
    joined: dict[str, Any] = {
        key: list(dict.fromkeys(item for each in inputs for item in getattr(each, key)))
        for key in ("datasets", "licenses", "sources")
    }
    is_shared = all(each.base_model == latest.base_model for each in inputs)
    return replace(latest, **joined, base_model=latest.base_model if is_shared else None)
