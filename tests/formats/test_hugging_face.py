"""Hugging Face models in and out, against transformers."""

import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_lite.families.registry import FAMILIES, read_config
from megatron_lite.formats.hf.export import export_hf
from megatron_lite.formats.sources import NoNativeForm, open_source
from megatron_lite.runtime.errors import UserError
from tests.formats.models import (
    LLAMA,
    RandomModel,
    assert_same_tensors,
    convert,
    edit_json,
    gap,
    hf_model,
    load_hf,
    read_json,
    refusal,
    stored_tensors,
)


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


ORIGINAL = {"original_max_position_embeddings": 16}
MODELS = {
    "llama": ("llama", rope("default")),
    "llama tied, wide heads": ("llama", {"tie_word_embeddings": True, "head_dim": 16}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    "linear": ("llama", rope("linear", factor=4.0)),
    "llama3": (
        "llama",
        rope("llama3", factor=4.0, low_freq_factor=0.3, high_freq_factor=3.0, **ORIGINAL),
    ),
    "yarn": ("qwen2", rope("yarn", factor=4.0, **ORIGINAL)),
    "yarn tuned": (
        "llama",
        rope("yarn", factor=4.0, beta_fast=2.0, beta_slow=0.1, attention_factor=1.5, **ORIGINAL),
    ),
    "yarn mscale": ("llama", rope("yarn", factor=4.0, mscale=3.0, mscale_all_dim=0.5, **ORIGINAL)),
    "mistral": ("mistral", {"sliding_window": 5}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "qwen2 half windowed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3 first windowed": (
        "qwen3",
        {
            "attention_bias": True,
            "use_sliding_window": True,
            "sliding_window": 5,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "starcoder2": ("starcoder2", {"sliding_window": 5}),
    "stablelm": ("stablelm", {"use_qkv_bias": True}),
    "gpt2": ("gpt2", {}),
    "gpt2 untied": ("gpt2", {"tie_word_embeddings": False, "activation_function": "gelu"}),
    "gpt2 square": ("gpt2", {"n_inner": 32, "layer_norm_epsilon": 0.1}),
}


@pytest.mark.parametrize("case", MODELS)
def test_a_model_goes_in_and_out_unchanged(case, tmp_path):
    family, settings = MODELS[case]
    model = hf_model(tmp_path / "in", family, dtype=torch.bfloat16, **settings)
    assert convert(tmp_path / "in", tmp_path / "ours", "native", "--no-verify") == 0
    assert gap(open_source(str(tmp_path / "ours")), model) < 1e-4
    assert convert(tmp_path / "ours", tmp_path / "out") == 0

    assert_same_tensors(stored_tensors(tmp_path / "out"), stored_tensors(tmp_path / "in"))
    exported = load_hf(tmp_path / "out")
    assert type(exported) is type(model)
    assert gap(exported, model) < 1e-6


@pytest.mark.parametrize("family", FAMILIES)
def test_a_key_left_out_has_the_default_that_transformers_gives_it(family):
    spelled_out = transformers.AutoConfig.for_model(family).to_dict()
    bare, full = read_config({"model_type": family}, ""), read_config(spelled_out, "")
    assert (bare.kv_heads, bare.head_size) == (full.kv_heads, full.head_size)
    derived = {"num_key_value_heads": None, "kv_channels": None}
    assert vars(bare) | derived == vars(full) | derived


def test_a_null_dropout_is_none_at_all_and_a_whole_number_may_have_a_point():
    stated = {"model_type": "llama", "attention_dropout": None, "num_hidden_layers": 3.0}
    config = read_config(stated, "")
    assert (config.attention_dropout, config.num_layers) == (0, 3)


def test_the_rope_keys_of_transformers_4_are_read_and_written(llama, tmp_path):
    scaling = {"type": "linear", "factor": 2.0}
    edit_json(llama / "config.json", rope_parameters=None, rope_theta=77, rope_scaling=scaling)
    assert gap(open_source(str(llama)), load_hf(llama)) < 1e-4
    assert convert(llama, tmp_path / "out") == 0
    written = read_json(tmp_path / "out/config.json")
    assert written["rope_theta"] == 77
    assert written["rope_scaling"] == {"rope_type": "linear", "factor": 2.0}


SCRATCH = {
    "gpt2 as Megatron's defaults give it": ("gpt2", {}),
    "gpt2 without biases": (
        "gpt2",
        {"disable_bias_linear": True, "disable_bias_norm": True, "openai_gelu": True},
    ),
    "gpt2 untied, grouped": (
        "gpt2",
        {"untie_embeddings_and_output_weights": True, "num_key_value_heads": 2},
    ),
    "llama with biases": ("llama", LLAMA | {"disable_bias_linear": False}),
    "llama with some biases": ("llama", LLAMA | {"add_qkv_bias": True}),
    "yarn from the start": (
        "llama",
        LLAMA | {"rope_scaling_type": "yarn", "rope_scaling_factor": 2.0},
    ),
    "a GPT with RoPE": ("starcoder2", {"use_rotary_position_embeddings": True, "kv_channels": 16}),
    "llama with LayerNorm": (
        "stablelm",
        LLAMA | {"normalization": "layernorm", "rotary_percent": 0.5},
    ),
    "windowed": ("mistral", LLAMA | {"sliding_window": 4}),
    "partly windowed": ("qwen2", LLAMA | {"sliding_window": 4, "full_attention_layers": (1,)}),
    "normalized heads": ("qwen3", LLAMA | {"qk_layernorm": True, "add_qkv_bias": True}),
}


@pytest.mark.parametrize("case", SCRATCH)
def test_a_model_from_scratch_finds_a_family_that_holds_it(case, tmp_path):
    family, options = SCRATCH[case]
    source = RandomModel(**options)
    export_hf(source, tmp_path / "out")
    model = load_hf(tmp_path / "out")
    assert model.config.model_type == family
    assert gap(source, model) < 1e-4
    assert model.generation_config.eos_token_id == source.tokenizer().eod_id
    assert model.config.bos_token_id == source.tokenizer().bos_id


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (LLAMA | {"rotary_percent": 0.5}, "llama cannot hold --rotary-percent 0.5\n"),
        ({"kv_channels": 16}, "gpt2 cannot hold --kv-channels 16\n"),
        ({"normalization": "rmsnorm"}, "gpt2 cannot hold --normalization rmsnorm\n"),
        ({"sliding_window": 4}, "gpt2 cannot hold --sliding-window 4\n"),
        (LLAMA | {"qk_layernorm": True, "add_mlp_bias": True}, "qwen3 cannot hold --add-mlp-bias"),
    ],
)
def test_an_export_refuses_by_name_what_no_family_holds(options, named, tmp_path):
    with pytest.raises(UserError) as error:
        export_hf(RandomModel(**options), tmp_path / "out")
    assert named in str(error.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "unknown architecture: its model_type is 'mamba'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"sliding_window": 8}, "sliding_window = 8"),
        (rope("dynamic", factor=2.0), "rope_type = 'dynamic'"),
        (rope("yarn", factor=2.0, truncate=False), "truncate = False"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        ({"model_type": "stablelm", "use_parallel_residual": True}, "use_parallel_residual"),
        ({"model_type": "gpt2", "embd_pdrop": 0.3}, "embd_pdrop"),
    ],
)
def test_an_import_refuses_by_name_what_we_cannot_represent(changes, named, llama):
    edit_json(llama / "config.json", **changes)
    with pytest.raises(NoNativeForm, match=named):
        open_source(str(llama))


def test_what_is_no_weight_crosses_our_format(llama, tmp_path):
    generation = {"do_sample": True, "temperature": 0.6, "eos_token_id": [256, 7]}
    edit_json(llama / "generation_config.json", **generation)
    edit_json(llama / "config.json", pad_token_id=5, attention_dropout=0.25, my_note="kept")
    (llama / "chat_template.jinja").write_text(
        "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    )
    assert convert(llama, tmp_path / "ours", "native") == 0
    assert convert(tmp_path / "ours", tmp_path / "out") == 0

    config = read_json(tmp_path / "out/config.json")
    assert (config["pad_token_id"], config["attention_dropout"]) == (5, 0.25)
    assert (config["my_note"], config["vocab_size"]) == ("kept", 300)
    assert generation.items() <= read_json(tmp_path / "out/generation_config.json").items()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<a>"
    )


def test_shards_are_written_so_that_transformers_loads_them(llama, tmp_path):
    export_hf(open_source(str(llama)), tmp_path / "out", shard_bytes=30_000)
    assert len(list(tmp_path.glob("out/model-*-of-*.safetensors"))) > 2
    assert gap(load_hf(tmp_path / "out"), load_hf(llama)) == 0


@pytest.mark.parametrize("zipped", [True, False])
def test_old_files_with_pickles_buffers_and_no_prefix_load(zipped, tmp_path):
    model = hf_model(tmp_path, "gpt2")
    (tmp_path / "model.safetensors").unlink()
    state = {name.removeprefix("transformer."): t for name, t in model.state_dict().items()}
    state["h.0.attn.bias"] = torch.ones(1, 1, 64, 64, dtype=torch.bool)
    state["h.0.mlp.c_fc.weight"] = state["h.0.mlp.c_fc.weight"].T.contiguous().T
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert gap(open_source(str(tmp_path)), model) < 1e-4


def test_a_missing_shard_is_named(llama, tmp_path, capsys):
    shard = sorted(llama.glob("model-*"))[1]
    shard.unlink()
    assert f"missing 1 shard of its index: {shard.name}" in refusal(capsys, llama, tmp_path / "out")


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_shard_is_named(kept, llama, tmp_path, capsys):
    shard = sorted(llama.glob("model-*"))[1]
    shard.write_bytes(shard.read_bytes()[:kept])
    assert f"{shard} is truncated" in refusal(capsys, llama, tmp_path / "out", "native")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "lacks tensors that its settings call for: model.layers.2."),
        ({"num_hidden_layers": 1}, "has no place for: model.layers.1."),
        ({"intermediate_size": 64}, "gate_proj.weight is (48, 32), not (64, 32)"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs from its embedding"),
        ({"hidden_size": "wide"}, "hidden_size = 'wide'"),
        ({"rms_norm_eps": None}, "rms_norm_eps = None"),
    ],
)
def test_tensors_must_be_those_of_the_config(changes, message, llama, tmp_path, capsys):
    edit_json(llama / "config.json", **changes)
    assert message in refusal(capsys, llama, tmp_path / "out")


