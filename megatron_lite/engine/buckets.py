"""Parameters that lie end to end in one buffer, of which each replica owns an equal run.

A collective here starts at once, and returns the function that waits for it. NCCL runs it on a
stream of its own, after all that the current stream was given before, and waiting holds up only
the current stream. So a buffer must stay alive, and unchanged, until that wait.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_lite.engine import gloo
from megatron_lite.parallel.mesh import Group

ALIGNMENT = 64  # elements. A GPU's fastest kernels need aligned pointers.
Wait = Callable[[], object]


@dataclass(frozen=True)
class Kind:
    """What the parameters of a bucket must have in common."""

    replicas: Group  # who hold these weights, sum their gradients and shard their state
    is_split: bool  # among tensor ranks
    in_norm: bool  # The gradient norm leaves out copies on other tensor ranks and stages.
    tied: str | None = None  # A tensor that other stages hold too has a bucket to itself.


class Bucket:
    def __init__(self, members: list[nn.Parameter], kind: Kind, *, offload: bool) -> None:
        """Moves the members into `weights`, without their values."""
        self.kind, ranks = kind, kind.replicas
        *starts, end = accumulate((_aligned(member.numel()) for member in members), initial=0)
        self.starts = dict(zip(members, starts, strict=True))
        length = _aligned(-(-end // ranks.size))
        self.own = slice(ranks.rank * length, (ranks.rank + 1) * length)
        self.weights = members[0].new_zeros(ranks.size * length)
        for member in members:
            member.data = self.view(member, self.weights)

        # The master weights, which the optimizer steps. In fp32 they are the weights themselves.
        own = self.weights[self.own]
        self.partition = nn.Parameter(torch.zeros(length) if offload else own.float())
        self.sums: Tensor | None = None  # this rank's fp32 gradients, laid out like `weights`

    def view(self, member: nn.Parameter, flat: Tensor) -> Tensor:
        return flat.narrow(0, self.starts[member], member.numel()).view(member.shape)

    def open_sums(self) -> Tensor:
        if self.sums is None:
            self.sums = torch.zeros_like(self.weights, dtype=torch.float32)
        return self.sums

    def reduce_scatter(self, sums: Tensor) -> Wait:
        """Make this rank's run of `sums` the total over the replicas."""
        ranks = self.kind.replicas
        if ranks.size == 1 or _is_gloo(ranks):
            return gloo.reduce_scatter_in_place(sums, ranks)
        group = ranks.process_group
        return dist.reduce_scatter_tensor(sums[self.own], sums, group=group, async_op=True).wait

    @torch.no_grad()
    def all_gather(self) -> Wait:
        """Make `weights` the replicas' master weights."""
        ranks, own = self.kind.replicas, self.weights[self.own]
        if own.data_ptr() != self.partition.data_ptr():
            own.copy_(self.partition)
        if ranks.size == 1 or _is_gloo(ranks):
            return gloo.all_gather_in_place(self.weights, ranks)
        group = ranks.process_group
        return dist.all_gather_into_tensor(self.weights, own, group=group, async_op=True).wait


def cut_into_buckets(
    parameters: Iterable[nn.Parameter], kind_of: Callable[[nn.Parameter], Kind], limit: int
) -> Iterator[tuple[list[nn.Parameter], Kind]]:
    """Runs of one kind, of at most `limit` elements unless a single parameter has more."""
    filling: dict[Kind, list[nn.Parameter]] = {}
    for parameter in parameters:
        kind = kind_of(parameter)
        members = filling.setdefault(kind, [])
        if members and sum(member.numel() for member in members) + parameter.numel() > limit:
            yield members, kind
            members = filling[kind] = []
        members.append(parameter)
    yield from ((members, kind) for kind, members in filling.items())


def _is_gloo(ranks: Group) -> bool:
    return dist.get_backend(ranks.process_group) == "gloo"


def _aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT
