"""The processes that share one preprocessing job: this one alone, or those of mpiexec."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.launch import Launch, mpi_world

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    world: Any = None  # an mpi4py communicator
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, launch: Launch) -> Self:
        # A process that a training rank starts inherits torch's variables, and is still alone.
        if launch.world_size == 1 or launch.launcher == "torch":
            return cls()
        world = mpi_world()
        if world.Get_size() != launch.world_size:
            raise UserError(
                f"{launch.world_size} ranks were started but mpi4py sees {world.Get_size()}. Start "
                "them with the mpiexec that mpi4py is built for, or run a single process."
            )
        return cls(world, world.Get_rank(), world.Get_size())

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result. If one fails they all raise, so that none waits for ever."""
        if self.world is None:
            return [work()]
        try:
            result = work()
        except Exception as error:
            if isinstance(error, UserError | OSError):
                logger.warning(f"rank {self.rank} stops; the others finish their shards: {error}")
                self.world.allgather((None, error))
            else:  # It may not survive pickling.
                self.world.allgather((None, RuntimeError(f"rank {self.rank} failed: {error!r}")))
            raise
        outcomes = self.world.allgather((result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], Result]) -> Result:
        """Rank 0 does it, and all get its result."""
        nothing: Any = None
        return self.each(work if self.rank == 0 else lambda: nothing)[0]
