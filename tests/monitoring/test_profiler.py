"""Traces of torch's profiler."""

import json

from megatron_lite.config.sections.logging import LoggingConfig
from megatron_lite.monitoring.profiler import Profiler


def test_the_torch_profiler_records_the_chosen_steps_on_the_chosen_ranks(tmp_path):
    import torch

    config = LoggingConfig(trace_dir=str(tmp_path), profile_steps=(2, 3), profile_ranks=(1,))
    for rank in range(2):
        with Profiler(config, rank) as profiler:
            for step in range(1, 5):
                profiler.step(step, lambda: torch.ones(9).exp())
                torch.ones(step).exp()
    (path,) = tmp_path.iterdir()
    events = json.loads(path.read_text())["traceEvents"]
    shapes = [event["args"]["Input Dims"] for event in events if event["name"] == "aten::exp"]
    assert path.name.startswith("rank1.") and shapes == [[[2]], [[3]], [[9]]]
