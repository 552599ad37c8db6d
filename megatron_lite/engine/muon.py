"""Muon's rule for unsharded matrices, applied to ZeRO's partitions of tensor-parallel pieces.

Each matrix has one worker among the ranks of its stage. Its runs travel there in an all-to-all,
and the result returns in another. That happens in rounds, which bounds the memory.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.config.buffers import bucket_elements
from megatron_lite.config.sections.optimizer import OptimizerConfig
from megatron_lite.engine.shards import Shard
from megatron_lite.model.spec import TensorSpec
from megatron_lite.optim.muon import MatrixRule
from megatron_lite.optim.muon_matrices import matrix_of
from megatron_lite.parallel.axes import TENSOR
from megatron_lite.parallel.mesh import Mesh


class Run(NamedTuple):
    """What one rank of the stage has of a tensor: elements of its tensor rank's piece."""

    name: str
    rank: int
    tensor_rank: int
    start: int
    length: int


class _Move(NamedTuple):
    sender: int
    receiver: int
    run: Run


class _Round(NamedTuple):
    """This rank's part of it."""

    matrices: list[tuple[TensorSpec, list[str]]]  # that it works on, and the tensors in each
    to_workers: list[_Move]
    from_workers: list[_Move]


class ShardedMatrices:
    def __init__(
        self,
        shards: Mapping[str, Shard],
        specs: Mapping[str, TensorSpec],
        mesh: Mesh,
        config: OptimizerConfig,
    ) -> None:
        self._shards, self._specs, self._mesh, self._config = shards, specs, mesh, config
        self._plans: dict[tuple[int, ...], list[_Round]] = {}

    def map(self, values: Mapping[Tensor, Tensor], rule: MatrixRule) -> None:
        """Replace the matrices by what `rule` makes of them. `values` are by partition, and laid
        out like it. All ranks of the stage must call this together."""
        key = tuple(map(id, values))
        if key not in self._plans:
            self._plans[key] = self._plan(values)

        def at_home(run: Run) -> Tensor:
            shard = self._shards[run.name]
            return values[shard.partition][shard.in_partition]

        for part in self._plans[key]:
            self._run_round(part, at_home, rule)

    def _plan(self, partitions: Mapping[Tensor, Tensor]) -> list[_Round]:
        mesh, rank = self._mesh, self._mesh.stage.rank
        own = [
            Run(name, rank, mesh.tensor.rank, held.start, held.stop - held.start)
            for name, shard in self._shards.items()
            if shard.partition in partitions and (held := shard.in_piece).stop > held.start
        ]
        runs: dict[str, list[Run]] = defaultdict(list)
        for theirs in mesh.stage.gather_objects(own):
            for run in theirs:
                runs[matrix_of(run.name, self._config)].append(run)
        members = {name: sorted({run.name for run in parts}) for name, parts in runs.items()}
        specs = {name: self._stacked(tensors) for name, tensors in members.items()}

        limit, rounds = bucket_elements(on_cpu=mesh.device.type == "cpu"), list[_Round]()
        turn, filled = [0] * mesh.stage.size, [0] * mesh.stage.size  # by worker
        for name, worker in choose_workers(runs, specs, mesh.stage.size):
            if filled[worker] >= limit:
                turn[worker], filled[worker] = turn[worker] + 1, 0
            filled[worker] += math.prod(specs[name].shape)
            if turn[worker] == len(rounds):
                rounds.append(_Round([], [], []))
            part = rounds[turn[worker]]
            if worker == rank:
                part.matrices.append((specs[name], members[name]))
            for run in (run for run in runs[name] if rank in (run.rank, worker)):
                part.from_workers.append(_Move(worker, run.rank, run))
                # Of a matrix that is not split, the worker needs only one tensor rank's copy.
                if TENSOR in specs[name].split or run.tensor_rank == worker % mesh.tensor.size:
                    part.to_workers.append(_Move(run.rank, worker, run))
        return rounds

    def _stacked(self, names: list[str]) -> TensorSpec:
        first, rows = self._specs[names[0]], sum(self._specs[name].shape[0] for name in names)
        return replace(first, shape=(rows, *first.shape[1:]))

    def _run_round(self, part: _Round, at_home: Callable[[Run], Tensor], rule: MatrixRule) -> None:
        batches: list[tuple[TensorSpec, Tensor]] = []  # [matrices, pieces, elements of a piece]
        pieces: dict[str, Tensor] = {}
        for spec, alike in groupby(part.matrices, lambda matrix: matrix[0]):
            members = [names for _, names in alike]
            count = self._mesh.tensor.size if TENSOR in spec.split else 1
            shape = len(members), count, math.prod(spec.shape) // count
            batches.append((spec, torch.empty(shape, device=self._mesh.device)))
            for names, matrix in zip(members, batches[-1][1], strict=True):
                sizes = [math.prod(self._specs[name].shape) // count for name in names]
                pieces |= zip(names, matrix.split(sizes, dim=1), strict=True)

        def at_worker(run: Run) -> Tensor:
            whole = pieces[run.name]
            return whole[run.tensor_rank % len(whole)].narrow(0, run.start, run.length)

        self._exchange(part.to_workers, at_home, at_worker)
        for spec, batch in batches:
            cut = spec.split.get(TENSOR, 0)
            piece_shape = [-1 if dimension == cut else n for dimension, n in enumerate(spec.shape)]
            joined = batch.unflatten(2, piece_shape).movedim(1, 1 + cut)
            joined.copy_(rule(joined.reshape(-1, *_matrix_shape(spec))).reshape(joined.shape))
        self._exchange(part.from_workers, at_worker, at_home)

    def _exchange(
        self, moves: list[_Move], source: Callable[[Run], Tensor], target: Callable[[Run], Tensor]
    ) -> None:
        ranks = self._mesh.stage
        outgoing, incoming = ([list[Run]() for _ in range(ranks.size)] for _ in range(2))
        for sender, receiver, run in moves:
            if sender == receiver:
                target(run).copy_(source(run))
            elif sender == ranks.rank:
                outgoing[receiver].append(run)
            else:
                incoming[sender].append(run)
        if ranks.size == 1:
            return
        sent, sent_sizes, parts = self._buffer_for(outgoing)
        for run, part in parts:
            part.copy_(source(run))
        received, received_sizes, parts = self._buffer_for(incoming)
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, ranks.process_group)
        for run, part in parts:
            target(run).copy_(part)

    def _buffer_for(
        self, by_rank: list[list[Run]]
    ) -> tuple[Tensor, list[int], Iterator[tuple[Run, Tensor]]]:
        """The buffer, its size for each rank, and each run's part of it."""
        sizes = [sum(run.length for run in runs) for runs in by_rank]
        flat = torch.empty(sum(sizes), device=self._mesh.device)
        runs = [run for runs in by_rank for run in runs]
        return flat, sizes, zip(runs, flat.split([run.length for run in runs]), strict=True)


