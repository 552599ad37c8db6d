"""Which of torch's schedules runs a step."""

import logging
from collections.abc import Callable
from typing import Any

from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe
from torch.distributed.pipelining.schedules import (
    FORWARD,
    FULL_BACKWARD,
    _Action,
    _PipelineScheduleRuntime,
)

from megatron_lite.parallel.pipeline_order import PipelineOrder

# At any error it would bury the cause under a line for each pass of the step, on every rank.
logging.getLogger("torch.distributed.pipelining.schedules").setLevel(logging.CRITICAL)


def build_schedule(stages: list[Any], order: PipelineOrder, loss: Callable[..., Any] | None) -> Any:
    count = order.micro_batches
    if order.chunks == 1:
        # With fewer micro-batches than stages, 1F1B would never reach its steady state.
        kind = Schedule1F1B if count >= order.ranks else ScheduleGPipe
        return kind(stages[0], count, loss, scale_grads=False)
    # torch's ScheduleInterleaved1F1B is this runtime with equal groups of a size of its choosing,
    # so it refuses some counts. The runtime itself puts the messages in an order that is safe.
    schedule = _PipelineScheduleRuntime(stages, count, loss, scale_grads=False)
    schedule.pipeline_order = actions_by_rank(order)
    schedule._prepare_schedule_with_comms(schedule.pipeline_order)
    return schedule


def actions_by_rank(order: PipelineOrder) -> dict[int, list[_Action | None]]:
    return {
        rank: [
            _Action(chunk * order.ranks + rank, FORWARD if is_forward else FULL_BACKWARD, index)
            for is_forward, chunk, index in order.passes(rank)
        ]
        for rank in range(order.ranks)
    }
