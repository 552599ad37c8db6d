"""A loss term to which every layer adds, one on the logits, and a rank that runs jobs with them."""

from megatron_lite import LOSS_TERMS, TokenLoss
from tests.run_jobs import run_jobs

TERMS = {
    "activation": TokenLoss(lambda hidden, _: hidden.square().sum(dim=-1), layers=range(3)),
    "peak": TokenLoss(lambda logits, _: logits.square().sum(dim=-1)),
}

if __name__ == "__main__":
    from deepspeed.accelerator import get_accelerator

    type(get_accelerator()).is_fp16_supported = lambda _: True
    LOSS_TERMS.update(TERMS)
    run_jobs()
