"""A Megatron job's progress, master weights and Adam state."""

import shutil
from pathlib import Path

import pytest
import torch

from megatron_lite.formats.checkpoint.store import write_checkpoint
from megatron_lite.formats.sources import open_source
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.runtime.errors import UserError
from tests.formats import megatron_files as files
from tests.formats.models import LLAMA, RandomModel, convert
from tests.support import finish, output_of, start_ranks

OPTIMIZER_FILE = "global_step2/bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODEL_FILE = "global_step2/mp_rank_00_model_states.pt"


@pytest.fixture
def job(reference_data, tmp_path):
    folder = shutil.copytree(reference_data / "megatron/mds-tp1-bf16", tmp_path / "job")
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o700)
    return folder


def everything(source):
    names = tensor_specs(source.model_config)
    keys = ("exp_avg", "exp_avg_sq")
    moments = [source.optimizer_tensor(name, key) for name in names for key in keys]
    return torch.cat([tensor.flatten() for tensor in [*map(source.weight, names), *moments]])


def test_progress_and_state_are_those_in_the_files(job):
    source = open_source(str(job))
    progress = source.progress
    assert (progress.iteration, progress.consumed_samples, progress.consumed_tokens) == (2, 4, 128)
    assert progress.schedule_samples == 4 and progress.data is None
    assert progress.schedule == {
        "max_lr": 0.001,
        "min_lr": 0.0,
        "lr_warmup_steps": 0,
        "lr_decay_steps": 20,
        "lr_decay_style": "linear",
    }
    assert (source.optimizer.name, source.optimizer.scalars) == ("adamw", {"step": 2})

    # DeepSpeed's slice mappings, which we do not read, put layer 0's MLP at 15,360.
    saved = files.load(job / OPTIMIZER_FILE.format(0))["optimizer_state_dict"]
    up = slice(15360 + 80 * 32, 15360 + 160 * 32)
    master = source.weight("layers.0.mlp.up.weight")
    assert master.flatten().equal(saved["single_partition_of_fp32_groups"][0][up])
    assert not master.equal(master.bfloat16().float())
    for key in ("exp_avg", "exp_avg_sq"):
        found = source.optimizer_tensor("layers.0.mlp.up.weight", key)
        assert found.flatten().equal(saved["base_optimizer_state"]["state"][0][key][up])


def test_our_format_keeps_the_state(job, tmp_path):
    assert convert(job, tmp_path / "ours", "native") == 0
    ours, theirs = open_source(str(tmp_path / "ours")), open_source(str(job))
    assert everything(ours).equal(everything(theirs))
    assert (ours.progress, ours.optimizer) == (theirs.progress, theirs.optimizer)


