"""Tiny models for the conversion tests, and shorthands to convert and compare them."""

import json

import torch
import transformers
from safetensors.torch import load_file

import megatron_lite
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.formats.source import ModelSource
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.tokenizer import ByteTokenizer

VOCABULARY = 300
TOKENS = torch.randint(VOCABULARY, (2, 40), generator=torch.Generator().manual_seed(0))
LLAMA = {
    "swiglu": True,
    "normalization": "rmsnorm",
    "use_rotary_position_embeddings": True,
    "disable_bias_linear": True,
    "ffn_hidden_size": 48,
}

_TOP_2 = {"num_experts_per_tok": 2}
_SIGMOID = _TOP_2 | {"n_routed_experts": 6, "moe_intermediate_size": 8, "n_shared_experts": 2}
_SIGMOID |= {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_HYBRID = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 4}
# What else makes a family's model tiny.
TINY = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": _TOP_2 | {"num_experts": 4, "moe_intermediate_size": 8},
    "olmoe": _TOP_2 | {"num_experts": 4},
    "glm4_moe": _SIGMOID | {"head_dim": 16},
    "deepseek_v3": _SIGMOID
    | {"num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 8}
    | {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8},
    "olmo2": {},
    "gemma3_text": {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 5}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID
    | _TOP_2
    | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 12},
}


def _random(name, shape):
    """Large enough that any misplaced tensor or setting shows in the logits."""
    is_gain = len(shape) == 1 and name.endswith("weight")
    return 0.2 * torch.randn(shape) + is_gain


def hf_model(folder, family="llama", *, dtype=torch.float32, shard="1GB", **settings):
    """Saves a random transformers model with a byte tokenizer, and returns it in fp32."""
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
    if family != "gpt2":
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    ids = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": 256}
    sizes |= TINY.get(family, {})
    config = transformers.AutoConfig.for_model(family, **sizes | ids | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data = _random(name, parameter.shape).to(dtype)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(_random(name, buffer.shape))
    model.save_pretrained(folder, max_shard_size=shard)
    ByteTokenizer().save_hf(folder)
    return load_hf(folder)


def load_hf(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model.eval()


class RandomModel(ModelSource):
    """A model as training from scratch leaves it."""

    description = "a random model"

    def __init__(self, **options):
        sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
        sizes |= {"vocab_size": VOCABULARY, "max_position_embeddings": 64}
        self.model_config = ModelConfig(**sizes | options)
        torch.manual_seed(0)
        specs = tensor_specs(self.model_config)
        self.weights = {name: _random(name, spec.shape) for name, spec in specs.items()}

    def weight(self, name):
        return self.weights[name].clone()

    def tokenizer(self):
        return ByteTokenizer()


@torch.no_grad()
def logits(model, tokens=TOKENS):
    if isinstance(model, ModelSource):
        return Decoder(model.model_config).load(model.weight).logits(tokens)
    return model(tokens).logits


def gap(first, second, tokens=TOKENS):
    return (logits(first, tokens) - logits(second, tokens)).abs().max().item()


def convert(source, output, to="hf", *flags):
    words = ["convert", "--input", source, "--output", output, "--to", to, *flags]
    return megatron_lite.main([str(word) for word in words])


def refusal(capsys, source, output, to="hf", *flags):
    """The message of a conversion that has to stop and leave nothing behind."""
    capsys.readouterr()
    assert convert(source, output, to, *flags) == 2
    assert not output.exists() and not list(output.parent.glob(".*.staging*"))
    return capsys.readouterr().err


def stored_tensors(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert tensor.dtype == second[name].dtype and tensor.equal(second[name]), name


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))
