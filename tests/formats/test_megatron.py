"""Megatron's checkpoints in, against files that Megatron wrote."""

import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer

from megatron_lite.formats.megatron.names import megatron_tensors
from megatron_lite.formats.megatron.source import find_megatron
from megatron_lite.formats.sources import open_source
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.runtime.errors import UserError
from tests.formats import megatron_files as files
from tests.formats.models import (
    RandomModel,
    convert,
    gap,
    load_hf,
    logits,
    refusal,
    stored_tensors,
)

DEEPSPEED = ["mds-tp1", "mds-tp1-bf16", "mds-tp2", "mds-tp2-pp2"]
FIXTURES = [*DEEPSPEED, "legacy-tp2", "mcore-torch-tp2", "mcore-dist-0.12", "mcore-dist"]


@pytest.fixture
def copy_of(reference_data, tmp_path):
    def copy(name):
        folder = shutil.copytree(reference_data / "megatron" / name, tmp_path / "copy")
        for path in [folder, *folder.rglob("*")]:
            path.chmod(0o700)
        return folder

    return copy


@pytest.fixture
def tokenizer_flags(reference_data):
    return "--tokenizer-model", reference_data / "megatron/tokenizer.model"


@pytest.mark.parametrize("name", FIXTURES)
def test_a_real_checkpoint_gives_the_logits_of_its_writer(name, reference_data, tmp_path):
    folder = reference_data / "megatron" / name
    assert convert(folder, tmp_path / "out") == 0
    expected = load_file(folder / "expected.safetensors")
    found = logits(load_hf(tmp_path / "out"), expected["input_ids"])
    assert (found - expected["logits"]).abs().max() < 1e-4
    reference = SentencePieceProcessor(str(reference_data / "megatron/tokenizer.model"))
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.encode("To be, or not", add_special_tokens=False) == reference.encode(
        "To be, or not"
    )


