"""The optimizer, and when a step is clipped or skipped."""

from dataclasses import dataclass
from typing import Literal

from megatron_lite.config.options import option


@dataclass(frozen=True)
class OptimizerConfig:
    """Optimizer."""

    optimizer: str = option(
        "adamw", "adamw, adam, adamw8bit, sgd, sophiag, lion, muon, or one that you registered."
    )
    weight_decay: float = option(0.01, "Decay of matrices and embeddings.", minimum=0)
    embedding_weight_decay: bool = option(
        True, "Decay the word embedding too (--no-embedding-weight-decay: do not, as in OLMo 2)."
    )
    parameter_groups: tuple[str, ...] = option(
        (),
        'Multipliers by tensor name, such as "layers.*.mlp.* lr_mult=0.5 wd_mult=0".',
        repeatable=True,
    )
    loss_terms: tuple[str, ...] = option(
        (), "NAME=WEIGHT for each of your own LOSS_TERMS to train on.", repeatable=True
    )
    apply_wd_to_qk_layernorm: bool = option(False, "Decay the query and key norms too.")
    clip_grad: float = option(1.0, "Largest gradient norm; 0 turns clipping off.", minimum=0)
    adam_beta1: float = option(0.9, "Decay of Adam's first moment.", minimum=0, maximum=0.999999)
    adam_beta2: float = option(0.999, "Decay of its second moment.", minimum=0, maximum=0.999999)
    adam_eps: float = option(1e-8, "Adam's epsilon.", minimum=0)
    sgd_momentum: float = option(0.9, "SGD's momentum.", minimum=0, maximum=1)
    sophiag_beta1: float = option(0.9, "Decay of Sophia's momentum.", minimum=0, maximum=1)
    sophiag_beta2: float = option(0.95, "Decay of its Hessian estimate.", minimum=0, maximum=1)
    sophiag_rho: float = option(0.01, "Larger values clip fewer coordinates.", minimum=0)
    sophiag_eps: float = option(1e-15, "Added to Sophia's denominator.", minimum=0)
    sophiag_hessian_interval: int = option(
        10, "Steps between Hessian estimates; 0 makes none, which is sign momentum.", minimum=0
    )
    lion_beta1: float = option(0.95, "Share of momentum in Lion's update.", minimum=0, maximum=1)
    lion_beta2: float = option(0.98, "Decay of Lion's momentum.", minimum=0, maximum=1)
    muon_momentum: float = option(0.95, "Muon's momentum.", minimum=0, maximum=1)
    muon_nesterov: bool = option(True, "Use Nesterov momentum (--no-muon-nesterov: plain).")
    muon_ns_steps: int = option(
        6, "Newton-Schulz iterations.", aliases=("muon_num_ns_steps",), minimum=1, maximum=1000
    )
    muon_coefficient_type: Literal[
        "simple", "quintic", "polar_express", "cans", "aol", "deepseekv4", "cubic5"
    ] = option("simple", "Their coefficients, by NVIDIA's names.")
    muon_scale_mode: Literal["spectral", "unit_rms_norm", "shape_scaling"] = option(
        "spectral", "Scale the update by the root of max(out, in), out / in, or max(1, out / in)."
    )
    muon_extra_scale_factor: float = option(
        0.2, "A further factor; under spectral, 0.2 matches the size of AdamW's update.", minimum=0
    )
    muon_split_qkv: bool = option(True, "Orthogonalize query, key and value apart, not as one.")
    muon_split_gate_up: bool = option(True, "The same for an MLP's gate and up projections.")
    muon_scalar_optimizer: Literal["adam", "lion"] = option(
        "adam", "What trains the parameters that Muon does not: AdamW or Lion."
    )
    skip_grad_spike: float | None = option(
        None, "Skip a step whose gradient norm is this many times the recent median.", minimum=1
    )
    max_skipped_steps: int = option(20, "Stop after this many skipped steps in a row.", minimum=1)
