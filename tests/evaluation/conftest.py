import pytest

from megatron_lite.tokenizer import ByteTokenizer

SIZES = {"vocab_size": 260, "bos_token_id": None, "eos_token_id": 256, "pad_token_id": 256}
DECODER = SIZES | {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 96,
    "initializer_range": 0.3,
}
# The first two run on our decoder, and the others through transformers.
ARCHITECTURES = {
    "llama": DECODER | {"intermediate_size": 48, "num_key_value_heads": 2},
    "gpt2": DECODER,
    "phi": DECODER | {"intermediate_size": 48},
    "gpt_bigcode": DECODER,
    "t5": SIZES
    | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    | {"decoder_start_token_id": 0, "initializer_factor": 6.0},
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder and the transformers form of a random model that reads bytes."""
    import torch
    import transformers

    made = {}

    def make(kind):
        if kind not in made:
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(kind, **ARCHITECTURES[kind])
            head = "AutoModelForSeq2SeqLM" if kind == "t5" else "AutoModelForCausalLM"
            network = getattr(transformers, head).from_config(config).eval()
            folder = tmp_path_factory.mktemp(kind)
            network.save_pretrained(folder)
            ByteTokenizer().save_hf(folder)
            made[kind] = folder, network
        return made[kind]

    return make