def write_stages(model, folder, chunks, renames):
    """Two tensor ranks and two stages, each with `chunks` runs of layers. Ties the embedding."""
    args = files.gpt2_args(pipeline_model_parallel_size=2)
    for rank, stage in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        saved = {"args": args, "checkpoint_version": 3.0, "iteration": "release"}
        for chunk in range(chunks):
            layers = torch.arange(4).chunk(2 * chunks)[2 * chunk + stage].tolist()
            embedding = files.gpt2_embedding(model, rank)
            encoder = {
                f"layers.{local}.{name}": tensor
                for local, layer in enumerate(layers)
                for name, tensor in files.gpt2_layer(model, layer, rank).items()
            }
            part = {"language_model": {"encoder": encoder}}
            if 0 in layers:
                part["language_model"]["embedding"] = embedding
            if 3 in layers:
                encoder |= files.flatten(model.transformer.ln_f.state_dict(), "final_layernorm.")
                part["word_embeddings_for_head"] = embedding["word_embeddings"]
            part = files.flatten(part)
            for old, new in renames.items():
                part = {name.replace(old, new): tensor for name, tensor in part.items()}
            saved["model" if chunks == 1 else f"model{chunk}"] = part
        files.save(saved, folder / f"release/mp_rank_0{rank}_00{stage}/model_optim_rng.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text("release\n")


CORE_NAMES = {
    "language_model.encoder": "decoder",
    "language_model.": "",
    "word_embeddings_for_head": "output_layer",
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "post_attention_layernorm.": "mlp.linear_fc1.layer_norm_",
    "query_key_value": "linear_qkv",
    "dense_h_to_4h": "linear_fc1",
    "dense_4h_to_h": "linear_fc2",
    "dense": "linear_proj",
}


@pytest.mark.parametrize(
    ("chunks", "renames"),
    [
        (1, {}),
        (2, {"_layernorm": "_norm"}),
        (1, {"encoder": "transformer", "self_attention": "attention"}),
        (2, CORE_NAMES),
    ],
    ids=["legacy", "later legacy, interleaved", "very old", "core, interleaved"],
)
def test_a_gpt_in_pipeline_stages(chunks, renames, gpt2, tmp_path):
    write_stages(gpt2, tmp_path / "in", chunks, renames)
    assert convert(tmp_path / "in", tmp_path / "out") == 0
    assert gap(load_hf(tmp_path / "out"), gpt2) < 1e-6
    assert open_source(str(tmp_path / "in")).progress is None


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_with_numbered_layers_and_an_optimizer(gpt2, tmp_path):
    assert convert(gpt2.name_or_path, tmp_path / "one", "megatron") == 0
    saved = files.load(tmp_path / "one/global_step0/mp_rank_00_model_states.pt")
    tensors = files.flatten(saved.pop("module"))
    for old, new in CORE_NAMES.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    tensors["optimizer.state.exp_avg.output_layer.weight"] = torch.ones(3)
    dcp.save(tensors, checkpoint_id=tmp_path / "iter_0000000", no_dist=True)
    torch.save(saved, tmp_path / "iter_0000000/common.pt")
    assert gap(open_source(str(tmp_path / "iter_0000000")), gpt2) < 1e-4


def test_more_tensor_ranks_than_key_value_heads():
    config = RandomModel(num_key_value_heads=1).model_config
    fused = megatron_tensors(config, 384)["layers.0.self_attention.query_key_value.weight"]
    whole = torch.randn(48, 32)
    assert fused.extract("layers.0.attention.key.weight", list(whole.chunk(2))).equal(whole[32:40])


SHARDS = [
    ("mds-tp2", "global_step2/mp_rank_01_model_states.pt"),
    ("mds-tp2", "global_step2/mp_rank_00_model_states.pt"),
    ("mds-tp2-pp2", "global_step2/layer_03-model_01-model_states.pt"),
    ("legacy-tp2", "iter_0000002/mp_rank_01/model_optim_rng.pt"),
    ("mcore-dist", "iter_0000002/__1_0.distcp"),
    ("mcore-dist", "iter_0000002/.metadata"),
    ("mcore-dist-0.12", "iter_0000002/common.pt"),
]


@pytest.mark.parametrize(("name", "shard"), SHARDS)
def test_a_truncated_or_missing_shard_is_named(name, shard, copy_of, tmp_path, capsys):
    folder = copy_of(name)
    whole = (folder / shard).read_bytes()
    for kept in (len(whole) - 10, len(whole) // 2, 0):
        (folder / shard).write_bytes(whole[:kept])
        assert f"{shard} is truncated" in refusal(capsys, folder, tmp_path / "out")
    (folder / shard).unlink()
    assert shard.split("/", 1)[1] in refusal(capsys, folder, tmp_path / "out")


@pytest.mark.parametrize(("number", "named"), [(3, "layer_03"), (7, "output_layer.weight")])
def test_a_layer_that_no_rank_has_is_named(number, named, copy_of, tmp_path, capsys):
    folder = copy_of("mds-tp2-pp2")
    for path in folder.glob(f"*/layer_0{number}-*"):
        path.unlink()
    assert named in refusal(capsys, folder, tmp_path / "out")


class Foreign:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_names_a_foreign_function_runs_nothing(zipped, tmp_path, capsys):
    path = tmp_path / "in/mp_rank_00_model_states.pt"
    path.parent.mkdir()
    torch.save({"args": Foreign(tmp_path / "ran")}, path, _use_new_zipfile_serialization=zipped)
    assert "mkdir, which has no place" in refusal(capsys, path.parent, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_nvidias_vocabulary_comes_from_the_tokenizer(copy_of, tokenizer_flags, tmp_path, capsys):
    folder = copy_of("mcore-torch-tp2")
    assert "Pass --tokenizer-model" in refusal(capsys, folder, tmp_path / "out")
    assert convert(folder, tmp_path / "out", "hf", *tokenizer_flags) == 0
    assert len(stored_tensors(tmp_path / "out")["lm_head.weight"]) == 300


def drift(folder, name, ranks):
    for rank in ranks:
        path = folder / f"release/mp_rank_0{rank}_001/model_optim_rng.pt"
        saved = files.load(path)
        saved["model"][name] = saved["model"][name] * 2
        files.save(saved, path)


def test_a_tied_embedding_that_drifted_apart_keeps_both_copies(gpt2, tmp_path):
    write_stages(gpt2, tmp_path / "in", 1, {})
    drift(tmp_path / "in", "word_embeddings_for_head.weight", (0, 1))
    assert convert(tmp_path / "in", tmp_path / "out", "native") == 0
    ours = open_source(str(tmp_path / "out"))
    assert ours.weight("embedding.words.weight").equal(gpt2.transformer.wte.weight)
    assert ours.weight("head.output.weight").equal(2 * gpt2.transformer.wte.weight)


def test_a_pipelines_second_layer_file_of_a_tied_embedding_is_compared(gpt2, tmp_path):
    sizes = ["--pipeline-model-parallel-size", 2]
    assert convert(gpt2.name_or_path, tmp_path / "in", "megatron", *sizes) == 0
    step = tmp_path / "in/global_step0"
    saved = torch.load(step / "layer_01-model_00-model_states.pt")
    for factor in (1, 2):
        copy = {name: tensor * factor for name, tensor in saved.items()}
        torch.save(copy, step / "layer_07-model_00-model_states.pt")
        source = open_source(str(step))
        assert source.model_config.tied == (factor == 1)
    assert source.weight("head.output.weight").equal(2 * gpt2.transformer.wte.weight)


def test_tensor_ranks_whose_copies_differ_are_refused(gpt2, tmp_path, capsys):
    write_stages(gpt2, tmp_path / "in", 1, {})
    drift(tmp_path / "in", "language_model.encoder.final_layernorm.weight", (1,))
    message = refusal(capsys, tmp_path / "in", tmp_path / "out")
    assert "different copies of final_layernorm.weight" in message and "--first-copy" in message
    assert convert(tmp_path / "in", tmp_path / "out", "hf", "--first-copy") == 0
    assert gap(load_hf(tmp_path / "out"), gpt2) < 1e-6


def test_adams_state_in_rank_files_belongs_to_its_weights(reference_data):
    folder = reference_data / "megatron/legacy-tp2"
    source = open_source(str(folder))
    assert (source.optimizer.name, source.optimizer.scalars) == ("adamw", {"step": 2})
    ranks = [files.load(path)["optimizer"]["state"] for path in sorted(folder.glob("*/mp*/*.pt"))]
    places = {  # the parameter's number in Megatron's optimizer, and the axis that ranks split
        "embedding.words.weight": (0, 0),
        "layers.0.attention.output.weight": (2, 1),
        "layers.1.mlp.down.weight": (8, 1),
        "head.output.weight": (9, 0),
    }
    for key in ("exp_avg", "exp_avg_sq"):
        for name, (number, axis) in places.items():
            expected = torch.cat([state[number][key] for state in ranks], axis)[:300]
            assert source.optimizer_tensor(name, key).equal(expected)
        assert source.optimizer_tensor("layers.1.mlp_norm.weight", key).equal(ranks[0][13][key])
    # Only the embedding has rows that no token has touched, so it was not taken for the output.
    touched = {name: source.optimizer_tensor(name, "exp_avg_sq").any(1) for name in places}
    assert touched["head.output.weight"].all() and not touched["embedding.words.weight"].all()


def test_mixed_precision_state_in_pipeline_stages(gpt2, tmp_path):
    """Each moment is a multiple of its weight, so any that finds another weight shows."""
    write_stages(gpt2, tmp_path / "in", 2, {})
    for path in tmp_path.glob("in/release/*/*.pt"):
        saved = files.load(path)
        exact = [*saved["model0"].values(), *saved["model1"].values()]
        groups = [[weight for weight in exact if weight.ndim == rank] for rank in (2, 1)]
        numbers = iter(range(len(exact)))
        state = [{"exp_avg": 2 * w, "exp_avg_sq": 4 * w} for group in groups for w in group]
        inner = {
            "state": dict(enumerate(state)),
            "param_groups": [{"params": [next(numbers) for _ in g], "step": 7} for g in groups],
        }
        saved["optimizer"] = {"optimizer": inner, "fp32_from_fp16_params": groups}
        for chunk in ("model0", "model1"):
            saved[chunk] = {name: weight.bfloat16() for name, weight in saved[chunk].items()}
        saved["args"].optimizer = "adam"
        files.save(saved, path)
    source = open_source(str(tmp_path / "in"))
    assert (source.optimizer.name, source.optimizer.scalars) == ("adamw", {"step": 7})
    assert gap(source, gpt2) < 1e-4  # the master weights, since bf16 is further off
    for name in tensor_specs(source.model_config):
        assert source.optimizer_tensor(name, "exp_avg").equal(2 * source.weight(name))
        assert source.optimizer_tensor(name, "exp_avg_sq").equal(4 * source.weight(name))


@pytest.mark.parametrize(("name", "adds_bos"), [("mcore-dist", False), ("mcore-dist-0.12", True)])
def test_a_checkpoints_tokenizer_type_has_its_writers_meaning(
    name, adds_bos, copy_of, tokenizer_flags
):
    folder = copy_of(name)
    (folder / "iter_0000002/tokenizer").mkdir(exist_ok=True)
    shutil.copyfile(tokenizer_flags[1], folder / "iter_0000002/tokenizer/tokenizer.model")
    assert open_source(str(folder)).tokenizer().adds_bos == adds_bos


def test_another_file_under_the_name_of_the_runs_tokenizer_is_not_used(reference_data, copy_of):
    folder = copy_of("mds-tp2")
    (folder / "global_step2/tokenizer").mkdir()
    for file, size in [("megatron/tokenizer.model", 300), ("llama2-tokenizer.model", None)]:
        shutil.copyfile(reference_data / file, folder / "global_step2/tokenizer/tokenizer.model")
        assert getattr(open_source(str(folder)).tokenizer(), "vocab_size", None) == size


def test_the_tracker_or_a_flag_chooses_the_step(copy_of, tmp_path, capsys):
    folder = copy_of("mds-tp2")
    shutil.copytree(folder / "global_step2", folder / "global_step9")
    assert open_source(str(folder)).path.name == "global_step2"
    for tag in ("9", "global_step9"):
        assert open_source(str(folder), tag=tag).path.name == "global_step9"
    assert "global_step2, global_step9" in refusal(
        capsys, folder, tmp_path / "o", "hf", "--iteration", 5
    )


def test_a_tracker_whose_checkpoint_is_gone_is_no_empty_folder(copy_of, tmp_path):
    folder = copy_of("legacy-tp2")
    shutil.rmtree(folder / "iter_0000002")
    assert find_megatron(folder) and not find_megatron(tmp_path / "nowhere")
    with pytest.raises(UserError, match="no Megatron checkpoint iter_0000002"):
        open_source(str(folder))
