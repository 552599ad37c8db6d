"""pretrain.py, with gloo's workers at the lowest priority at the end, so that they run late."""

import os
import sys

from megatron_lite import main
from megatron_lite.engine.gloo import threads_named
from megatron_lite.training import job

on_first_rank = job.on_first_rank


def last_collective(*arguments):
    workers = [thread for thread, _ in threads_named("pt_gloo_runloop")]
    assert workers
    core = [min(os.sched_getaffinity(0))]
    os.sched_setaffinity(0, core)
    for worker in workers:
        os.sched_setaffinity(worker, core)
        os.sched_setscheduler(worker, os.SCHED_IDLE, os.sched_param(0))
    on_first_rank(*arguments)


job.on_first_rank = last_collective
sys.exit(main(["train", *sys.argv[1:]]))
