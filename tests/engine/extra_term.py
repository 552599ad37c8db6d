"""A loss term to which every layer adds, and a rank that runs jobs with it."""

from megatron_lite.model.blocks.layer import TransformerLayer
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.objective import NEXT_TOKEN, LossTerm
from tests.run_jobs import run_jobs

# Its count is not the next token's, which leaves out the masked ones.
TERM = LossTerm("activation", 20.0, count=lambda batch: batch.tokens.size)
plain_forward = TransformerLayer.forward


def forward(layer, *arguments):
    hidden, _ = plain_forward(layer, *arguments)
    return hidden, {TERM.name: hidden.float().square().sum()}


if __name__ == "__main__":
    from deepspeed.accelerator import get_accelerator

    type(get_accelerator()).is_fp16_supported = lambda _: True
    TransformerLayer.forward, Decoder.loss_terms = forward, (NEXT_TOKEN, TERM)
    run_jobs()
