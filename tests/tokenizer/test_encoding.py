"""The corpus path gives the ids that the libraries give for each whole text."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece
import tokenizers

from megatron_lite.tokenizer import (
    add_tokens,
    base,
    load_tokenizer,
    long_texts,
    word_cache,
)
from megatron_lite.tokenizer.huggingface import JsonTokenizer
from tests.support import ROOT
from tests.tokenizer.samples import (
    CONTROLS,
    PARAGRAPHS,
    PROSE,
    extended,
    foreign_model,
    load_model,
    odd_texts,
    our_model,
    write_gpt2_files,
    write_jsonl,
)

LOSSLESS = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
MODELS = {
    "ours": our_model,
    "tied scores": lambda: extended(our_model(), foreign_model(vocab_size=900)),
    "normalizing": lambda: foreign_model(user_defined_symbols=["==", "\x01"]),
    "no prefix": lambda: foreign_model(add_dummy_prefix=False, **LOSSLESS),
    "pieces across words": lambda: foreign_model(split_by_whitespace=False),
    "suffix": lambda: foreign_model(treat_whitespace_as_suffix=True),
    "unigram": lambda: foreign_model(model_type="unigram"),
}
# Words that differ only at the end of what the cache compares, or beyond it.
ALIKE = ["a" * size + end for size in range(5, 19) for end in ("", "\0", "b", "\u00e9")]
CORPUS = ["", " ", *PARAGRAPHS[:200], *odd_texts(600, [*CONTROLS, "\u2581", "\x01", *ALIKE])]
CORPUS += [*ALIKE, " ".join(ALIKE), "\0" * 16, ""]
CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]


def ids(tokenizer, texts):
    return [row.tolist() for row in tokenizer.encode_arrays(texts)]


@pytest.mark.parametrize("row_bits", [3, 19])  # In the small cache, words keep colliding.
@pytest.mark.parametrize("kind", MODELS)
def test_remembered_words_give_sentencepieces_ids(kind, row_bits, tmp_path, monkeypatch):
    monkeypatch.setattr(word_cache, "ROW_BITS", row_bits)
    model = MODELS[kind]()
    tokenizer = load_model(tmp_path, model)
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(CORPUS)
    batches = [CORPUS[start : start + 50] for start in range(0, len(CORPUS), 50)] * 2
    with ThreadPoolExecutor(3) as pool:
        found = [row for rows in pool.map(ids, [tokenizer] * len(batches), batches) for row in rows]
    assert found == expected * 2
    assert ids(tokenizer, [""]) == [[]] and ids(tokenizer, []) == []


def test_a_known_word_does_not_go_to_the_library_again(tmp_path, monkeypatch):
    tokenizer = load_model(tmp_path, our_model())
    first = ids(tokenizer, ["to be or not"])[0]
    monkeypatch.setattr(sentencepiece.SentencePieceProcessor, "encode", None)
    assert ids(tokenizer, ["to be or not to be or not"]) == [first * 2]


def test_llama2_on_every_character_and_extended_on_the_plays(reference_data, tmp_path):
    llama = (reference_data / "llama2-tokenizer.model").read_bytes()
    every = ["".join(f" {c}" for c in CHARACTERS[at : at + 256]) for at in range(2, 0x10F800, 256)]
    plays = (reference_data / "tinyshakespeare.txt").read_text().split("\n\n")
    grown = extended(llama, foreign_model(plays, vocab_size=4000))
    for model, texts in [(llama, every), (grown, plays)]:
        tokenizer = load_model(tmp_path, model)
        reference = sentencepiece.SentencePieceProcessor(model_proto=model)
        for start in range(0, len(texts), 500):
            some = texts[start : start + 500]
            assert ids(tokenizer, some) == reference.encode(some, num_threads=1)


def byte_level(kind):
    """Its merges are learned without splitting, so that a wrong cut shows in the ids."""
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    pre, built = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    built.pre_tokenizer = bytes_alone = pre.ByteLevel(False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=pre.ByteLevel.alphabet(), special_tokens=["</s>"]
    )
    blanks = [f"{blank}  " for blank in map(chr, range(0x3001)) if blank.isspace()]
    built.train_from_iterator([*PARAGRAPHS[:100], *odd_texts(), *blanks * 50], trainer)
    patterns = {"qwen": PRETOKENIZE_REGEX, "llama3": TikTokenConverter().pattern, "lines": "\n"}
    if kind in patterns:
        steps = [pre.Split(tokenizers.Regex(patterns[kind]), "isolated"), bytes_alone]
    else:
        steps = [pre.Digits(True)] * (kind == "smollm2") + [pre.ByteLevel(kind == "prefix")]
    built.pre_tokenizer = pre.Sequence(steps)
    if kind == "qwen":
        built.normalizer = tokenizers.normalizers.NFC()
    added = {"spaced token": "the the", "strips": tokenizers.AddedToken("The", rstrip=True)}
    built.add_tokens([added.get(kind, "==")])
    return JsonTokenizer(built.to_str(), {"eos_token": "</s>"}, kind)


REMEMBERED = ["gpt2", "smollm2", "qwen", "llama3"]


@pytest.mark.parametrize("kind", [*REMEMBERED, "lines", "prefix", "spaced token", "strips"])
def test_remembered_words_give_the_ids_of_a_tokenizer_json(kind):
    tokenizer = byte_level(kind)
    blanks = [blank for blank in map(chr, range(0x3001)) if blank.isspace()]
    texts = [*CORPUS, "the the", *odd_texts(600, blanks)]
    assert ids(tokenizer, texts) == ids(tokenizer, texts) == tokenizer.encode_batch(texts)
    assert (tokenizer._words is not None) == (kind in REMEMBERED)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "qwen"])
def test_a_tokenizer_json_with_every_character_on_both_sides_of_a_space(kind):
    tokenizer = byte_level(kind)
    for start in range(0, len(CHARACTERS), 4096):
        some = CHARACTERS[start : start + 4096]
        texts = ["".join(f"{c} {c}  {c}" for c in some[at : at + 32]) for at in range(0, 4096, 32)]
        assert ids(tokenizer, texts) == tokenizer.encode_batch(texts)


def with_digits_in_threes(folder):
    """As Llama 3 splits them, counting from the start of a number however long."""
    definition, settings = load_tokenizer(write_gpt2_files(folder)).hf_form()
    built, pre = tokenizers.Tokenizer.from_str(definition), tokenizers.pre_tokenizers
    split = pre.Split(tokenizers.Regex(r"\d{1,3}| ?\p{L}+|\s+(?!\S)|\s+"), "isolated")
    built.pre_tokenizer = pre.Sequence([split, pre.ByteLevel(False, use_regex=False)])
    built.train_from_iterator([PROSE, "000 " * 999], tokenizers.trainers.BpeTrainer(vocab_size=300))
    return JsonTokenizer(built.to_str(), settings, "threes")


CUT = {
    "sentencepiece": lambda folder: load_model(folder, our_model()),
    "normalizing": lambda folder: load_model(folder, foreign_model()),
    "across words": lambda folder: load_model(folder, MODELS["pieces across words"]()),
    "added": lambda folder: add_tokens(load_model(folder, our_model()), ["of the", "<s>"]),
    "gpt2": lambda folder: load_tokenizer(write_gpt2_files(folder)),
    "threes": with_digits_in_threes,
}


@pytest.mark.parametrize("kind", CUT)
def test_a_long_text_is_cut_without_changing_an_id(kind, tmp_path, monkeypatch):
    for module in (base, long_texts):
        monkeypatch.setattr(module, "STRETCH", 256)
    monkeypatch.setattr(long_texts, "CONTEXT", 64)
    tokenizer, chance = CUT[kind](tmp_path), random.Random(0)
    runs = [letter * size for letter in "0 =-e" for size in (700, 701, 702)]
    texts = [PROSE[:20000], "".join(odd_texts(more=CONTROLS)), *runs]
    texts += ["".join(chance.choices(runs + PARAGRAPHS[:15], k=12)) for _ in range(8)]
    assert ids(tokenizer, texts) == [tokenizer.encode(text) for text in texts]

    calls, library = [], tokenizer._arrays
    monkeypatch.setattr(tokenizer, "_arrays", lambda some: calls.extend(some) or library(some))
    ids(tokenizer, [PROSE[:20000]])
    assert max(map(len, calls)) < 2000


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sentencepiece", "gpt2"])
def test_a_document_of_30_mb_with_a_control_token_takes_little_memory(kind, tmp_path):
    CUT[kind](tmp_path).save(tmp_path / "tokenizer")
    source = write_jsonl(tmp_path / "in.jsonl", ["<s>" + PROSE * 375])
    # VmHWM, since a child's ru_maxrss starts from its parent's.
    script = (
        "import sys; from megatron_lite import main; assert main(sys.argv[1:]) == 0; "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    words = ["preprocess", "--input", source, "--output-prefix", tmp_path / "out"]
    words += ["--tokenizer-model", tmp_path / "tokenizer"]
    output = subprocess.check_output([sys.executable, "-c", script, *words], cwd=ROOT)
    assert int(output.split()[-1]) < 600_000  # kB