def choose_workers(
    runs: Mapping[str, Sequence[Run]], specs: Mapping[str, TensorSpec], ranks: int
) -> Iterator[tuple[str, int]]:
    """The costliest tensors first. Each goes to the rank that has most of it and room within an
    equal share of the work, so that little travels; if there is none, to the least busy rank."""
    costs = {name: newton_schulz_cost(specs[name]) for name in runs}
    share, loads = sum(costs.values()) / ranks, [0] * ranks
    for name in sorted(runs, key=lambda name: (-costs[name], specs[name].shape)):
        with_room = [run for run in runs[name] if loads[run.rank] + costs[name] <= share]
        if with_room:
            worker = min(with_room, key=lambda run: (-run.length, loads[run.rank])).rank
        else:
            worker = loads.index(min(loads))
        loads[worker] += costs[name]
        yield name, worker


def newton_schulz_cost(spec: TensorSpec) -> int:
    """The multiplications in one iteration."""
    short, long = sorted(_matrix_shape(spec))
    return spec.matrices * short * short * (2 * long + short)


def _matrix_shape(spec: TensorSpec) -> tuple[int, int]:
    """A convolution's [out, in, width] is one matrix, [out, in * width]."""
    columns = math.prod(spec.shape[1:]) if spec.matrices == 1 else spec.shape[-1]
    return math.prod(spec.shape) // spec.matrices // columns, columns
