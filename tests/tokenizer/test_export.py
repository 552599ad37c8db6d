"""AutoTokenizer gives training's ids for an export, or the run is refused before it trains."""

import json
import sys
from collections import Counter

import pytest
import sentencepiece
from transformers import AutoTokenizer, ByT5Tokenizer, Qwen2Tokenizer, dynamic_module_utils

from megatron_lite import main
from megatron_lite.chat.examples import ExampleMaker
from megatron_lite.config.sections.finetune import FinetuneConfig
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.families.registry import FAMILIES
from megatron_lite.tokenizer import from_hf, hf_export, load_tokenizer, open_saved_tokenizer
from megatron_lite.tokenizer.hf_export import export_tokenizer
from tests.chat.chats import chat
from tests.support import job, train
from tests.tokenizer.samples import (
    PARAGRAPHS,
    extended,
    foreign_model,
    load_model,
    odd_texts,
    our_model,
    write_gpt2_files,
    write_jsonl,
)

TEXTS = [*PARAGRAPHS[:150], *odd_texts()]


def tied_model():
    return extended(our_model(), foreign_model(vocab_size=900))


def export(tokenizer, folder, model_type):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    export_tokenizer(tokenizer, folder)
    return folder


def assert_gives(expected, folder, **settings):
    exported = AutoTokenizer.from_pretrained(folder, **settings)
    assert [exported.encode(text) for text in TEXTS] == expected
    return exported


def reference(model):
    return sentencepiece.SentencePieceProcessor(model_proto=model).encode(TEXTS, add_bos=True)


@pytest.fixture
def module_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("model_type", [*FAMILIES, "phi3"])
def test_every_model_type_gives_sentencepieces_ids(model_type, tmp_path, module_cache):
    folder = export(load_model(tmp_path, our_model()), tmp_path / "hf", model_type)
    assert len(assert_gives(reference(our_model()), folder)) == 600
    if has_code := any(folder.glob("*.py")):
        assert_gives(reference(our_model()), folder, trust_remote_code=True)
    assert not has_code or model_type not in FAMILIES or FAMILIES[model_type].forces_tokenizer_class


def test_under_qwen2_only_qwens_own_rules_go_without_a_class_of_their_own(tmp_path):
    gpt2 = load_tokenizer(write_gpt2_files(tmp_path))
    tokenizers = {
        "qwen": from_hf(Qwen2Tokenizer.from_pretrained(tmp_path)),
        "gpt2": gpt2,
        "byt5": from_hf(ByT5Tokenizer()),
    }
    for name, tokenizer in tokenizers.items():
        folder = export(tokenizer, tmp_path / name, "qwen2")
        end = [tokenizer.eod_id] * tokenizer.adds_eod
        assert_gives([tokenizer.encode(text) + end for text in TEXTS], folder)
        assert any(folder.glob("*.py")) == (name != "qwen")
        load_tokenizer(TokenizerConfig(tokenizer_model=str(folder))).save(folder / "saved")
        assert open_saved_tokenizer(folder / "saved").encode_batch(TEXTS) == tokenizer.encode_batch(
            TEXTS
        )


WITHOUT_JSON = {
    "tied": tied_model,
    "unigram": lambda: foreign_model(model_type="unigram"),
    "normalizing": foreign_model,
    "word": lambda: foreign_model(model_type="word"),
}


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2"])
@pytest.mark.parametrize("kind", WITHOUT_JSON)
def test_a_model_that_no_tokenizer_json_matches(kind, model_type, tmp_path):
    model = WITHOUT_JSON[kind]()
    tokenizer = load_model(tmp_path, model)
    folder = export(tokenizer, tmp_path / "hf", model_type)
    assert not (folder / "tokenizer.json").exists()
    assert_gives(reference(model), folder)
    back = load_tokenizer(TokenizerConfig(tokenizer_model=str(folder)))
    assert (back.identity, back.adds_bos) == (tokenizer.identity, True)


