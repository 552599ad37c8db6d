"""Folders in the forms that their makers publish, which transformers' own saving does not give."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from megatron_lite.backends.choice import open_for_inference, open_model
from megatron_lite.backends.transformers.source import TransformersSource
from megatron_lite.formats.sources import open_source
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.runtime.boxes import slices
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import ByteTokenizer
from tests.families.runs import continued
from tests.formats.models import (
    TOKENS,
    assert_same_tensors,
    convert,
    edit_json,
    gap,
    hf_model,
    load_hf,
    logits,
    read_json,
    stored_tensors,
)
from tests.support import series


def rewrite(folder, tensors):
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def replace_config(folder, *dropped, **changes):
    stated = {k: v for k, v in read_json(folder / "config.json").items() if k not in dropped}
    (folder / "config.json").write_text("{}")
    edit_json(folder / "config.json", **stated | changes)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe_text"])
def test_stacked_experts_are_read_whole_and_in_boxes(family, tmp_path):
    model = hf_model(tmp_path, family)
    rewrite(tmp_path, model.state_dict())
    source = open_source(str(tmp_path))
    assert any(name.endswith("experts.gate_up_proj") for name in stored_tensors(tmp_path))
    assert gap(source, model) < 1e-4
    for name, spec in tensor_specs(source.model_config).items():
        box = tuple(range(size // 3, size - size // 5) for size in spec.shape)
        assert source.read(name, box).equal(source.weight(name)[slices(box)]), name


def test_gemmas_keys_from_transformers_4(tmp_path):
    hf_model(tmp_path, "gemma3_text")
    old = {"rope_theta": 70, "rope_local_base_freq": 7, "sliding_window_pattern": 2}
    old["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    replace_config(tmp_path, "rope_parameters", "layer_types", "_sliding_window_pattern", **old)
    assert gap(open_source(str(tmp_path)), load_hf(tmp_path)) < 1e-4


def with_mtp(folder, family):
    """Adds a layer for the token after the next, and returns all tensors."""
    tensors = stored_tensors(folder)
    layer, names = "model.layers.2.", ("enorm", "hnorm", "shared_head.norm", "eh_proj")
    joints = [f"{layer}{name}.weight" for name in names]
    if family.startswith("qwen"):
        layer, names = (
            "mtp.layers.0.",
            ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"),
        )
        joints = [f"mtp.{name}.weight" for name in names]
        edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    else:
        tensors[f"{layer}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        tensors[f"{layer}shared_head.head.weight"] = tensors["lm_head.weight"]
    last = {name: tensor for name, tensor in tensors.items() if "model.layers.1." in name}
    tensors |= {name.replace("model.layers.1.", layer): -tensor for name, tensor in last.items()}
    tensors |= {name: torch.rand(32) for name in joints[:3]} | {joints[3]: torch.rand(32, 64) / 8}
    rewrite(folder, tensors)
    return tensors


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_5_moe_text"])
def test_a_layer_for_further_tokens_is_kept_and_trained_unless_left_out(family, tmp_path):
    model = hf_model(base := tmp_path / "base", family)
    assert open_source(str(base)).model_config.mtp_num_layers == 0  # whatever config.json says
    tensors = with_mtp(base, family)
    assert gap(open_source(str(base)), model) < 1e-4
    assert (
        convert(base, tmp_path / "ours", "native")
        == convert(tmp_path / "ours", tmp_path / "out")
        == 0
    )
    assert_same_tensors(stored_tensors(tmp_path / "out"), tensors)

    trained = stored_tensors(continued(base, tmp_path / "kept") / "hf")
    (joint,) = (name for name in tensors if name.endswith(("eh_proj.weight", "fc.weight")))
    assert trained.keys() == tensors.keys() and not trained[joint].equal(tensors[joint])
    without = continued(base, tmp_path / "without", mtp_num_layers=0)
    assert joint not in stored_tensors(without / "hf")
    assert series(without)[0] == pytest.approx(series(tmp_path / "kept")[0], abs=1e-6)


def test_a_dry_run_finds_that_layer_on_the_hub_without_the_weights(hub, tmp_path):
    hf_model(base := tmp_path / "base", "glm4_moe")
    names = dict.fromkeys(with_mtp(base, "glm4_moe"), "shard.safetensors")
    files = {path.name: path.read_bytes() for path in base.iterdir()}
    hub.repos["them/single"] = {"private": False, "files": dict(files)}
    files["shard.safetensors"] = files.pop("model.safetensors")
    (index := tmp_path / "index").write_text("{}")
    edit_json(index, weight_map=names)
    files["model.safetensors.index.json"] = index.read_bytes()
    hub.repos["them/sharded"] = {"private": False, "files": files}
    for name in hub.repos:
        assert open_source(name).model_config.mtp_num_layers == 1
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_deepseeks_own_folder_in_fp8(tmp_path):
    """Its blocks here are 8 by 16, which divide neither side of several matrices."""
    hf_model(exact := tmp_path / "exact", "deepseek_v3")
    rope = {"type": "yarn", "factor": 4, "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32}
    old = {"rope_theta": 10000, "rope_scaling": rope | {"original_max_position_embeddings": 16}}
    old |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
    replace_config(exact, "rope_parameters", "head_dim", "qk_head_dim", "rope_interleave", **old)
    tensors, stored = stored_tensors(exact), stored_tensors(exact)
    for name in (name for name in stored.copy() if "_proj" in name):
        rows, columns = tensors[name].shape
        scales = stored[f"{name}_scale_inv"] = (
            1 + torch.rand(-(-rows // 8), -(-columns // 16))
        ) / 99
        spread = torch.kron(scales, torch.ones(8, 16))[:rows, :columns]
        stored[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
        tensors[name] = stored[name].float() * spread
    rewrite(exact, tensors)
    rewrite(fp8 := shutil.copytree(exact, tmp_path / "fp8"), stored)
    with pytest.raises(UserError, match="scale_inv"):  # The config does not say how to read them.
        open_source(str(fp8)).fetch()
    edit_json(
        fp8 / "config.json",
        quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [8, 16]},
        auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
    )

    source, name = open_source(str(fp8)), "layers.0.attention.key_value_up.weight"
    assert gap(source, load_hf(exact)) < 1e-4
    assert source.read(name, (range(5, 30), range(2, 7))).equal(source.weight(name)[5:30, 2:7])
    assert convert(fp8, tmp_path / "out") == 0
    assert_same_tensors(stored_tensors(tmp_path / "out"), tensors)
    assert not {"auto_map", "quantization_config"} & read_json(tmp_path / "out/config.json").keys()
    assert isinstance(open_for_inference(str(fp8), False), TransformersSource)
    edit_json(fp8 / "config.json", quantization_config={"quant_method": "awq", "bits": 4})
    assert isinstance(open_model(str(fp8), False), TransformersSource)


_VISION = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
TOWERS = {
    "gemma3": _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4},
    "qwen3_5_moe": _VISION
    | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4},
}


def load_complete(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model.eval()


@pytest.mark.parametrize("kind", TOWERS)
def test_a_vision_tower_is_carried_past_training_into_the_export(kind, tmp_path, caplog):
    text = hf_model(tmp_path / "text", f"{kind}_text")
    stated = text.config.to_dict()
    if kind != "gemma3":
        stated["rope_parameters"] |= {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
    config = transformers.AutoConfig.for_model(kind, text_config=stated, vision_config=TOWERS[kind])
    config.mm_tokens_per_image = 4
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(base := tmp_path / "base")
    ByteTokenizer().save_hf(base)
    (base / "preprocessor_config.json").write_text('{"size": 4}')
    assert gap(open_source(str(base)), load_complete(base)) < 1e-4

    run = continued(base, tmp_path / "run")
    exported, before = load_complete(run / "hf"), model.state_dict()
    assert gap(open_source(str(run)), exported) < 1e-4 < gap(exported, text)
    assert exported.config.text_config.rope_parameters == config.text_config.rope_parameters
    tower = {k: v for k, v in before.items() if "language_model" not in k and "lm_head" not in k}
    assert tower and all(exported.state_dict()[name].equal(tower[name]) for name in tower)
    assert read_json(run / "hf/preprocessor_config.json") == {"size": 4}

    rewrite(base, {name: tensor + 1 for name, tensor in stored_tensors(base).items()})
    assert convert(run, tmp_path / "alone") == 0
    assert "without the vision tower" in caplog.text
    assert (logits(load_hf(tmp_path / "alone"), TOKENS) - logits(exported)).abs().max() < 1e-4
