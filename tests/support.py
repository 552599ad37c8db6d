"""Tiny data sets and real training jobs for tests."""

import json
import multiprocessing.connection
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil

from megatron_lite import main
from megatron_lite.data.indexed.file import IndexedWriter
from megatron_lite.runtime.launch import LOOPBACK, free_port

ROOT = Path(__file__).resolve().parents[1]
VOCAB_SIZE = 101  # It divides among no number of ranks.
EOD = VOCAB_SIZE - 1

GPT = {"num_layers": 3, "hidden_size": 32, "num_attention_heads": 4}
LLAMA = GPT | {
    "num_key_value_heads": 2,
    "ffn_hidden_size": 40,
    "swiglu": True,
    "normalization": "rmsnorm",
    "use_rotary_position_embeddings": True,
    "disable_bias_linear": True,
    "untie_embeddings_and_output_weights": True,
}
# DeepSeek's router after a dense layer, with every kind of balancing that ignores the layout.
EXPERTS = LLAMA | {
    "num_experts": 8,
    "moe_layer_freq": "[0]+[1]*2",
    "moe_ffn_hidden_size": 12,
    "moe_shared_expert_intermediate_size": 8,
    "moe_shared_expert_gate": True,
    "moe_router_score_function": "sigmoid",
    "moe_router_num_groups": 4,
    "moe_router_group_topk": 2,
    "moe_router_enable_expert_bias": True,
    "moe_router_bias_update_rate": 0.003,
    "moe_router_load_balancing_type": "seq_aux_loss",
    "moe_aux_loss_coeff": 0.05,
    "moe_z_loss_coeff": 0.01,
}


def write_corpus(prefix, seed=0, documents=300):
    """Documents of uneven length that count upwards with noise, which a model learns quickly."""
    random = np.random.default_rng(seed)
    with IndexedWriter(prefix, np.dtype(np.uint16)) as writer:
        for _ in range(documents):
            steps = random.choice([1, 1, 1, 2], random.integers(1, 40))
            writer.add_document([*((random.integers(EOD) + steps.cumsum()) % EOD), EOD])
    return prefix


def job(corpus, save, model=LLAMA, **options):
    """The arguments of `train` for a ten-step run. An option set to None is left out."""
    values = {
        **model,
        "data_path": corpus,
        "split": "80,10,10",
        "tokenizer_type": "NullTokenizer",
        "vocab_size": EOD,
        "seq_length": 16,
        "micro_batch_size": 2,
        "global_batch_size": 8,
        "train_iters": 10,
        "lr": 3e-3,
        "lr_decay_style": "cosine",
        "weight_decay": 0.1,
        "clip_grad": 0.3,
        "hidden_dropout": 0,
        "attention_dropout": 0,
        "make_vocab_size_divisible_by": 1,
        "log_interval": 1,
        "eval_interval": 5,
        "eval_iters": 2,
        "save": save,
        **options,
    }
    words = []
    for name, value in values.items():
        if value is not None and value is not False:
            given = value if isinstance(value, list) else [] if value is True else [value]
            words += ["--" + name.replace("_", "-"), *map(str, given)]
    return words


def train(arguments):
    """One rank, in this process."""
    assert main(["train", *arguments]) == 0


def _environments(count, environment=None):
    shared = os.environ | {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        **(environment or {}),
    }
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def start_ranks(count, arguments, logs, script=ROOT / "pretrain.py", environment=None):
    """Real processes that meet on loopback. Each one's output goes to <logs>/<rank>.log."""
    logs.mkdir(parents=True, exist_ok=True)
    processes = []
    for rank, own in enumerate(_environments(count, environment)):
        with (logs / f"{rank}.log").open("w") as log:
            command = [sys.executable, script, *arguments]
            processes.append(subprocess.Popen(command, env=own, stdout=log, stderr=log))
    return processes


def finish(processes, timeout=800):
    """The exit statuses. Whatever is left after the timeout is killed."""
    try:
        return [process.wait(timeout) for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()
                process.wait()


def output_of(logs):
    return "".join(path.read_text() for path in sorted(logs.glob("*.log")))


def _be_rank(command, environment, log):
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = [str(word) for word in command]
    runpy.run_path(sys.argv[0], run_name="__main__")


def run_on_ranks(
    count, jobs, folder, script=ROOT / "tests" / "run_jobs.py", environment=None, grace=60
):
    """Several jobs in one launch. Importing is most of a rank's cost, so the ranks are forked
    from a server that has done it. When one fails, the others get a while to end by themselves."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "jobs.json").write_text(json.dumps(jobs))
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(["megatron_lite.training.job", "tests.support"])
    command = [script, folder / "jobs.json"]
    ranks = [
        server.Process(target=_be_rank, args=(command, own, folder / f"{rank}.log"))
        for rank, own in enumerate(_environments(count, environment))
    ]
    try:
        for rank in ranks:
            rank.start()
        multiprocessing.connection.wait([rank.sentinel for rank in ranks], 3000)
        for rank in ranks:
            rank.join(grace)
    finally:
        for rank in filter(server.Process.is_alive, ranks):
            rank.kill()
            rank.join()
    return [rank.exitcode for rank in ranks]


def train_on_ranks(count, jobs, folder, script=ROOT / "tests" / "run_jobs.py", environment=None):
    statuses = run_on_ranks(count, jobs, folder, script, environment)
    assert statuses == [0] * count, output_of(folder)[-6000:]


def records(run, key="loss"):
    """The lines of metrics.jsonl that have this key."""
    lines = (Path(run) / "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if key in record]


def series(run, key="loss"):
    return [record[key] for record in records(run, key)]


def weights(run, tag=None):
    from megatron_lite.formats.checkpoint.store import find_checkpoint

    checkpoint = find_checkpoint(run, tag)
    return {name: checkpoint.weight(name) for name in checkpoint.names}