def test_tied_scores_with_added_tokens_and_with_scores_of_their_own(tmp_path, module_cache):
    grown = load_model(tmp_path, tied_model(), add_tokens=("<gene>",))
    folder = export(grown, tmp_path / "tied", "llama")
    exported = assert_gives(reference(tied_model()), folder, trust_remote_code=True)
    ids = grown.encode("a<gene>\nb")
    assert grown.vocab_size - 1 in ids and exported.encode("a<gene>\nb") == [1, *ids]
    assert exported.decode(ids) == "a<gene>\nb"
    trusted = TokenizerConfig(tokenizer_model=str(folder), trust_remote_code=True)
    assert load_tokenizer(trusted).identity == grown.identity

    mended = extended(our_model(), foreign_model(vocab_size=900), lambda number: -1000 - number)
    folder = export(load_model(tmp_path, mended), tmp_path / "mended", "llama")
    assert assert_gives(reference(mended), folder).is_fast


@pytest.mark.parametrize(
    "model", [tied_model, foreign_model, lambda: foreign_model(model_type="unigram")]
)
def test_fine_tuning_has_the_ids_of_the_model_file_and_of_its_export(model, tmp_path, module_cache):
    own = sentencepiece.SentencePieceProcessor(model_proto=model())
    maker = ExampleMaker(load_model(tmp_path, model()), FinetuneConfig(), add_end_token=True)
    folder = export(maker.tokenizer, tmp_path / "hf", "llama")
    exported = AutoTokenizer.from_pretrained(folder)
    start, end = own.vocab_size(), own.vocab_size() + 1
    assert maker.end_of_turn_ids == {end} and exported.eos_token_id == end
    for text in (f"A{text}." for text in TEXTS):
        row = chat("Hi", text)
        example = maker.make(row, Counter())
        asked = [1, start, *own.encode("user\nHi"), end, *own.encode("\n"), start]
        expected = [*asked, *own.encode(f"assistant\n{text}"), end]
        assert example.tokens[: len(expected)].tolist() == expected
        assert example.tokens.tolist() == exported.apply_chat_template(row["messages"])["input_ids"]
        trained = example.tokens[example.mask].tolist()
        assert trained[-1] == end and own.decode(trained[:-1]).strip() == own.decode(
            own.encode(text)
        )
    maker.tokenizer.save(tmp_path / "hf")  # A resumed run begins from this one.
    again = ExampleMaker(open_saved_tokenizer(tmp_path / "hf"), FinetuneConfig())
    assert again.settings == maker.settings


def text_job(tmp_path, model, **options):
    (tmp_path / "my.model").write_bytes(model)
    options |= {
        "tokenizer_model": tmp_path / "my.model",
        "tokenizer_type": None,
        "vocab_size": None,
    }
    options |= {"train_data": write_jsonl(tmp_path / "a.jsonl", PARAGRAPHS[:60]), "train_iters": 1}
    return job(None, tmp_path / "run", data_cache_path=tmp_path / "cache", **options)


def test_a_qwen2_export_is_read_right_by_transformers_and_by_us(tmp_path):
    train(text_job(tmp_path, our_model(), add_qkv_bias=True, sliding_window=8, export_hf=True))
    folder = tmp_path / "run/hf"
    assert json.loads((folder / "config.json").read_text())["model_type"] == "qwen2"
    assert_gives(reference(our_model()), folder)
    back = load_tokenizer(TokenizerConfig(tokenizer_model=str(folder)))
    assert [[1, *ids] for ids in back.encode_batch(TEXTS)] == reference(our_model())


def test_a_run_is_refused_before_training_if_no_class_serves(tmp_path, capsys, monkeypatch):
    words = text_job(tmp_path, tied_model())
    assert main(["train", *words, "--export-hf"]) == 2
    assert "--no-export-hf" in capsys.readouterr().err and not (tmp_path / "run").exists()
    train(words)
    convert = ["convert", "--input", str(tmp_path / "run"), "--to", "hf", "--output"]
    assert main([*convert, str(tmp_path / "hf")]) == 0
    assert_gives(reference(tied_model()), tmp_path / "hf")

    monkeypatch.setattr(hf_export, "_pin_class", lambda *_: None)  # as if transformers ignored it
    (tmp_path / "other").mkdir()
    words = text_job(tmp_path / "other", our_model(), add_qkv_bias=True, sliding_window=8)
    assert main(["train", *words, "--export-hf"]) == 2
    assert "as Qwen2Tokenizer" in capsys.readouterr().err and not (tmp_path / "other/run").exists()
