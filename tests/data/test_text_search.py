"""The search against plain string operations on the texts that were indexed."""

import random
import re

import pytest
import tokenizers

from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.data import text_search
from megatron_lite.data.indexed.file import IndexedWriter
from megatron_lite.tokenizer import ByteTokenizer, load_tokenizer

WORDS = [
    "the",
    "The",
    "cat",
    "cats",
    "concat",
    "sat,",
    "on.",
    "don't",
    "C++",
    "naïve",
    "Éclair",
    "éclair",
    "日本語",
    "🙂",
    "x=1",
    "—",
    "42",
]


def words_of(text):
    return re.sub(r"[^\w\s]", "", text.lower()).split()


def runs_of(text, length=13):
    words = words_of(text)
    return {tuple(words[at : at + length]) for at in range(len(words) - length + 1)}


@pytest.fixture(params=["bytes", "byte-level BPE", "SentencePiece"])
def tokenizer(request, tmp_path):
    if request.param == "bytes":
        return ByteTokenizer()
    if request.param == "SentencePiece":
        model = request.getfixturevalue("reference_data") / "llama2-tokenizer.model"
        return load_tokenizer(TokenizerConfig(tokenizer_model=str(model)))
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([" ".join(WORDS)], 300, 1, show_progress=False)
    trained.add_special_tokens(["<|endoftext|>"])
    trained.save(str(tmp_path / "tokenizer.json"))
    return load_tokenizer(TokenizerConfig(tokenizer_model=str(tmp_path / "tokenizer.json")))


def search(folder, documents, texts, tokenizer, run_words=13):
    with IndexedWriter(folder / "data", "<i4") as writer:
        for document in documents:
            writer.add_document([*tokenizer.encode(document), tokenizer.eod_id] if document else [])
    found = text_search.TextSearch(texts, tokenizer, run_words).find(folder / "data")
    return {document: (match.contained, match.overlapping) for document, match in found}


def test_it_finds_what_string_operations_find(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(text_search, "CHUNK_TOKENS", 1)  # The overlap then sets the chunks.
    chance = random.Random(1)
    sizes = [chance.choice([0, 3, 30, 60, 200]) for _ in range(60)] + [4000, 5]
    documents = [
        "".join(chance.choice(WORDS) + chance.choice([" ", " ", "\n", "  "]) for _ in range(size))
        for size in sizes
    ]
    texts = [
        "C++ C++",
        "🙂 —",
        "absent",
        " ".join(documents[-2].split()[-7:]) + " " + documents[-1],
    ]
    for source in chance.choices([text for text in documents if len(text) > 99], k=60):
        start = chance.randrange(len(source) - 50)
        excerpt = source[start : start + chance.choice([4, 7, 11, 20, 40, 70, 150])]
        texts += [excerpt, f"zebra {excerpt.upper().replace(',', ';')} zebra"]
    texts += [documents[-2][at : at + 120] for at in range(0, len(documents[-2]) - 120, 97)]
    text_runs, expected = list(map(runs_of, texts)), {}
    for number, document in enumerate(documents):
        spaced, runs = " ".join(document.split()), runs_of(document)
        contained = {at for at, text in enumerate(texts) if " ".join(text.split()) in spaced}
        overlapping = {at for at, own in enumerate(text_runs) if own & runs}
        if contained or overlapping:
            expected[number] = (contained, overlapping)
    assert any(overlapping - contained for contained, overlapping in expected.values())
    assert search(tmp_path, documents, texts, tokenizer) == expected


def test_thirteen_words_match_and_twelve_do_not_nor_words_of_two_documents(tmp_path):
    words = [f"w{number}" for number in range(20)]
    spans = [(2, 15), (2, 14), (0, 10), (10, 20)]
    documents, texts = [" ".join(words[a:b]) for a, b in spans], [" ".join(words)]
    assert search(tmp_path, documents, texts, ByteTokenizer()) == {0: (set(), {0})}
    assert search(tmp_path, documents, texts, ByteTokenizer(), run_words=0) == {}
