"""Two loss terms of your own: one on the logits, and one on the last layer's output.

python examples/own_loss.py FLAGS                           # in place of pretrain.py
python examples/own_loss.py FLAGS --loss-terms smoothing=0  # logged, but not trained on
"""

import sys

from torch import Tensor

from megatron_lite import LOSS_TERMS, TokenLoss, main


def smoothing(logits: Tensor, labels: Tensor) -> Tensor:
    """Label smoothing: the cross-entropy against a uniform choice of token."""
    return -logits.log_softmax(dim=-1).mean(dim=-1)


def activation(hidden: Tensor, labels: Tensor) -> Tensor:
    """Keeps the residual stream small."""
    return hidden.square().mean(dim=-1)


LOSS_TERMS["smoothing"] = TokenLoss(smoothing)
LOSS_TERMS["activation"] = TokenLoss(activation, layers=[-1])

if __name__ == "__main__":
    sys.exit(main(["train", "--loss-terms", "smoothing=0.1", "activation=0.01", *sys.argv[1:]]))
