"""The recipe options and latent attention, against transformers and against their formulas."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers

from megatron_lite.config.checks import resolve
from megatron_lite.config.megatron.flavor import meanings
from megatron_lite.config.megatron.spellings import translate
from megatron_lite.config.options import build
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.batch import IGNORED
from megatron_lite.formats.hf.continued import continued_model_config
from megatron_lite.model.blocks.activation import activation
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.kernels import capped_attention
from megatron_lite.model.kernels.attention import Dropout, causal_attention
from megatron_lite.model.kv_cache import KeyValueCache
from megatron_lite.runtime.errors import UserError
from tests.model.architectures import GEMMA, LATENT, OLMO, PLAIN_LATENT
from tests.model.test_decoder import CONFIGS, PACKED, PLAIN, TOKENS, on, small
from tests.reference import random_decoder, tensors_of
from tests.support import LLAMA

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": None,
}
NAMES = {
    r"^embedding.words": "model.embed_tokens",
    r"^head.norm": "model.norm",
    r"^head.output": "lm_head",
    r"^layers": "model.layers",
    r"attention_norm": "input_layernorm",
    r"attention_output_norm": "post_attention_layernorm",
    r"mlp_output_norm": "post_feedforward_layernorm",
    r"mlp_norm": "post_attention_layernorm",
    r"attention\.key_value_down": "self_attn.kv_a_proj_with_mqa",
    r"attention\.key_value_norm": "self_attn.kv_a_layernorm",
    r"attention\.key_value_up": "self_attn.kv_b_proj",
    r"attention\.query_down": "self_attn.q_a_proj",
    r"attention\.query_up": "self_attn.q_b_proj",
    r"attention\.(q|k)\w+_norm": r"self_attn.\1_norm",
    r"attention\.(.)\w+": r"self_attn.\1_proj",
    r"mlp\.(\w+)": r"mlp.\1_proj",
}
GEMMA_NAMES = {"mlp_norm": "pre_feedforward_layernorm"}
GEMMA_KEYS = {
    "head_dim": 8,
    "query_pre_attn_scalar": 4,
    "sliding_window": 4,
    "rms_norm_eps": 1e-5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "final_logit_softcapping": 3.0,
}
DEEPSEEK_KEYS = {
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 3,
    "rms_norm_eps": 0.1,
}
DEEPSEEK = LATENT | {"layernorm_epsilon": 0.1, "latent_norm_epsilon": 1e-6}
YARN = {"mscale": 0.7, "mscale_all_dim": 1.3}
# Our options, transformers' model type and keys, and the tensor names that are its own.
PEERS = {
    "gemma2": (
        GEMMA | {"qk_layernorm": False, "rotary_base_local": None},
        ("gemma2", GEMMA_KEYS | {"attn_logit_softcapping": 2.0}, GEMMA_NAMES),
    ),
    "gemma3": (
        GEMMA
        | {"attn_logit_softcapping": None, "rope_scaling_type": "linear", "rope_scaling_factor": 8},
        (
            "gemma3_text",
            GEMMA_KEYS
            | {"rope_theta": 1e4, "rope_local_base_freq": 100.0}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            GEMMA_NAMES,
        ),
    ),
    "olmo2": (
        LLAMA | {"norm_placement": "after", "qk_layernorm_all_heads": True},
        ("olmo2", {}, {}),
    ),
    "nemotron": (
        LLAMA
        | {"swiglu": False, "squared_relu": True, "normalization": "layernorm"}
        | {"apply_layernorm_1p": True, "rotary_percent": 0.5},
        ("nemotron", {}, {}),
    ),
    "deepseek": (
        DEEPSEEK
        | YARN
        | {"rope_scaling_type": "yarn", "rope_scaling_factor": 4, "add_qkv_bias": True}
        | {"rope_original_max_position_embeddings": 16, "add_attention_output_bias": True},
        (
            "deepseek_v3",
            DEEPSEEK_KEYS
            | {"attention_bias": True, "max_position_embeddings": 64}
            | {
                "rope_scaling": YARN
                | {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
            },
            {r"attention\.query_norm": "self_attn.q_a_layernorm"},
        ),
    ),
    "deepseek-lite": (
        DEEPSEEK | {"q_lora_rank": None, "v_head_dim": 12},
        ("deepseek_v3", DEEPSEEK_KEYS | {"q_lora_rank": None, "v_head_dim": 12}, {}),
    ),
}


@pytest.mark.parametrize(("options", "peer"), PEERS.values(), ids=PEERS)
def test_logits_and_gradients_equal_those_of_transformers(options, peer):
    model_type, keys, own_names = peer
    config = transformers.AutoConfig.for_model(model_type, **SIZES | keys)
    theirs = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    torch.manual_seed(0)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)

    def their(name):
        for pattern, replacement in (*own_names.items(), *NAMES.items()):
            name = re.sub(pattern, replacement, name)
        return theirs.get_parameter(name)

    ours = Decoder(small(options)).load(lambda name: their(name).detach().clone())
    tokens = torch.tensor(TOKENS)
    expected = theirs(tokens).logits
    torch.testing.assert_close(ours.logits(tokens), expected, atol=1e-4, rtol=0)
    labels = torch.tensor(PLAIN.labels).flatten()
    F.cross_entropy(expected.flatten(0, 1), labels, reduction="sum").backward()
    ours(on("cpu", PLAIN)).sums["next_token"].backward()
    tensors = tensors_of(ours)
    assert len(tensors) == len([*theirs.parameters()])
    for name, tensor in tensors.items():
        torch.testing.assert_close(tensor.grad, their(name).grad, atol=2e-4, rtol=1e-3, msg=name)


def test_quick_geglu_is_transformers_quick_gelu_of_the_gate():
    gate, up = torch.randn(2, 9)
    expected = transformers.activations.ACT2FN["quick_gelu"](gate) * up
    torch.testing.assert_close(activation(ModelConfig(quick_geglu=True))(gate, up), expected)


def test_the_clip_and_the_gate_act_where_their_formulas_put_them():
    attention = random_decoder(small(OLMO), scale=20).layers["0"].attention
    hidden = torch.randn(1, 7, 32)
    query, key, value, gate = F.linear(hidden, attention.qkv.weight).split([32, 16, 16, 32], -1)
    parts = (attention.query_norm(query), attention.key_norm(key), value)
    heads = (part.clamp(-1.5, 1.5).view(1, 7, -1, 8).transpose(1, 2) for part in parts)
    attended = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    expected = attention.output(attended.transpose(1, 2).flatten(2) * gate.sigmoid())
    torch.testing.assert_close(attention(hidden, None, None, None, None), expected)


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("batch", [PLAIN, PACKED], ids=["plain", "packed"])
def test_capped_attention_in_blocks_equals_the_formula(window, batch, monkeypatch):
    monkeypatch.setattr(capped_attention, "QUERY_BLOCK", 5)
    torch.manual_seed(0)
    parts = [(2 * torch.randn(2, 12, heads, 8)).requires_grad_() for heads in (4, 2, 2)]
    query, key, value = (
        part.repeat_interleave(4 // part.shape[2], 2).transpose(1, 2) for part in parts
    )
    distance = torch.arange(12)[:, None] - torch.arange(12)
    visible = (distance >= 0) & (distance < (window or 12))
    if batch.documents is not None:
        visible &= torch.tensor(batch.documents[0, :, None] == batch.documents[0])
    scores = 2 * (query @ key.mT / 8**0.5 / 2).tanh()
    expected = (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value).transpose(1, 2)
    found = causal_attention(*parts, on("cpu", batch).documents, window, cap=2.0)
    torch.testing.assert_close(found, expected)
    pull = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(y, parts, pull) for y in (found, expected)))


def test_capped_attention_drops_the_same_weights_in_both_passes(monkeypatch):
    monkeypatch.setattr(capped_attention, "QUERY_BLOCK", 5)
    query, key, value, pull = torch.randn(4, 1, 12, 2, 8)
    dropout = Dropout(0.5, torch.tensor([7]))
    found = causal_attention(query, key, value.requires_grad_(), None, None, dropout, 2.0)
    assert not torch.allclose(found, causal_attention(query, key, value, None, None, None, 2.0))
    [gradient] = torch.autograd.grad(found, value, pull)  # The result is linear in the values.
    torch.testing.assert_close((gradient * value).sum(), (found * pull).sum())


def test_capped_attention_never_holds_all_scores():
    parts = [torch.randn(1, 2048, 1, 4, requires_grad=True) for _ in range(3)]
    with torch.profiler.profile(profile_memory=True) as profile:
        causal_attention(*parts, None, None, cap=5.0).sum().backward()
    changes = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    assert 0 < torch.tensor([e.nbytes() for e in changes]).cumsum(0).max() < 4 * 2048**2


@pytest.mark.parametrize("cap", [None, 2.0])
def test_the_z_loss_is_the_squared_log_normalizer_and_trains_at_its_weight(cap):
    config = replace(CONFIGS["olmo"], z_loss=0.3, final_logit_softcapping=cap)
    model, labels = random_decoder(config, scale=3).eval(), torch.tensor(PACKED.labels)
    batch = on("cpu", replace(PLAIN, labels=PACKED.labels))
    logits = model.head.logits(model.transform(batch.tokens))[labels != IGNORED]
    z = logits.logsumexp(-1).square().sum()
    expected = F.cross_entropy(logits, labels[labels != IGNORED], reduction="sum") + 0.3 * z
    output = model(batch)
    found = output.weighted_sum({term.name: term.weight for term in model.loss_terms})
    torch.testing.assert_close((output.sums["output_z"], found), (z, expected))
    gradients = (torch.autograd.grad(loss, [*model.parameters()]) for loss in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_latent_attention_caches_only_its_latents():
    model, cache = random_decoder(CONFIGS["latent"]), KeyValueCache(torch.zeros(2, dtype=int))
    model.logits(torch.tensor(TOKENS), cache)
    assert {part.shape for parts in cache.layers.values() for part in parts} == {(2, 12, 1, 14)}


def faults(options):
    run = {"seq_length": 8, "micro_batch_size": 1, "lr": 1e-3, "train_iters": 1}
    with pytest.raises(UserError) as error:
        resolve(build(TrainConfig, run | options), options.get("tensor_model_parallel_size", 1))
    return str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (LLAMA | {"geglu": True}, "--swiglu and --geglu exclude each other"),
        (OLMO | {"qk_layernorm": True}, "--qk-layernorm and --qk-layernorm-all-heads exclude"),
        (LLAMA | {"rotary_base_local": 10}, "is for layers with a --sliding-window"),
        (LLAMA | {"clip_qkv": 0}, "--clip-qkv must be above 0"),
        (LLAMA | {"q_lora_rank": 4}, "does nothing without --multi-latent-attention"),
        (LATENT | {"num_key_value_heads": 2}, "gives every head its own keys and values"),
        (LATENT | {"use_rotary_position_embeddings": False}, "attention needs RoPE. Pass"),
        (LATENT | {"mscale": 2}, "belong to --rope-scaling-type yarn"),
        (LATENT | {"qk_pos_emb_head_dim": 3}, "RoPE turns pairs of channels"),
        (PLAIN_LATENT | {"latent_norm_epsilon": 1}, "does nothing without --qk-layernorm"),
        (LLAMA | {"mtp_loss_scaling_factor": 1}, "does nothing without --mtp-num-layers"),
        (LLAMA | {"mtp_num_layers": 8}, "leaves no token to predict"),
        (LLAMA | {"decoupled_min_lr": 0}, "does nothing without --decoupled-lr"),
        (LLAMA | {"decoupled_lr": 1e-5, "min_lr": 1e-4}, "is below its last rate"),
    ],
)
def test_an_option_that_cannot_act_is_refused(options, message):
    assert message in faults(options)


def test_stored_norm_weights_are_not_read_as_zero_centered():
    with pytest.raises(UserError, match="--apply-layernorm-1p True does not fit the stored"):
        continued_model_config(CONFIGS["llama"], {"apply_layernorm_1p": True}, 8)


def test_megatrons_spelling_of_yarn_is_for_latent_attention():
    latent, yarn = {"multi_latent_attention": True}, {"rotary_scaling_factor": 40.0}
    assert translate(yarn, latent) == {
        "rope_scaling_type": "yarn",
        "rope_scaling_factor": 40,
        "rope_original_max_position_embeddings": 4096,
    }
    assert translate({"rope_type": "rope"}, latent) == {"rope_scaling_type": "none"}
    with pytest.raises(UserError, match=r"do nothing here.* or --multi-latent-attention"):
        translate(yarn, {})


@pytest.mark.parametrize("name", ["squared_relu", "quick_geglu"])
def test_megatrons_fused_gelu_is_not_implied_beside_another_activation(name):
    assert "openai_gelu" not in meanings("nvidia", {name: True}, {name})
