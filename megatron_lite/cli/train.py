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
from typing import TYPE_CHECKING, NoReturn

from megatron_lite.cli.failures import BAD_INPUT, EXPECTED_ERRORS, message_of, status_of
from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.config.request import TrainRequest
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.launch import Launch, detect_launch
from megatron_lite.runtime.tracer import PerformanceTracer

if TYPE_CHECKING:
    from megatron_lite.training.stopping import StopConditions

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
        requests = read_requests(argv)
        for notice in dict.fromkeys(each for request in requests for each in request.notices):
            logger.info("%s", notice)
        for warning in dict.fromkeys(each for request in requests for each in request.warnings):
            logger.warning("%s", warning)
        if requests[0].dry_run:
            _dry_run(requests, launch)
            return
    except UserError:
        if launch.rank == 0:
            raise
        time.sleep(GRACE_SECONDS)  # Every rank has the same flags, and rank 0 names their faults.
        sys.exit(BAD_INPUT)

    try:
        _train(requests, launch)
    except (Exception, KeyboardInterrupt) as error:
        if launch.world_size == 1:
            raise
        _end_this_rank(error, launch)


def _dry_run(requests: Sequence[TrainRequest], launch: Launch) -> None:
    from megatron_lite.planner import describe_plan, describe_stages
    from megatron_lite.planner.unchecked import unchecked_plan
    from megatron_lite.training.plan.prepare import prepare_run
    from megatron_lite.training.plan.recipe import plan_stages

    if launch.rank > 0:
        return
    first = requests[0]
    world_size = first.world_size or launch.world_size
    if (unchecked := unchecked_plan(first.config(), world_size, first.json)) is not None:
        if first.stage:
            logger.warning("The stages after %s were NOT checked.", first.stage.name)
        print(unchecked)
    elif first.stage:
        plans = plan_stages(requests, world_size)
        print(describe_stages(plans, as_json=first.json, gpu_type=first.gpu_type))
    else:
        plan = prepare_run(first, world_size)
        print(describe_plan(plan, as_json=first.json, gpu_type=first.gpu_type))


def _train(requests: Sequence[TrainRequest], launch: Launch) -> None:
    from megatron_lite.training.determinism import deterministic_kernels
    from megatron_lite.training.plan.recipe import plan_stages
    from megatron_lite.training.stopping import StopConditions

    stop = StopConditions(requests[0].config().exit)
    if requests[0].stage is None:
        _run(requests[0], launch, stop)
        return
    if launch.world_size == 1:
        plan_stages(requests, 1)
    from megatron_lite.training.recipe_job import run_recipe

    is_exact = any(request.config().parallel.deterministic_mode for request in requests)
    with deterministic_kernels() if is_exact else nullcontext():
        run_recipe(requests, launch, stop, lambda request: _run(request, launch, stop))


def _run(request: TrainRequest, launch: Launch, stop: "StopConditions") -> bool:
    from megatron_lite.training.determinism import deterministic_kernels
    from megatron_lite.training.plan.prepare import prepare_run

    config = request.config()
    make_plan = functools.partial(prepare_run, request, launch.world_size)
    with PerformanceTracer(config.logging.trace_dir, launch.rank) as tracer:
        plan = None
        if launch.world_size == 1:
            with tracer.span("dataset"):
                plan = make_plan({}, None)
        from megatron_lite.training.job import run_job

        with deterministic_kernels() if config.parallel.deterministic_mode else nullcontext():
            return run_job(config, make_plan, launch, stop, tracer, plan)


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
