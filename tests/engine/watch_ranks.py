"""A rank that runs jobs, and prints what a cluster would make slow or unsafe."""

import functools

import huggingface_hub
import psutil
from deepspeed.ops.op_builder import builder
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.pipelining import Schedule1F1B

from megatron_lite.engine.forward_backward import ForwardBackward
from megatron_lite.engine.pipeline import PipelineForwardBackward
from megatron_lite.engine.pipeline_stage import LeanStage
from megatron_lite.training import models
from megatron_lite.training.plan import prepare
from tests.run_jobs import run_jobs

compiler = CompileCounterWithBackend("aot_eager")


def report(name, value):
    print(f"seen {name} {value}", flush=True)


def before(owner, name, action):
    original = getattr(owner, name)

    @functools.wraps(original)
    def watched(*arguments, **options):
        action(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, watched)


def watch_step(*_):
    for connection in psutil.Process().net_connections():
        if connection.status == psutil.CONN_LISTEN:
            report("listens", connection.laddr.ip)


def watch_buffers(stage, *_, **__):
    receipts = [*stage.args_recv_info.values(), *stage.grad_recv_info.values()]
    buffers = [getattr(info, "buffer", None) for infos in receipts for info in infos]
    report("buffers", sum(b is not None and not b.is_meta and b.numel() > 0 for b in buffers))


def counting_graphs(run):
    def counted(*arguments, **options):
        graphs = compiler.frame_count
        run(*arguments, **options)
        report("graphs_before", graphs)
        report("graphs_during", compiler.frame_count - graphs)

    return counted


def watch_planning(request, world_size, damaged, listing=None):
    report("opens_every_file", listing is None)
    report("may_ask_hub", not huggingface_hub.is_offline_mode())


if __name__ == "__main__":
    models.COMPILE_BACKEND = compiler
    before(builder, "probe_is_compatible", lambda _: report("probe", 1))
    Schedule1F1B.step = counting_graphs(Schedule1F1B.step)
    before(LeanStage, "backward_one_chunk", watch_buffers)
    before(prepare, "prepare_run", watch_planning)
    for kind in (ForwardBackward, PipelineForwardBackward):
        before(kind, "train", watch_step)
    run_jobs()
