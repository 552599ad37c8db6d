"""FLOP/s of PyTorch's own product of large matrices. benchmarks/trainer.py runs it in a process."""

import json
import sys
import time
from pathlib import Path

import torch

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
PRODUCTS = 48


def rates(dtype: torch.dtype) -> list[float]:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    size = 1536 if device == "cpu" else 8192
    left, right = torch.randn(2, size, size, device=device).to(dtype)
    found = []
    for _ in range(PRODUCTS):
        start = time.perf_counter()
        (left @ right.T)[0, 0].item()
        found.append(2 * size**3 / (time.perf_counter() - start))
    return found


if __name__ == "__main__":
    with Path(sys.argv[1]).open("w") as log:
        for _ in range(int(sys.argv[2])):
            line = {name: rates(DTYPES[name]) for name in sys.argv[3:]}
            print(json.dumps(line), file=log, flush=True)
