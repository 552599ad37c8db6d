"""megatron-lite train"""

import functools
import logging
import os
import socket
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NoReturn

from megatron_lite.cli.failures import BAD_INPUT, EXPECTED_ERRORS, message_of, status_of
from megatron_lite.config.parsing.load import TrainRequest, read_train_request
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.launch import Launch, detect_launch
from megatron_lite.runtime.tracer import PerformanceTracer

logger = logging.getLogger(__name__)

# A launcher kills all ranks when one exits, so the silent ones give the speaker time.
GRACE_SECONDS = 3


def run(argv: Sequence[str]) -> None:
    launch = detect_launch()
    if sys.platform == "darwin":  # Apple's GPU has no float64, in which ranks sum their counts.
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if launch.rank > 0:
        logging.getLogger("megatron_lite").setLevel(logging.ERROR)
    try:
        request = read_train_request(argv)
        for notice in request.notices:
            logger.info("%s", notice)
        for warning in request.warnings:
            logger.warning("%s", warning)
        if request.dry_run:
            _dry_run(request, launch)
            return
    except UserError:
        if launch.rank == 0:
            raise
        time.sleep(GRACE_SECONDS)  # Every rank has the same flags, and rank 0 names their faults.
        sys.exit(BAD_INPUT)

    try:
        _train(request, launch)
    except (Exception, KeyboardInterrupt) as error:
        if launch.world_size == 1:
            raise
        _end_this_rank(error, launch)


def _dry_run(request: TrainRequest, launch: Launch) -> None:
    from megatron_lite.planner import describe_plan
    from megatron_lite.planner.unchecked import unchecked_plan
    from megatron_lite.training.prepare import prepare_run

    if launch.rank > 0:
        return
    world_size = request.world_size or launch.world_size
    if (description := unchecked_plan(request.config(), world_size, request.json)) is None:
        plan = prepare_run(request, world_size)
        description = describe_plan(plan, as_json=request.json, gpu_type=request.gpu_type)
    print(description)


def _train(request: TrainRequest, launch: Launch) -> None:
    from megatron_lite.training.determinism import deterministic_kernels
    from megatron_lite.training.prepare import prepare_run
    from megatron_lite.training.stopping import StopConditions

    config = request.config()
    make_plan = functools.partial(prepare_run, request, launch.world_size)
    stop = StopConditions(config.exit)
    with PerformanceTracer(config.logging.trace_dir, launch.rank) as tracer:
        plan = None
        if launch.world_size == 1:
            with tracer.span("dataset"):
                plan = make_plan({}, None)
        from megatron_lite.training.job import run_job

        with deterministic_kernels() if config.parallel.deterministic_mode else nullcontext():
            run_job(config, make_plan, launch, stop, tracer, plan)


def _end_this_rank(error: BaseException, launch: Launch) -> NoReturn:
    """Show the job's first error and no other. Python's own exit could wait on dead ranks."""
    from megatron_lite.engine.distributed import is_first_to_fail

    if is_first_to_fail():
        print(f"error: {describe_failure(error, launch.rank)}", file=sys.stderr, flush=True)
    time.sleep(GRACE_SECONDS)
    os._exit(status_of(error))


def describe_failure(error: BaseException, rank: int) -> str:
    from megatron_lite.engine.distributed import is_lost_contact

    if isinstance(error, EXPECTED_ERRORS):
        return message_of(error)
    host = socket.gethostname()
    if not is_lost_contact(error):
        return f"rank {rank} on {host} failed:\n{''.join(traceback.format_exception(error))}"
    # NCCL names the cause in its last lines. What follows those is a C++ stack.
    cause = str(error).partition("\nException raised from")[0].strip()
    if verdict := " ".join(getattr(error, "__notes__", ())):
        return (
            f"{verdict} After --distributed-timeout-minutes, rank {rank} lost contact with another "
            "rank and gave up. Run the same command again to resume from the last checkpoint."
        )
    return (
        f"rank {rank} lost contact with another rank: that one failed or was killed, or the "
        "network is down, or it was silent for longer than --distributed-timeout-minutes. Run the "
        f"same command again to resume from the last checkpoint. The cause, on {host}: {cause}"
    )
