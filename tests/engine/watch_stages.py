"""A rank that runs jobs, and notes its stages' passes and the buffers that they keep alive."""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path

from torch.multiprocessing.reductions import StorageWeakRef

from megatron_lite.engine import pipeline
from megatron_lite.engine.pipeline_stage import LeanStage
from tests.run_jobs import run_jobs

plain_run, plain_forward = pipeline.PipelineForwardBackward._run, LeanStage.forward_one_chunk
stages, buffers, counts = [], [], []
found = {"last_order": {}, "most_buffers": defaultdict(int)}


def run(self, batches, factors):
    stages.clear()
    counts.clear()
    outputs = plain_run(self, batches, factors)
    name = Path(self.config.checkpoint.save).name
    found["last_order"][name] = list(stages)
    found["most_buffers"][name] = max(found["most_buffers"][name], *counts)
    return outputs


def forward(self, *arguments, **options):
    stages.append(self.stage_index)
    buffers[:] = [buffer for buffer in buffers if not buffer.expired()]
    counts.append(len(buffers))
    return plain_forward(self, *arguments, **options)


def watched(plain):
    def method(self, operations):
        buffers.extend(StorageWeakRef(each.tensor.untyped_storage()) for each in operations)
        return plain(self, operations)

    return method


def receipts(self, infos, plain=LeanStage._get_recv_ops):
    return watched(lambda _, operations: operations)(self, plain(self, infos))


if __name__ == "__main__":
    pipeline.PipelineForwardBackward._run, LeanStage.forward_one_chunk = run, forward
    LeanStage._left_to_send, LeanStage._get_recv_ops = watched(LeanStage._left_to_send), receipts
    run_jobs()
    Path(sys.argv[1]).with_name(f"stages{os.environ['RANK']}.json").write_text(json.dumps(found))
