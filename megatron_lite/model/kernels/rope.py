"""Rotary position embeddings, with linear, Llama 3 and YaRN scaling."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.config.sections.model import ModelConfig


class Rotation(NamedTuple):
    cos: Tensor  # [batch or 1, seq, 1, 1, rotary_size / 2], fp32
    sin: Tensor  # [batch or 1, seq, 1, 2, rotary_size / 2], negated for the first half


def rotation_at(config: ModelConfig, positions: Tensor, windowed: bool = False) -> Rotation:
    """Made anew for each pass: DeepSpeed would round a buffer to the model's precision."""
    if windowed and (base := config.rotary_base_local):
        config = replace(config, rotary_position_embeddings_theta=base, rope_scaling_type="none")
    angles = positions[:, :, None, None, None].float() * _frequencies(config, positions.device)
    cos, sin = angles.cos() * config.rotary_scale, angles.sin() * config.rotary_scale
    return Rotation(cos, torch.cat([-sin, sin], dim=-2))


def rotate(heads: Tensor, rotation: Rotation, interleaved: bool = False) -> Tensor:
    """Turn [batch, seq, heads, head_size]. Of d turned channels, i pairs with i + d/2.

    If `interleaved`, 2i pairs with 2i + 1, and the even channels come out before the odd ones.
    That changes no score, since queries and keys are reordered alike.
    """
    size = 2 * rotation.cos.shape[-1]
    if size < heads.shape[-1]:
        turned, unturned = heads.split([size, heads.shape[-1] - size], dim=-1)
        return torch.cat([rotate(turned, rotation, interleaved), unturned], dim=-1)
    if interleaved:
        heads = heads.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
    # Purely element-wise. Joining two halves would cost the compiled backward pass a copy.
    halves = heads.unflatten(-1, (2, -1))
    return (halves * rotation.cos + halves.flip(-2) * rotation.sin).to(heads.dtype).flatten(-2)


def _frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    size, theta = config.rotary_size, config.rotary_position_embeddings_theta
    pairs = torch.arange(size // 2, dtype=torch.float32, device=device)
    plain = 1.0 / theta ** (2 * pairs / size)
    if config.rope_scaling_type == "none":
        return plain
    stretched = plain / config.rope_scaling_factor
    if config.rope_scaling_type == "linear":
        return stretched

    # Pairs that turn often within the original context stay; those that hardly turn stretch.
    context = config.rope_original_max_position_embeddings or config.max_position_embeddings or 0
    if config.rope_scaling_type == "llama3":
        turns = context * plain / (2 * math.pi)
        low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
        kept = ((turns - low) / (high - low)).clamp(0, 1)
    else:

        def pair_that_makes(turns: float) -> float:
            return size * math.log(context / (2 * math.pi * turns)) / (2 * math.log(theta))

        first = max(math.floor(pair_that_makes(config.rope_beta_fast)), 0)
        last = min(math.ceil(pair_that_makes(config.rope_beta_slow)), size - 1)
        kept = 1 - ((pairs - first) / ((last - first) or 0.001)).clamp(0, 1)
    return plain * kept + stretched * (1 - kept)
