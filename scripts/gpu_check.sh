#!/usr/bin/env bash
# On a machine with a GPU: the tests that need one, then a 1B Llama beside transformers' Trainer.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/install.sh dev
export PATH="$PWD/.venv/bin:$PATH"

if ! python -c 'import sys, torch; sys.exit(not torch.accelerator.is_available())'; then
    echo "error: PyTorch sees no GPU. Check the driver, and that .venv has a GPU build of torch." >&2
    exit 2
fi
pytest -m gpu
python benchmarks/trainer.py --model 1b --seq-length 2048 --steps 10 --peers compiled "$@"
