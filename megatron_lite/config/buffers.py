"""The sizes of working buffers. They live here so that the planner can read them without torch."""

# The loss reads and writes the output layer's whole gradient for each chunk of tokens, so chunks
# must not be short, and an accelerator needs long ones to be busy.
SHORTEST_CHUNK = 256
FP8_MULTIPLE = 16  # of the sides of a matrix that cuBLAS multiplies in fp8


def logits_chunk_bytes(*, on_cpu: bool) -> int:
    return 2**26 if on_cpu else 2**29


def bucket_elements(*, on_cpu: bool) -> int:
    """Gradients in one reduction. DeepSpeed allocates its buckets whole, by default 2 GB each."""
    return 2**22 if on_cpu else 2**26
