"""The FLOPs of a token, and the cards whose peak they are set against."""

import pytest

from megatron_lite.monitoring.flops import flops_per_token, gpu_of_device
from tests.config.requests import resolved


def test_flops_follow_megatrons_formula():
    config = resolved(
        "--num-layers 32 --hidden-size 4096 --num-attention-heads 32 --num-key-value-heads 8 "
        "--ffn-hidden-size 11008 --swiglu --seq-length 4096 --vocab-size 32000"
    )
    shares = 1 + 1.5 * 11008 / 4096 + 8 / 32 + 4096 / 4096 / 2 + 32000 / (2 * 32 * 4096)
    assert flops_per_token(config) == 12 * 32 * 4096**2 * shares


@pytest.mark.parametrize(
    ("device", "card"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA GB200", "gb200"),
        ("Intel(R) Data Center GPU Max 1550", "max1550"),
        ("NVIDIA L40S", "l40s"),
        ("Tesla T4", "t4"),
        ("NVIDIA RTX A1000", None),
        ("cpu", None),
    ],
)
def test_cards_are_known_by_their_drivers_names(device, card):
    assert getattr(gpu_of_device(device), "name", None) == card
