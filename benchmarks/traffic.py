"""The bytes that a rank sends in a step, counted at the collectives, against each axis's formula.

    python benchmarks/traffic.py

A collective counts for what its best algorithm sends. Among n ranks, an all-gather or a
reduce-scatter sends (n - 1) / n of the full tensor, and an all-reduce twice that.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import runs
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LAYERS, WIDTH, KEY_WIDTH, TOP_K, SEQUENCE, MICRO_BATCHES = 8, 256, 128, 2, 64, 4
MODEL = {"num_layers": LAYERS, "hidden_size": WIDTH, "ffn_hidden_size": 704}
EXPERTS = {"num_experts": 16, "moe_router_topk": TOP_K, "moe_ffn_hidden_size": 64}
# The multiple of its input that a collective sends from one of n ranks.
SENT = {
    "allreduce": lambda n: 2 * (n - 1) / n,
    "allgather": lambda n: n - 1,
    "reducescatter": lambda n: (n - 1) / n,
    "alltoall": lambda n: (n - 1) / n,
    "broadcast": lambda n: (n - 1) / n,
    "send": lambda n: 1,
    "recv": lambda n: 0,
    "barrier": lambda n: 0,
}
ON_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)


class BytesSent(TorchDispatchMode):
    """By the name of the process group. It sees collectives below every Python wrapper."""

    def __init__(self) -> None:
        super().__init__()
        self.by_group: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, values: Any = (), options: Any = None):
        if operator.namespace == "megatron_lite":  # Our own operators hold collectives too.
            with self:
                return operator.redispatch(ON_CPU, *values, **options or {})
        name = operator.__name__.replace("_", "")
        is_helper = name.startswith(("waittensor", "wraptensor"))
        if operator.namespace in ("c10d", "_c10d_functional") and not is_helper:
            names = (argument.name for argument in operator._schema.arguments)
            self._count(name, dict(zip(names, values, strict=False)))
        return operator(*values, **options or {})

    def _count(self, name: str, given: dict[str, Any]) -> None:
        if "group_name" in given:
            group = _resolve_process_group(given["group_name"])
        else:
            group = dist.ProcessGroup.unbox(given["process_group"])
        [share] = (SENT[kind](group.size()) for kind in SENT if name.startswith(kind))
        if splits := given.get("input_split_sizes"):
            share = 1 - splits[group.rank()] / max(1, sum(splits))
        inputs = next(given[key] for key in given if key.startswith(("input", "tensor")))
        self.by_group[group.group_name] += share * sum(t.nbytes for t in tree_leaves(inputs))


def count_on_this_rank(jobs: list[list[str]]) -> None:
    """Write each job's last step to <run>.<rank>.json."""
    from megatron_lite import main
    from megatron_lite.engine.engine import Engine

    def counted(engine: Engine, *arguments: Any, step: Any = Engine.train_step) -> Any:
        with BytesSent() as sent:
            result = step(engine, *arguments)
        zero = {g.process_group.group_name for g in (engine.mesh.shards, engine.mesh.expert_shards)}
        weights = sum(sent.by_group[name] for name in zero)
        counts = {"weights": weights, "activations": sent.by_group.total() - weights}
        counts["parameters"] = engine.state.parameter_count()
        run = engine.config.checkpoint.save
        Path(f"{run}.{os.environ['RANK']}.json").write_text(json.dumps(counts))
        return result

    Engine.train_step = counted  # type: ignore[method-assign]
    for words in jobs:
        if status := main(["train", *words]):
            sys.exit(status)


def layouts(n: int, w: int) -> dict[str, tuple[dict[str, Any], str, float]]:
    """Each one's flags, what it sends, and the formula: bytes for each parameter of the model, or
    for each token of a replica's step. `w` is the bytes of a weight or an activation."""
    f, m, hidden = (n - 1) / n, MICRO_BATCHES, w * WIDTH
    tensor, pipeline = {"tensor_model_parallel_size": n}, {"pipeline_model_parallel_size": n}
    chunks = {"num_virtual_stages_per_pipeline_rank": 2}
    experts = EXPERTS | {"expert_model_parallel_size": n}
    # By default, tensors as small as some of this model's stay gathered.
    gather_all = {"zero_tuning": '{"stage3_param_persistence_threshold": 0}'}
    heads = 2 * w * (WIDTH + KEY_WIDTH)  # query, key, value and output
    return {
        "ZeRO-1": ({}, "weights", f * (4 + w)),
        "ZeRO-1, offloaded": ({"offload_optimizer": True}, "weights", f * (4 + w)),
        "ZeRO-2": ({"zero_stage": 2}, "weights", f * (4 * m + w)),
        "ZeRO-3": ({"zero_stage": 3} | gather_all, "weights", f * m * (4 + 2 * w)),
        "tensor": (tensor, "activations", f * hidden * (8 * LAYERS + 4)),
        "sequence": (
            tensor | {"sequence_parallel": True},
            "activations",
            f * hidden * (10 * LAYERS + 4),
        ),
        "context": ({"context_parallel_size": n}, "activations", f * 2 * LAYERS * heads / n),
        "pipeline": (pipeline, "activations", 2 * hidden * (n - 1) / n),
        "pipeline, 2 chunks": (pipeline | chunks, "activations", 2 * hidden * (2 * n - 1) / n),
        "expert": (experts, "activations", f * 4 * LAYERS * TOP_K * hidden),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, choices=(2, 4), default=4)
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--size", choices=("56m", "tiny"), default="56m", help="of the vocabulary")
    parser.add_argument("--layouts", nargs="+", choices=layouts(2, 2), default=list(layouts(2, 2)))
    options = parser.parse_args()
    n, bf16 = options.ranks, options.precision == "bf16"
    chosen = {label: layouts(n, 2 if bf16 else 4)[label] for label in options.layouts}
    common = MODEL | {"num_attention_heads": 8, "num_key_value_heads": 4, "bf16": bf16}
    common |= {"seq_length": SEQUENCE, "micro_batch_size": 1, "no_save_optim": True}
    with tempfile.TemporaryDirectory() as name:
        folder, jobs = Path(name), []
        for index, (label, (layout, kind, _)) in enumerate(chosen.items()):
            replicas = n if kind == "weights" or label == "expert" else 1
            # The first step has handshakes, and ZeRO-3 learns the order of the layers in it.
            job = common | layout | {"global_batch_size": MICRO_BATCHES * replicas}
            job |= {"train_iters": 2, "save": folder / str(index)}
            jobs.append(runs.timed_llama(folder, options.size, **job))
        runs.launch(
            [sys.executable, __file__, json.dumps(jobs)],
            n,
            {"COUNTS_TRAFFIC": "1", "DS_ACCELERATOR": "cpu"},
        )
        print(f"{'':20}MB sent  formula   ratio")
        for index, (label, (_, kind, formula)) in enumerate(chosen.items()):
            counts = [json.loads(path.read_text()) for path in folder.glob(f"{index}.*.json")]
            sent = statistics.mean(rank[kind] for rank in counts)
            formula *= counts[0]["parameters"] if kind == "weights" else MICRO_BATCHES * SEQUENCE
            print(f"{label:20}{sent / 1e6:7.2f}{formula / 1e6:9.2f}{sent / formula:8.3f}")


if __name__ == "__main__":
    if "COUNTS_TRAFFIC" in os.environ:
        count_on_this_rank(json.loads(sys.argv[1]))
    else:
        main()
