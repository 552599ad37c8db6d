"""The final loss of a small Llama in fp8, beside the same run in bf16. A CPU emulates fp8.

python benchmarks/fp8_loss.py tinyshakespeare.txt
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import runs

MODEL = {"num_layers": 3, "hidden_size": 96, "ffn_hidden_size": 256, "num_attention_heads": 3}
FORMATS = {"bf16": {}, "hybrid": {"fp8_format": "hybrid"}, "e4m3": {"fp8_format": "e4m3"}}
LAST_STEPS = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("text", type=Path, help="a file of plain text, which is read as bytes")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=1234)
    options = parser.parse_args()
    job = runs.LLAMA | MODEL | {"train_data": options.text, "tokenizer_type": "ByteTokenizer"}
    job |= {"seq_length": 64, "micro_batch_size": 12, "train_iters": options.steps, "bf16": True}
    job |= {"lr": 3e-3, "lr_decay_style": "cosine", "lr_warmup_fraction": 0.1, "seed": options.seed}
    job |= {"split": "9,1,0", "eval_interval": options.steps, "eval_iters": 40, "log_interval": 1}
    print(f"{'':8}{'training loss':>22}{'validation loss':>22}")
    expected = None
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        job |= {"data_cache_path": Path(name) / "cache", "no_save_optim": True}
        started = {
            label: pool.submit(runs.train, runs.flags(**job | flags), Path(name) / label, threads=1)
            for label, flags in FORMATS.items()
        }
        for label, run in started.items():
            lines = run.result()
            trained = [line["loss"] for line in lines if "loss" in line][-LAST_STEPS:]
            valid = [line["valid_loss"] for line in lines if "valid_loss" in line][-1]
            losses = statistics.mean(trained), valid
            expected = expected or losses
            pairs = zip(losses, expected, strict=True)
            print(f"{label:8}" + "".join(f"{a:13.4f}{a / b - 1:+9.2%}" for a, b in pairs))


if __name__ == "__main__":
    main()
