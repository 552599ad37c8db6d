"""Megatron's files through torch itself, to compare ours with and to make other layouts from."""

import argparse
import pickle
import types

import torch


class _Absent:
    def __init__(self, *_):
        pass

    def __setstate__(self, state):
        pass

    def __reduce__(self):
        return dict, ()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        absent = module.startswith(("megatron.", "deepspeed."))
        return _Absent if absent else super().find_class(module, name)


def load(path):
    module = types.SimpleNamespace(__name__="lenient", Unpickler=_Unpickler)
    return torch.load(path, pickle_module=module, weights_only=False)


def save(content, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)


def flatten(tree, prefix=""):
    if isinstance(tree, torch.Tensor):
        return {prefix[:-1]: tree}
    items = tree.items() if isinstance(tree, dict) else ()
    return {k: v for key, sub in items for k, v in flatten(sub, f"{prefix}{key}.").items()}


def gpt2_args(**changes):
    sizes = {"num_layers": 4, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 300}
    rest = {"max_position_embeddings": 64, "padded_vocab_size": 512, "bias_gelu_fusion": True}
    return argparse.Namespace(**sizes | rest | {"tensor_model_parallel_size": 2} | changes)


def gpt2_embedding(model, rank):
    """What one of two tensor ranks holds of a transformers GPT-2's embeddings."""
    words = torch.cat([model.transformer.wte.weight.data, torch.randn(212, 32)])
    return {
        "word_embeddings": {"weight": words.chunk(2)[rank].clone()},
        "position_embeddings": {"weight": model.transformer.wpe.weight.data},
    }


def gpt2_layer(model, layer, rank):
    """Likewise of a layer. Each head has its query, key and value rows together."""
    block = model.transformer.h[layer].requires_grad_(False)
    qkv = block.attn.c_attn
    return {
        "input_layernorm.weight": block.ln_1.weight,
        "input_layernorm.bias": block.ln_1.bias,
        "self_attention.query_key_value.weight": (
            qkv.weight.T.reshape(3, 2, 2, 8, 32)[:, rank].transpose(0, 1).reshape(48, 32)
        ),
        "self_attention.query_key_value.bias": (
            qkv.bias.reshape(3, 2, 2, 8)[:, rank].transpose(0, 1).reshape(48)
        ),
        "self_attention.dense.weight": block.attn.c_proj.weight.T.chunk(2, 1)[rank],
        "self_attention.dense.bias": block.attn.c_proj.bias,
        "post_attention_layernorm.weight": block.ln_2.weight,
        "post_attention_layernorm.bias": block.ln_2.bias,
        "mlp.dense_h_to_4h.weight": block.mlp.c_fc.weight.T.chunk(2)[rank],
        "mlp.dense_h_to_4h.bias": block.mlp.c_fc.bias.chunk(2)[rank],
        "mlp.dense_4h_to_h.weight": block.mlp.c_proj.weight.T.chunk(2, 1)[rank],
        "mlp.dense_4h_to_h.bias": block.mlp.c_proj.bias,
    }