def test_integer_weights_are_not_taken_for_numbers(llama, tmp_path, capsys):
    shard = min(llama.glob("model-*"))
    save_file({name: t.to(torch.int8) for name, t in load_file(shard).items()}, shard)
    assert "Quantized weights" in refusal(capsys, llama, tmp_path / "out")


def test_reading_a_config_imports_no_torch(saved_llama):
    program = (
        "import sys; from megatron_lite.formats.sources import open_source; "
        "print(open_source(sys.argv[1]).model_config.num_layers, 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, saved_llama], text=True)
    assert output.split() == ["2", "False"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_a_published_model_goes_in_and_out_bit_for_bit(name, tmp_path):
    assert convert(name, tmp_path / "ours", "native") == 0
    assert convert(tmp_path / "ours", tmp_path / "out") == 0
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(place, dtype="auto").state_dict()
        for place in (name, tmp_path / "out")
    )
    assert_same_tensors(before, after)

    text = "Now is the winter of our discontent\nMade glorious summer by this sun of York; "
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.encode(text) == tokenizer.encode(text)
    ours, theirs = open_source(str(tmp_path / "ours")), load_hf(name)
    difference = gap(ours, theirs, torch.tensor([tokenizer.encode(text * 8)]))
    print(f"{name}: logits differ by {difference:.1e}")
    assert difference < 1e-3
    shutil.rmtree(tmp_path)
