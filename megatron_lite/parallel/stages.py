"""Which layers each pipeline stage holds. Needs no torch."""

import itertools

from megatron_lite.config.model import ModelConfig


def split_layers(config: ModelConfig, seq_length: int, stages: int) -> list[range]:
    """The split whose slowest stage does the least work. The last also runs the output layer."""
    heads = config.num_attention_heads
    attention = 2 * (heads + config.kv_heads) * config.head_size * config.hidden_size
    # Two matmuls, each over the causal half, in kernels that reach half of the others' rate.
    scores = 2 * heads * config.head_size * seq_length
    mlp = (3 if config.swiglu else 2) * config.ffn_size * config.hidden_size
    output_in_layers = config.vocab_size * config.hidden_size / (attention + scores + mlp)

    counts = [1] * (stages - 1) + [0]
    for _ in range(config.num_layers - sum(counts)):
        loads = [*counts[:-1], counts[-1] + output_in_layers]
        # Ties go to later stages, which hold fewer micro-batches in flight.
        counts[min(reversed(range(stages)), key=loads.__getitem__)] += 1
    bounds = itertools.accumulate(counts, initial=0)
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]
