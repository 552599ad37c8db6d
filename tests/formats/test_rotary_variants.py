"""--rotary-interleaved, against transformers' GLM, whose RoPE pairs neighbours too."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from megatron_lite.families.names import hf_tensors
from megatron_lite.families.registry import FAMILIES
from megatron_lite.formats.checkpoint.store import write_checkpoint
from megatron_lite.formats.hf.continued import continued_model_config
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
    shutil.copy(reference_data / "megatron/tokenizer.model", tmp_path)
    expected = load_file(folder / "expected.safetensors")
    found = logits(open_source(str(folder)), expected["input_ids"])
    assert (found - expected["logits"]).abs().max() < 1e-4


def test_stored_weights_cannot_change_their_pairing():
    with pytest.raises(UserError, match="--rotary-interleaved True does not fit"):
        continued_model_config(RandomModel(**LLAMA).model_config, {"rotary_interleaved": True}, 16)
