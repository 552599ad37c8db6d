"""Peak memory of converting a model that is several times larger.

    python benchmarks/convert_memory.py

Generates a Llama with the layers of Llama 2 7B and takes it through every format, each conversion
in a process of its own and with its checks on. The peer is transformers loading the model and
saving it again. Needs free disk for three copies of the model.

With --num-experts it is a Mixtral whose experts are an eighth as wide, which goes in and out again.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEER = (
    "import sys, transformers; transformers.AutoModelForCausalLM"
    ".from_pretrained(sys.argv[1], dtype='auto').save_pretrained(sys.argv[2])"
)


def generate(args: argparse.Namespace, folder: Path) -> None:
    import torch

    from megatron_lite.families.names import hf_tensors
    from megatron_lite.families.registry import FAMILIES, read_config
    from megatron_lite.formats.tensor_files.safetensors import write_shards
    from megatron_lite.tokenizer import ByteTokenizer

    stated = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": args.num_layers,
        "hidden_size": args.hidden_size,
        "intermediate_size": args.hidden_size * 43 // 16,
        "num_attention_heads": args.hidden_size // 128,
        "vocab_size": args.vocab_size,
    }
    if args.num_experts:
        stated |= {"model_type": "mixtral", "num_local_experts": args.num_experts}
        stated |= {"num_experts_per_tok": 8, "intermediate_size": stated["intermediate_size"] // 8}
    layout = hf_tensors(
        FAMILIES[stated["model_type"]].names, read_config(stated, "the generated model")
    )

    def maker(shape: tuple[int, ...]):
        return lambda: torch.randn(shape).mul_(0.02).add_(len(shape) == 1).bfloat16()

    folder.mkdir()
    write_shards(folder, {name: maker(held.shape) for name, held in layout.items()})
    (folder / "config.json").write_text(json.dumps(stated))
    ByteTokenizer().save_hf(folder)


def measure(*words: object) -> tuple[float, float]:
    """Peak resident GB and seconds of a Python process."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, words)], stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"failed: {words}")
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_maxrss * unit / 1e9, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--num-layers", type=int, default=10)
    parser.add_argument("--hidden-size", type=int, default=4096, help="a multiple of 256")
    parser.add_argument("--vocab-size", type=int, default=32000)
    parser.add_argument("--num-experts", type=int, default=0, help="at least 8")
    parser.add_argument("--scratch", help="where the models are written")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        source = Path(scratch, "generated")
        # A child's peak starts at its parent's size, so this process must stay small.
        generator = multiprocessing.Process(target=generate, args=(args, source))
        generator.start()
        generator.join()
        if generator.exitcode:
            sys.exit("the model could not be generated")
        size = sum(path.stat().st_size for path in source.iterdir()) / 1e9
        peer, seconds = measure("-c", PEER, source, Path(scratch, "peer"))
        shutil.rmtree(Path(scratch, "peer"))
        rows = [("transformers, load and save", peer, seconds)]
        steps = [
            ("Hugging Face to ours", ["native"]),
            ("ours to Megatron, tensor size 2", ["megatron", "--tensor-model-parallel-size", 2]),
            ("Megatron to Hugging Face", ["hf"]),
        ]
        if args.num_experts:  # Megatron-DeepSpeed has no place for them.
            steps[1:] = [("ours to Hugging Face", ["hf"])]
        for title, flags in steps:
            output = Path(scratch, flags[0])
            paths = ["--input", source, "--output", output]
            rows.append((title, *measure("-m", "megatron_lite", "convert", *paths, "--to", *flags)))
            shutil.rmtree(source)
            source = output

    print(f"A model of {size:.2f} GB\n{'':34}{'peak GB':>8}{'of peer':>9}{'seconds':>9}")
    for title, peak, seconds in rows:
        print(f"{title:34}{peak:8.2f}{peak / peer:8.2f}x{seconds:9.0f}")


if __name__ == "__main__":
    main()
