"""--rotary-interleaved and --no-rope-freq, against the GLM and SmolLM3 of transformers."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from megatron_lite.families.names import hf_tensors
from megatron_lite.families.registry import FAMILIES, write_config
from megatron_lite.formats.checkpoint.store import write_checkpoint
from megatron_lite.formats.hf.continued import continued_model_config
from megatron_lite.formats.megatron.args import read_args
from megatron_lite.formats.sources import open_source
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.kv_cache import KeyValueCache
from megatron_lite.runtime.errors import UserError
from tests.formats import megatron_files as files
from tests.formats.models import LLAMA, TOKENS, RandomModel, convert, gap, load_hf, logits

INTERLEAVED = LLAMA | {"rotary_interleaved": True, "num_key_value_heads": 2}


@pytest.mark.parametrize("share", [1.0, 0.5])
def test_the_logits_are_glms_with_and_without_a_cache(share):
    ours = RandomModel(**INTERLEAVED, rotary_percent=share)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 300}
    config = transformers.GlmConfig(
        **sizes,
        partial_rotary_factor=share,
        rms_norm_eps=1e-5,
        attention_bias=False,
        pad_token_id=0,
    )
    layout = hf_tensors(FAMILIES["llama"].names, ours.model_config)
    tensors = {name: ours.weight(*held.rows) for name, held in layout.items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    for layer in range(2):
        halves = [tensors.pop(f"model.layers.{layer}.mlp.{p}_proj.weight") for p in ("gate", "up")]
        tensors[f"model.layers.{layer}.mlp.gate_up_proj.weight"] = torch.cat(halves)
    glm = transformers.GlmForCausalLM(config).eval()
    glm.load_state_dict(tensors)
    assert gap(ours, glm) < 1e-4

    model = Decoder(ours.model_config).load(ours.weight)
    cache = KeyValueCache(torch.zeros(2, dtype=torch.long))
    model.logits(TOKENS[:, :-1], cache)
    assert (model.logits(TOKENS[:, -1:], cache) - logits(glm)[:, -1:]).abs().max() < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"add_qkv_bias": True},
        {"qk_layernorm": True},
        {"normalization": "layernorm", "rotary_percent": 0.5},
    ],
)
def test_an_export_to_hugging_face_keeps_the_logits(options, tmp_path):
    ours = RandomModel(**INTERLEAVED | options)
    write_checkpoint(ours, tmp_path / "run", None)
    assert convert(tmp_path / "run", tmp_path / "hf") == 0
    assert gap(ours, load_hf(tmp_path / "hf")) < 1e-4


def test_an_export_to_the_fork_keeps_the_logits(tmp_path):
    ours = RandomModel(**INTERLEAVED)
    write_checkpoint(ours, tmp_path / "run", None)
    assert convert(tmp_path / "run", tmp_path / "fork", "megatron") == 0
    written = open_source(str(tmp_path / "fork"))
    assert not written.model_config.rotary_interleaved and gap(ours, written) < 1e-4


def test_a_checkpoint_of_nvidias_brings_the_setting(reference_data, tmp_path):
    """The fixture's query and key rows are interleaved here, which must leave its logits."""
    folder = shutil.copytree(reference_data / "megatron/mcore-torch-tp2", tmp_path / "copy")
    tokenizer = reference_data / "megatron/tokenizer.model"
    for path in folder.rglob("model_optim_rng.pt"):
        path.chmod(0o600)
        saved = files.load(path)
        args, saved["args"].rotary_interleaved = saved["args"], True
        rows = args.num_attention_heads // args.num_query_groups + 2
        for name, tensor in saved["model"].items():
            if name.endswith("linear_qkv.weight"):
                turned = tensor.view(-1, rows, args.kv_channels, args.hidden_size)[:, :-1]
                turned.copy_(torch.stack(turned.chunk(2, dim=2), dim=3).flatten(2, 3))
        files.save(
            {key: saved[key] for key in ("args", "model", "iteration", "checkpoint_version")}, path
        )
    assert convert(folder, tmp_path / "hf", "hf", "--tokenizer-model", tokenizer) == 0
    expected = load_file(folder / "expected.safetensors")
    found = logits(load_hf(tmp_path / "hf"), expected["input_ids"])
    assert (found - expected["logits"]).abs().max() < 1e-4


def test_stored_weights_cannot_change_their_pairing():
    with pytest.raises(UserError, match="--rotary-interleaved True does not fit"):
        continued_model_config(RandomModel(**LLAMA).model_config, {"rotary_interleaved": True}, 16)


@pytest.mark.parametrize("stated", [2, [0, 1, 0, 1]])
def test_layers_without_rope_are_smollm3s(stated):
    args = {"num_layers": 4, "hidden_size": 32, "num_attention_heads": 4}
    args |= {"position_embedding_type": "rope", "no_rope_freq": stated}
    skipped = read_args(args, 300, "").no_rope_freq
    ours = RandomModel(**LLAMA, num_layers=4, no_rope_freq=skipped)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "vocab_size": 300}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "rms_norm_eps": 1e-5}
    rope = {"rope_type": "default", "rope_theta": 1e4}
    config = transformers.SmolLM3Config(
        **sizes, no_rope_layer_interval=2, rope_parameters=rope, pad_token_id=0
    )
    layout = hf_tensors(FAMILIES["llama"].names, ours.model_config)
    tensors = {name: ours.weight(*held.rows) for name, held in layout.items()}
    theirs = transformers.SmolLM3ForCausalLM(config).eval()
    theirs.load_state_dict(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    assert gap(ours, theirs) < 1e-4
    with pytest.raises(UserError, match="cannot hold --no-rope-freq"):
        write_config(ours.model_config)
