"""Tokens' bytes against the length of the UTF-8 text that they came from."""

import numpy as np
import pytest

from megatron_lite.tokenizer import ByteTokenizer, load_tokenizer
from megatron_lite.tokenizer.huggingface import JsonTokenizer
from megatron_lite.tokenizer.text_bytes import TextBytes
from tests.tokenizer.samples import (
    CONTROLS,
    PARAGRAPHS,
    load_model,
    odd_texts,
    our_model,
    write_gpt2_files,
)

TEXTS = [*PARAGRAPHS[:200], *odd_texts(more=CONTROLS)]


def assert_counts_utf8(tokenizer, texts):
    counter, ends = TextBytes(tokenizer), [[tokenizer.eod_id]]
    ends += [[tokenizer.eod_id, tokenizer.bos_id]] * (tokenizer.bos_id is not None)
    for end in ends:
        for text in texts:
            ids = np.array([*end, *tokenizer.encode(text), *end, tokenizer.vocab_size + 5])
            assert counter.count(ids[1:], ids[:-1]) == len(text.encode()), text


def as_json(tokenizer):
    return JsonTokenizer(*tokenizer.hf_form(), "json")


MAKERS = {
    "bytes": lambda _: ByteTokenizer(),
    "byte-level BPE": lambda folder: load_tokenizer(write_gpt2_files(folder)),
    "SentencePiece": lambda folder: load_model(folder, our_model()),
    "SentencePiece as JSON": lambda folder: as_json(load_model(folder, our_model())),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_documents_have_their_utf8_length(kind, tmp_path):
    assert_counts_utf8(MAKERS[kind](tmp_path), TEXTS)


def test_llama_2_on_shakespeare(reference_data, tmp_path):
    tokenizer = load_model(tmp_path, (reference_data / "llama2-tokenizer.model").read_bytes())
    plays = (reference_data / "tinyshakespeare.txt").read_text()[:50_000]
    assert_counts_utf8(tokenizer, [*plays.split("\n\n"), *TEXTS])
