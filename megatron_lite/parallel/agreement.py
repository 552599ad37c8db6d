"""Work that each rank does alone, such as tokenizing, and that may fail or take hours on one."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.errors import Problems

Result = TypeVar("Result")
HEARTBEAT_SECONDS = 0.5


def on_every_rank(mesh: Mesh, action: Callable[[], Result]) -> Result:
    """The action's result; or, on all ranks, one UserError with what went wrong on any.

    The ranks keep asking each other who is still busy. So none times out while another works, and
    a dead rank or link is still noticed. The action itself must not use a collective.
    """
    done = threading.Event()
    all_done: Future[None] = Future()

    def keep_in_touch() -> None:
        try:
            if mesh.device.type != "cpu":  # Each thread has a current device of its own.
                torch.accelerator.set_device_index(mesh.device)
            while mesh.total([not done.wait(HEARTBEAT_SECONDS)], mesh.world) != [0]:
                pass
            all_done.set_result(None)
        except RuntimeError as error:
            all_done.set_exception(error)

    threading.Thread(target=keep_in_touch, daemon=True).start()
    results, own = [], Problems()
    try:
        with own.collect():
            results.append(action())
    finally:
        done.set()
    all_done.result()
    if mesh.total([len(own.messages)], mesh.world) != [0]:
        _raise_on_all(mesh.world.gather_objects(own.messages))
    return results[0]


def on_first_rank(mesh: Mesh, action: Callable[[], None]) -> None:
    on_every_rank(mesh, action if mesh.world.rank == 0 else lambda: None)


def _raise_on_all(messages_by_rank: list[list[str]]) -> None:
    problems = Problems()
    ranks_by_message: dict[str, list[int]] = {}
    for rank, messages in enumerate(messages_by_rank):
        for message in dict.fromkeys(messages):
            ranks_by_message.setdefault(message, []).append(rank)
    for message, affected in ranks_by_message.items():
        everywhere = len(affected) == len(messages_by_rank) or affected == [0]
        more = f" and {len(affected) - 1} more" if len(affected) > 1 else ""
        problems.add(message if everywhere else f"On rank {affected[0]}{more}: {message}")
    problems.raise_if_any()
