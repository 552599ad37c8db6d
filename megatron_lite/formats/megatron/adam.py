"""Master weights and Adam's state in a model_optim_rng.pt, as Megatron's own optimizer saves them.

The state has no names. Parameters are in the model's order, matrices in one group and vectors in
another, and a state whose shapes say otherwise is left unread.
"""

from typing import Any

from megatron_lite.formats.tensor_files.stored import ITEM_SIZES, StoredTensor

MASTER = "master"
ADAM_KEYS = ("exp_avg", "exp_avg_sq")

Named = dict[str, StoredTensor]


def read_adam_state(saved: Any, weights: Named) -> tuple[dict[str, Named], float | None] | None:
    """One rank's tensors by MASTER and ADAM_KEYS, and Adam's step. None for any other state."""
    try:
        inner = saved.get("optimizer", saved)  # Mixed precision wraps PyTorch's state.
        masters = saved.get("fp32_from_fp16_params")
        found: dict[str, Named] = {key: {} for key in (*ADAM_KEYS, *[MASTER] * bool(masters))}
        step = None
        for number, group in enumerate(inner["param_groups"]):
            if not (states := [inner["state"][index] for index in group["params"]]):
                continue
            step = step_of(states[0], group)
            rank = len(states[0][ADAM_KEYS[0]].shape)
            names = [name for name, weight in weights.items() if len(weight.shape) == rank]
            for name, state in zip(names, states, strict=True):
                for key in ADAM_KEYS:
                    found[key][name] = state[key]
            if masters:
                rounded = [name for name in names if weights[name].dtype != "float32"]
                found[MASTER] |= {name: weights[name] for name in names}
                found[MASTER] |= dict(zip(rounded, masters[number], strict=True))
        fits = all(
            tensors[name].shape == weight.shape and tensors[name].dtype in ITEM_SIZES
            for tensors in found.values()
            for name, weight in weights.items()
        )
    except (KeyError, IndexError, TypeError, AttributeError, ValueError):
        return None
    return (found, step) if fits else None


def step_of(state: dict[str, Any], group: dict[str, Any]) -> float | None:
    """PyTorch counts steps for each tensor, Apex for each group."""
    step = (state if "step" in state else group).get("step")
    if not isinstance(step, StoredTensor):
        return step
    return step.bits().view(step.dtype).item() if step.dtype == "float32" else None
