"""muP's rules for learning rates and Adam's epsilon, as in NVIDIA's Megatron-LM."""

from collections.abc import Collection, Iterator

from megatron_lite.config.train import TrainConfig

_ADAMS = ("adam", "adamw", "adamw8bit")
_KNOWN = (*_ADAMS, "lion", "muon", "sgd")


def mup_factors(config: TrainConfig, kind: str, *, in_vocabulary: bool) -> tuple[float, float]:
    """Of the rate and of epsilon, for a `kind` of tensor: vector, matrix or convolution.

    Embeddings and the output matrix count as vectors, since only one of their sides grows.
    """
    width, optimizer = config.model.width_multiplier, config.optimizer.optimizer
    if optimizer == "sgd":
        has_own_rate = in_vocabulary and config.schedule.decoupled_lr is not None
        return (width if kind == "vector" and not has_own_rate else 1.0), 1.0
    if kind == "vector" or (optimizer, kind) == ("muon", "matrix"):  # See --muon-scale-mode.
        return 1.0, 1.0
    return 1 / width, 1 / width if optimizer in _ADAMS else 1.0


def mup_faults(config: TrainConfig, given: Collection[str]) -> Iterator[str]:
    """`given` names the options that the user or the run's own config has set."""
    if not config.model.use_mup:
        return
    optimizer = config.optimizer.optimizer
    if optimizer not in _KNOWN:
        yield (
            f"The model uses muP (--use-mup), which has no rule for --optimizer {optimizer}. "
            f"Choose one of {', '.join(_KNOWN)}."
        )
    if optimizer == "muon" and "muon_scale_mode" not in given:
        yield (
            "Under --use-mup, Muon's default update grows with the width, so a learning rate would "
            "not transfer. Pass --muon-scale-mode unit_rms_norm, or --muon-scale-mode spectral to "
            "keep Megatron's default all the same."
        )