def repartition(job, ranks):
    model = files.load(job / MODEL_FILE)
    files.save(model | {"dp_world_size": ranks}, job / MODEL_FILE)
    for rank in reversed(range(ranks)):
        saved = files.load(job / OPTIMIZER_FILE.format(0))
        state = saved["optimizer_state_dict"]
        for group, master in enumerate(state["single_partition_of_fp32_groups"]):
            size = 2 * -(-len(master) // (2 * ranks))
            mine = slice(rank * size, (rank + 1) * size)
            state["single_partition_of_fp32_groups"][group] = master[mine]
            moments = state["base_optimizer_state"]["state"][group]
            for key in ("exp_avg", "exp_avg_sq"):
                moments[key] = torch.cat([moments[key], torch.zeros(2 * ranks)])[mine]
        files.save(saved, job / OPTIMIZER_FILE.format(rank))


def test_any_data_parallel_size_gives_the_same_state(job):
    before = everything(open_source(str(job)))
    repartition(job, 11)
    assert everything(open_source(str(job))).equal(before)

    (job / OPTIMIZER_FILE.format(10)).unlink()
    with pytest.raises(UserError, match=r"missing the shard .*zero_pp_rank_10"):
        open_source(str(job))
    assert open_source(str(job), training_state=False).optimizer is None


def test_the_state_of_tensor_ranks_and_stages_finds_its_tensors(reference_data, tmp_path):
    """The fixture has no optimizer files, so we make some: moments are multiples of weights."""
    folder = shutil.copytree(reference_data / "megatron/mds-tp2-pp2/global_step2", tmp_path / "s")
    folder.chmod(0o700)
    for rank in range(4):

        def flat(name, rank=rank):
            number, key = name.split(".", 1)
            layer = torch.load(folder / f"layer_0{number}-model_0{rank % 2}-model_states.pt")
            return layer[key].flatten()

        groups = files.load(folder / f"mp_rank_0{rank}_model_states.pt")["param_shapes"]
        masters = [torch.cat([flat(name) for name in shapes]) for shapes in groups]
        moments = {i: {"exp_avg": 2 * m, "exp_avg_sq": 4 * m} for i, m in enumerate(masters)}
        state = {
            "single_partition_of_fp32_groups": masters,
            "base_optimizer_state": {"state": moments, "param_groups": [{"step": 7}]},
        }
        path = folder / f"zero_pp_rank_0_mp_rank_0{rank}_optim_states.pt"
        files.save({"optimizer_state_dict": state}, path)
    source = open_source(str(folder))
    assert source.optimizer.scalars == {"step": 7}
    for name in tensor_specs(source.model_config):
        assert source.optimizer_tensor(name, "exp_avg").equal(2 * source.weight(name))
        assert source.optimizer_tensor(name, "exp_avg_sq").equal(4 * source.weight(name))


def test_master_weights_of_another_step_are_refused(job):
    saved = files.load(job / OPTIMIZER_FILE.format(0))
    saved["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].data += 0.01
    files.save(saved, job / OPTIMIZER_FILE.format(0))
    with pytest.raises(UserError, match="from another step or run"):
        open_source(str(job)).weight("layers.0.mlp.up.weight")


@pytest.mark.parametrize(
    ("args", "name"),
    [
        ({"optimizer": "adam"}, "adam"),
        ({"optimizer": "adam", "ds_fused_adam": True}, "adamw"),
        ({"optimizer": "ds.fusedlamb"}, None),
    ],
)
def test_the_optimizer_is_named_by_what_it_does(args, name, job):
    saved = files.load(job / MODEL_FILE)
    vars(saved["args"]).update(args)
    files.save(saved, job / MODEL_FILE)
    assert getattr(open_source(str(job)).optimizer, "name", None) == name


@pytest.mark.slow
def test_what_deepspeed_saves_on_three_ranks(tmp_path):
    from tests.formats.zero_job import CASES

    write_checkpoint(RandomModel(**LLAMA), tmp_path / "random", None)
    assert convert(tmp_path / "random", tmp_path / "start", "megatron") == 0
    script = Path(__file__).with_name("zero_job.py")
    statuses = finish(start_ranks(3, [tmp_path], tmp_path / "logs", script))
    assert statuses == [0, 0, 0], output_of(tmp_path / "logs")

    # The job's loss treats each number alone, so plain AdamW on our tensors has to agree with it.
    for case, settings in CASES.items():
        source = open_source(str(tmp_path / case))
        assert source.optimizer.scalars == {"step": 3}, case
        dtype = torch.bfloat16 if "bf16" in settings else torch.float32
        for name, start in RandomModel(**LLAMA).weights.items():
            master = start.to(dtype).float()
            optimizer = torch.optim.AdamW([master], lr=0.01)
            for _ in range(3):
                master.grad = master.to(dtype).float().cos()
                optimizer.step()
            close = (
                {"rtol": 0, "atol": 1e-6}
                if dtype == torch.float32
                else {"rtol": 0.02, "atol": 1e-4}
            )
            torch.testing.assert_close(source.weight(name), master, **close)
            for key in ("exp_avg", "exp_avg_sq"):
                found = source.optimizer_tensor(name, key)
                torch.testing.assert_close(found, optimizer.state[master][key], **close)
