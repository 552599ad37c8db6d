"""Agreeing on a plan and a checkpoint among many ranks, without each doing all of the work."""

import logging
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants as hub

from megatron_lite.config.sections.data import DataConfig
from megatron_lite.datasets import Listing
from megatron_lite.formats.checkpoint.format import DamagedCheckpoint
from megatron_lite.formats.checkpoint.store import Checkpoint, checkpoint_folders, pinned
from megatron_lite.parallel.agreement import on_every_rank
from megatron_lite.parallel.mesh import Group, Mesh
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.hub import pinned_commits, pinning_commits
from megatron_lite.training.plan.prepare import RunPlan
from megatron_lite.training.plan.start import Start

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
MakePlan = Callable[[Mapping[Path, str], Listing | None], RunPlan]  # `prepare_run` for this job


@pinning_commits()
def plan_on_every_rank(
    make_plan: MakePlan, data: DataConfig, ranks: Mesh, damaged: Mapping[Path, str]
) -> RunPlan:
    """Rank 0 opens every indexed file, and tells the others what it found."""
    world, plan = ranks.world, None
    if not data.train_data:  # Raw text goes to a cache, which a host may own.
        plan = on_every_rank(ranks, lambda: make_plan(damaged, None) if world.rank == 0 else None)
    listing = world.from_first(plan.datasets.listing if plan else None)
    return asking_hub_once_a_host(ranks, lambda: plan or make_plan(damaged, listing))


def asking_hub_once_a_host(mesh: Mesh, action: Callable[[], Result]) -> Result:
    """A host's first rank runs the action; then the others do, from what it left in the cache."""
    cache = (socket.gethostname(), hub.HF_HUB_CACHE)
    is_first = mesh.world.gather_objects(cache).index(cache) == mesh.world.rank
    results = on_every_rank(mesh, lambda: [action()] if is_first else [])
    _share_commits(mesh.world)
    was_offline = hub.HF_HUB_OFFLINE
    hub.HF_HUB_OFFLINE = True
    try:
        return on_every_rank(mesh, lambda: results[0] if is_first else action())
    finally:
        hub.HF_HUB_OFFLINE = was_offline


def _share_commits(world: Group) -> None:
    """A branch may move on the hub, or in a cache that other jobs use, while the ranks plan."""
    agreed: dict[str, str] = {}
    for found in world.gather_objects(pinned_commits()):
        for model, commit in found.items():
            if agreed.setdefault(model, commit) != commit:
                raise UserError(
                    f"The hosts found different commits of {model}: {agreed[model]} and {commit}. "
                    f"Launch again. If they are offline, first run `hf download {model}` on each."
                )
    pinned_commits().update(agreed)


def with_complete_start(plan: RunPlan, make_plan: MakePlan, ranks: Mesh, thorough: bool) -> RunPlan:
    """The plan, made again until it starts from the newest checkpoint that shows no damage.

    Loading checks the tensors, so files are read here only if `thorough` or if nothing else would.
    """
    damaged = dict(plan.start.damaged)
    while _is_outdated(plan, damaged, ranks) or _finds_damage(plan, damaged, ranks, thorough):
        plan = plan_on_every_rank(make_plan, plan.config.data, ranks, damaged)
        damaged |= plan.start.damaged
    for path, reason in damaged.items():
        if path.exists():
            logger.warning("%s is damaged (%s), so the one before it is used.", path, reason)
        else:
            logger.warning("%s is gone, as when its run prunes it, so another is used.", path)
    return plan


def _is_outdated(plan: RunPlan, damaged: dict[Path, str], ranks: Mesh) -> bool:
    """Whether the job before this one saved once more between our planning and our lock."""
    save, start = plan.config.checkpoint.save, plan.start
    folders = checkpoint_folders(Path(save)) if save else {}
    complete = [path for path in folders.values() if path not in damaged]
    planned = [start.source.path] if start.is_own and isinstance(start.source, Checkpoint) else []
    return ranks.total([complete[-1:] != planned], ranks.world) != [0]


def _finds_damage(plan: RunPlan, damaged: dict[Path, str], ranks: Mesh, thorough: bool) -> bool:
    source, world = plan.start.source, ranks.world
    if not isinstance(source, Checkpoint):
        return False
    at_end = plan.start.progress.iteration >= plan.batches.total_iterations
    sizes_only = source.manifest.has_index and not (thorough or at_end)

    def damage_in_own_share() -> str | None:
        files = source.files(with_optimizer=plan.start.with_optimizer)
        try:
            source.verify(files[world.rank :: world.size], sizes_only=sizes_only)
        except DamagedCheckpoint as error:
            return error.reason
        return None

    reasons = world.gather_objects(on_every_rank(ranks, damage_in_own_share))
    if reason := next(filter(None, reasons), None):
        damaged[source.path] = reason
    return reason is not None


@contextmanager
def pinned_start(start: Start, world: Group) -> Iterator[None]:
    """Another run may prune its checkpoint, so that is read through links that rank 0 holds."""
    source = start.source
    if start.is_own or not isinstance(source, Checkpoint):
        yield
        return
    with ExitStack() as stack:
        links = world.from_first(
            stack.enter_context(pinned(source)).path if world.rank == 0 else None
        )
        if links and links.is_dir():  # A network file system may not show it to this host yet.
            stack.callback(source.read_from, source.path)
            source.read_from(links)
        yield
        world.gather_objects(None)  # The links stay until the slowest rank has read them.
