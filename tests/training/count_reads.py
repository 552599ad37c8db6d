"""A rank that notes for each job how many elements it read or drew, over how many it holds."""

import json
import os
from pathlib import Path

from megatron_lite.engine.engine import Engine
from megatron_lite.formats.checkpoint import format
from megatron_lite.formats.tensor_files.stored import StoredTensor
from megatron_lite.model import initial_weights
from tests.run_jobs import run_jobs

if __name__ == "__main__":
    obtained, train_step = [], Engine.train_step

    def counting(owner, name, size):
        plain = getattr(owner, name)

        def counted(*arguments):
            result = plain(*arguments)
            if not ("describe" in name and ".partial" in str(arguments[0])):  # its own save
                obtained.append(size(result))
            return result

        setattr(owner, name, counted)

    def noting(engine, *arguments):
        if obtained:
            shards = engine.state.shards.by_name.values()
            held = sum(shard.in_piece.stop - shard.in_piece.start for shard in shards)
            with Path(os.environ["NOTES"], f"{engine.mesh.world.rank}.jsonl").open("a") as file:
                print(json.dumps(sum(obtained) / held), file=file)
            obtained.clear()
        return train_step(engine, *arguments)

    counting(StoredTensor, "read", lambda values: values.numel())
    counting(initial_weights, "initial_weight", lambda values: values.numel())
    counting(format, "describe_file", lambda file: file["bytes"] / 4)
    Engine.train_step = noting
    run_jobs()
