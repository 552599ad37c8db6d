import shlex

from megatron_lite.config.checks import resolve
from megatron_lite.config.parsing.recipe import read_requests

SMALL = (
    "--num-layers 4 --hidden-size 64 --num-attention-heads 4 --vocab-size 300 --seq-length 16 "
    "--micro-batch-size 2 --lr 1e-3"
)


def request(line):
    return read_requests(shlex.split(line))[0]


def resolved(line, world_size=1, **keywords):
    """A small run's config, of 100 steps unless `line` gives another length."""
    has_length = any(name in line for name in ("--train-samples", "--train-tokens", "--epochs"))
    length = "" if has_length else "--train-iters 100"
    return resolve(request(f"{SMALL} {length} {line}").config(), world_size, **keywords)
