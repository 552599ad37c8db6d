"""Tiny random transformers models on disk, and fine-tuning jobs on them."""

import torch
import transformers

from megatron_lite.tokenizer import ByteTokenizer
from tests import support
from tests.chat.chats import sums, write_rows

_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,  # Large enough for attention, and so any leak, to matter.
}
_PAIR = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 4, "num_layers": 2, "dropout_rate": 0.0}
ARCHITECTURES = {
    "llama": _DECODER,
    "qwen2": _DECODER | {"tie_word_embeddings": True},
    "phi": _DECODER,  # Its output layer has a bias.
    "gpt_neox": _DECODER,
    "gemma2": _DECODER | {"head_dim": 16, "final_logit_softcapping": 3.0, "sliding_window": 8},
    # Our decoder has no dynamic RoPE, which changes nothing at these lengths.
    "mixtral": _DECODER
    | {
        "num_local_experts": 4,
        "head_dim": 16,
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0},
    },
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "bloom": {
        "hidden_size": 32,
        "n_layer": 2,
        "n_head": 4,
        "initializer_range": 0.1,
    },  # no positions
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "t5": _PAIR | {"decoder_start_token_id": 5},
    "switch_transformers": _PAIR
    | {"num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    | {"num_experts": 16, "router_jitter_noise": 0.0, "decoder_start_token_id": 5}
    | {"router_z_loss_coef": 0.1, "router_aux_loss_coef": 0.1},
}
ROWS = sums(12)


def auto_class(config):
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def load(folder):
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)


def save_tiny(folder, architecture, **changes):
    tokenizer = ByteTokenizer()
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eod_id, "pad_token_id": 0}
    settings = ARCHITECTURES[architecture] | ids | {"vocab_size": tokenizer.vocab_size} | changes
    config = transformers.AutoConfig.for_model(architecture, **settings)
    torch.manual_seed(0)
    auto_class(config).from_config(config).save_pretrained(folder)
    tokenizer.save_hf(folder)
    return folder


def job(model, save, **options):
    """Every step trains on all of ROWS, which fill two rows (or twelve without packing)."""
    folder = model.parent
    if not (folder / "train.jsonl").exists():
        write_rows(folder / "train.jsonl", ROWS)
        write_rows(folder / "valid.jsonl", sums(4, len(ROWS)))
    is_pair = transformers.AutoConfig.from_pretrained(model).is_encoder_decoder
    unpacked = is_pair or options.get("no_packing")
    unset = ("data_path", "split", "tokenizer_type", "vocab_size", "make_vocab_size_divisible_by")
    values = dict.fromkeys([*unset, "hidden_dropout", "attention_dropout"]) | {
        "hf_model": model,
        "train_data": folder / "train.jsonl",
        "valid_data": folder / "valid.jsonl",
        "data_cache_path": folder / "cache",
        "chat_template": "none",
        "seq_length": 160,
        "micro_batch_size": 3 if unpacked else 1,
        "global_batch_size": 12 if unpacked else 2,
        "train_iters": 3,
        "no_export_hf": True,
    }
    if options.get("export_hf"):
        del values["no_export_hf"]
    return support.job(None, save, {}, **values | options)


def reference_loss(model, rows=ROWS, **inputs):
    """transformers' own loss, one example at a time, as a mean over all their answer tokens."""
    eos, total, count = ByteTokenizer().eod_id, 0.0, 0
    for row in rows:
        prompt, answer = list(row["prompt"].encode()), [*row["response"].encode(), eos]
        ids, labels = prompt + answer, [-100] * len(prompt) + answer
        if model.config.is_encoder_decoder:
            ids, labels = [*prompt, eos], answer
        loss = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels]), **inputs).loss
        total, count = total + loss * len(answer), count + len(answer)
    return total / count
