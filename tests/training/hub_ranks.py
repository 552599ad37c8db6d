"""Two ranks that find a model on the hub, whose main branch moves after the first has read it."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import constants

from megatron_lite import UserError
from megatron_lite.config.sections.data import DataConfig
from megatron_lite.engine.gloo import wait_for_idle_workers
from megatron_lite.formats.hf.files import ModelFiles
from megatron_lite.parallel.axes import CONTEXT, PIPELINE, TENSOR
from megatron_lite.parallel.mesh import build_mesh
from megatron_lite.training.startup import plan_on_every_rank

OLD, NEW = "a" * 40, "b" * 40


def point_main_at(cache, commit):
    model = cache / "models--me--model"
    for name, text in ((f"snapshots/{commit}/config.json", "{}"), ("refs/main", commit)):
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).write_text(text)


def planned_commit(mesh, cache):
    def make_plan(*_):
        (files := ModelFiles("me/model")).config()
        point_main_at(cache, NEW)
        return SimpleNamespace(commit=files.revision, datasets=SimpleNamespace(listing=None))

    constants.HF_HUB_CACHE = str(cache)
    return plan_on_every_rank(make_plan, DataConfig(), mesh, {}).commit


def main():
    dist.init_process_group("gloo")
    folder, rank = Path(json.loads(Path(sys.argv[1]).read_text())), dist.get_rank()
    mesh = build_mesh(torch.device("cpu"), {PIPELINE: 1, TENSOR: 1, CONTEXT: 1})
    constants.HF_HUB_OFFLINE = True
    point_main_at(folder / str(rank), (OLD, NEW)[rank])
    with pytest.raises(UserError, match="hosts found different commits of me/model"):
        planned_commit(mesh, folder / str(rank))
    if rank == 0:
        point_main_at(folder / "shared", OLD)
    assert planned_commit(mesh, folder / "shared") == OLD
    assert ModelFiles("me/model").find("config.json").parent.name == NEW, "a later run is free"
    dist.destroy_process_group()
    wait_for_idle_workers()


if __name__ == "__main__":
    main()
