import json

import pytest
import sentencepiece

from megatron_lite import UserError, main
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.tokenizer import (
    ByteTokenizer,
    add_tokens,
    from_hf,
    load_tokenizer,
    open_saved_tokenizer,
)
from megatron_lite.tokenizer.base import MANIFEST
from tests.tokenizer.samples import (
    CONTROLS,
    PARAGRAPHS,
    PROSE,
    foreign_model,
    load_model,
    odd_texts,
    our_model,
    write_gpt2_files,
)

KINDS = {
    "bytes": lambda folder: ByteTokenizer(),
    "bpe": lambda folder: load_model(folder, our_model()),
    "no-bos": lambda folder: load_model(folder, our_model(), "GPTSentencePieceTokenizer"),
    "megatron-tokens": lambda folder: load_model(folder, our_model(), "SentencePieceTokenizer"),
    "unigram": lambda folder: load_model(folder, our_model("unigram")),
    "normalizing": lambda folder: load_model(folder, foreign_model(user_defined_symbols=["=="])),
    "no-prefix": lambda folder: load_model(folder, foreign_model(add_dummy_prefix=False)),
    "gpt2": lambda folder: load_tokenizer(write_gpt2_files(folder)),
    "added": lambda folder: load_model(folder, our_model(), add_tokens=("The", "<new>")),
}


def auto(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def assert_survives_export(tokenizer, folder):
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')  # It sways AutoTokenizer.
    tokenizer.save_hf(folder)
    exported = auto(folder)
    bos = [tokenizer.bos_id] if tokenizer.adds_bos else []
    for text in [*PARAGRAPHS[:150], *odd_texts(), *(" " * count + "x" for count in range(40))]:
        assert exported.encode(text) == bos + tokenizer.encode(text), repr(text)
    assert (exported.eos_token_id, len(exported)) == (tokenizer.eod_id, tokenizer.vocab_size)
    back = load_tokenizer(TokenizerConfig(tokenizer_model=str(folder)))
    assert (back.fingerprint, back.adds_bos) == (tokenizer.fingerprint, tokenizer.adds_bos)
    ids = tokenizer.encode(" so it is")
    assert back.decode([*bos, *ids, tokenizer.eod_id]) == tokenizer.decode(ids)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_survives_saving_and_export(kind, tmp_path):
    tokenizer = KINDS[kind](tmp_path)
    assert_survives_export(tokenizer, tmp_path / "hf")
    tokenizer.save(tmp_path / "saved")
    opened = open_saved_tokenizer(tmp_path / "saved")
    assert (opened.identity, opened.adds_bos) == (tokenizer.identity, tokenizer.adds_bos)
    typed = tokenizer.encode("a " + " b".join(CONTROLS) + "<EOD>")
    assert not {tokenizer.eod_id, tokenizer.bos_id} & set(typed)


@pytest.mark.parametrize("kind", ["bytes", "bpe", "unigram", "gpt2", "added"])
def test_decoding_gives_the_text_back(kind, tmp_path):
    tokenizer = KINDS[kind](tmp_path)
    for text in odd_texts(more=CONTROLS):
        if not (kind == "added" and text.startswith("The")):
            assert tokenizer.decode([*tokenizer.encode(text), tokenizer.vocab_size + 3]) == text


def test_llama2(reference_data, tmp_path):
    path = str(reference_data / "llama2-tokenizer.model")
    tokenizer = load_tokenizer(TokenizerConfig(tokenizer_model=path))
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eod_id) == (32000, 1, 2)
    assert tokenizer.adds_bos
    assert tokenizer.encode(PROSE) == sentencepiece.SentencePieceProcessor(path).encode(PROSE)
    assert_survives_export(tokenizer, tmp_path / "hf")


def test_fingerprints_tell_tokenizers_apart_and_never_drift(tmp_path):
    fingerprints = {kind: make(tmp_path).fingerprint for kind, make in KINDS.items()}
    assert fingerprints.pop("no-bos") == fingerprints["bpe"]
    assert len(set(fingerprints.values())) == len(fingerprints)
    assert fingerprints["bytes"] == "c2578382dd64e3d3"  # Users' sidecars hold it.


def test_the_forks_sentencepiece_tokenizer_appends_its_tokens(tmp_path):
    tokenizer = KINDS["megatron-tokens"](tmp_path)
    assert tokenizer.pieces()[600:] == ["<CLS>", "<SEP>", "<EOD>", "<MASK>", "<PAD>"]
    assert (tokenizer.eod_id, tokenizer.adds_bos) == (602, False)


def test_gpt2_files_give_the_ids_of_transformers_own_class(tmp_path):
    from transformers import GPT2Tokenizer

    ours, theirs = KINDS["gpt2"](tmp_path), GPT2Tokenizer.from_pretrained(tmp_path)
    assert all(ours.encode(text) == theirs.encode(text) for text in [PROSE, *odd_texts()])


def test_null_tokenizer():
    tokenizer = load_tokenizer(TokenizerConfig("NullTokenizer"), vocab_size=10)
    assert (tokenizer.vocab_size, tokenizer.eod_id) == (11, 10)
    assert tokenizer.encode("3 0\n9") == tokenizer.to_hf().encode("3 0\n9") == [3, 0, 9]
    with pytest.raises(UserError, match="not '11'"):
        tokenizer.encode("1 11")


def test_added_tokens_follow_the_old_ids_and_leave_the_text_around_them_alone(tmp_path):
    base = KINDS["bpe"](tmp_path)
    grown = add_tokens(base, ["<gene>", "<cell>"])
    ids = grown.encode("a<cell>b <gene>")
    assert grown.vocab_size == 602 and [id_ for id_ in ids if id_ >= 600] == [601, 600]
    assert grown.decode(ids) == "a<cell>b <gene>"
    assert grown.encode(PROSE) == base.encode(PROSE)
    assert add_tokens(grown, ["<gene>"]).identity == grown.identity


def test_a_chat_template_and_its_tokens_are_kept(tmp_path):
    changed = ByteTokenizer().to_hf()
    changed.add_special_tokens({"extra_special_tokens": ["<|turn|>"], "pad_token": "<pad>"})
    changed.chat_template = "{% for m in messages %}<|turn|>{{ m.content }}{% endfor %}"
    changed("leaves truncation on", truncation=True, max_length=2)
    from_hf(changed).save(tmp_path)
    opened = open_saved_tokenizer(tmp_path)
    assert opened.encode("<|turn|>") == list(b"<|turn|>")
    back = opened.to_hf()
    chat = back.apply_chat_template([{"role": "user", "content": "hi"}])["input_ids"]
    assert chat == [changed.convert_tokens_to_ids("<|turn|>"), *b"hi"]
    assert back.pad_token == "<pad>"


def test_t5_style_end_token_typed_in_text_stays_text(tmp_path):
    from transformers import T5Tokenizer

    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("\u2581", -1.0), ("s", -2.0)]
    tokenizer = from_hf(T5Tokenizer(vocab=pieces, extra_ids=0))
    assert (tokenizer.eod_id, tokenizer.adds_eod, tokenizer.adds_bos) == (1, True, False)
    assert tokenizer.encode("s </s>") == [3, 4, 3, 2, 4, 2]


def test_a_tokenizer_that_is_only_python_code(tmp_path):
    from transformers import ByT5Tokenizer

    from_hf(ByT5Tokenizer()).save(tmp_path)
    tokenizer = open_saved_tokenizer(tmp_path)
    assert tokenizer.encode("a</s>") == [byte + 3 for byte in b"a</s>"]
    assert tokenizer.to_hf().encode("a") == [100, tokenizer.eod_id]


def test_a_repositorys_code_runs_only_when_trusted(tmp_path, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    code = "from transformers import ByT5Tokenizer\nclass Mine(ByT5Tokenizer): pass\n"
    (tmp_path / "mine.py").write_text(code)
    settings = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="--trust-remote-code"):
        load_tokenizer(TokenizerConfig("HFTokenizer", str(tmp_path)))
    trusted = TokenizerConfig("HuggingFaceTokenizer", str(tmp_path), trust_remote_code=True)
    assert load_tokenizer(trusted).encode("a") == [100]


def test_a_bare_tokenizer_json(tmp_path):
    (tmp_path / "mine.JSON").write_text(ByteTokenizer().hf_form()[0], encoding="utf-8")
    tokenizer = load_tokenizer(TokenizerConfig(tokenizer_model=str(tmp_path / "mine.JSON")))
    assert (tokenizer.fingerprint, tokenizer.eod_id) == (ByteTokenizer().fingerprint, 256)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "No tokenizer is named"),
        ({"tokenizer_type": "Llama2Tokenizer"}, "needs --tokenizer-model"),
        ({"tokenizer_model": "gone.model"}, "gone.model does not exist"),
        ({"tokenizer_model": "./gone"}, "gone does not exist"),
        ({"tokenizer_model": "./modell"}, "Did you mean model"),
        ({"tokenizer_model": "junk"}, "not a SentencePiece model"),
        ({"tokenizer_model": "empty"}, "not a SentencePiece model"),
        ({"tokenizer_model": "pointer"}, "git lfs pull"),
        ({"tokenizer_model": "cloned"}, "git lfs pull"),
        ({"tokenizer_model": "model"}, "holds no tokenizer files"),
        ({"tokenizer_type": "HFTokenizer", "tokenizer_model": "junk"}, "Llama2Tokenizer"),
        ({"tokenizer_type": "ByteTokenizer", "tokenizer_model": "junk"}, "reads no"),
        ({"vocab_file": "junk"}, "both --vocab-file and --merge-file"),
        ({"vocab_file": "junk", "merge_file": "junk"}, "not a vocab.json"),
        ({"tokenizer_type": "NullTokenizer"}, "--vocab-size"),
    ],
)
def test_refusals(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "junk").write_text("not a tokenizer")
    (tmp_path / "empty").touch()
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "cloned").mkdir()
    (tmp_path / "cloned/tokenizer.json").symlink_to(tmp_path / "pointer")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(UserError, match=message):
        load_tokenizer(TokenizerConfig(**flags))


def test_a_mistyped_path_that_could_be_a_hub_id_is_told_of_both(tmp_path, monkeypatch):
    def no_such_repository(*arguments, **settings):
        raise OSError("no such repository")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", no_such_repository)
    # A child process would not see the patch.
    monkeypatch.setattr("megatron_lite.tokenizer.hf_folder.call_in_child", lambda *_: False)
    monkeypatch.chdir(tmp_path)
    ByteTokenizer().save_hf(tmp_path / "models/bytes")
    with pytest.raises(UserError, match=r"no file or folder.*mean models/bytes\?.*hub \(no such"):
        load_tokenizer(TokenizerConfig(tokenizer_model="models/byte"))


def test_a_newer_saved_tokenizer_is_refused(tmp_path):
    (tmp_path / MANIFEST).write_text('{"version": 3}')
    with pytest.raises(UserError, match="newer"):
        open_saved_tokenizer(tmp_path)


def test_train_tokenizer(tmp_path, capsys):
    source, output = tmp_path / "text.txt", tmp_path / "tokenizer.model"
    source.write_text(PROSE[:30000].replace("\n", " "), encoding="utf-8")  # one very long line

    def trained(*flags):
        words = ["--input", str(source), "--output", str(output), "--vocab-size", "400", *flags]
        assert main(["train-tokenizer", *words, "--overwrite"]) == 0
        return output.read_bytes()

    model = trained()
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert processor.vocab_size() == 400 and len(processor.encode("the")) == 1
    few = ["--sample-lines", "20"]
    others = [trained("--model-type", "unigram"), trained(*few), trained(*few, "--seed", "1")]
    assert trained() == model and len({model, *others}) == 4
    words = ["train-tokenizer", "--input", str(source), "--output", str(output)]
    for flags, message in [
        ([], "--overwrite"),
        (["--overwrite"], "too large for this text. Pass at most"),
        (["--overwrite", "--vocab-size", "270"], "Pass at least"),
    ]:
        assert main([*words, *flags]) == 2
        assert message in capsys.readouterr().err
    assert output.read_bytes() == model


def test_train_tokenizer_replaces_only_a_model_and_writes_none_under_a_texts_name(tmp_path, capsys):
    source, notes = tmp_path / "text.model", tmp_path / "notes.model"
    source.write_text(PROSE, encoding="utf-8")
    notes.write_text("mine")
    (tmp_path / "link.model").symlink_to(source)
    words = ["train-tokenizer", "--input", str(source), "--vocab-size", "400", "--overwrite"]
    for output, message in [
        ("text.model", "both an input"),
        ("link.model", "both an input"),
        ("notes.model", "not a SentencePiece model"),
        ("tokenizer.json", "tokenizer.model"),
    ]:
        assert main([*words, "--output", str(tmp_path / output)]) == 2
        assert message in capsys.readouterr().err
    assert (source.read_text(encoding="utf-8"), notes.read_text()) == (PROSE, "mine")
    assert not (tmp_path / "tokenizer.json").exists()


def test_the_nearest_json_of_a_foreign_unigram_model_differs_only_where_two_spellings_tie(tmp_path):
    model = foreign_model(model_type="unigram")
    ours = load_model(tmp_path, model, "GPTSentencePieceTokenizer")
    score = sentencepiece.SentencePieceProcessor(model_proto=model).get_score
    tuned = ours.as_json()
    exported = tuned.to_hf()
    for text in PARAGRAPHS + odd_texts():
        expected, found = ours.encode(text), tuned.encode(text)
        assert exported.encode(text) == found
        assert sum(map(score, found)) == pytest.approx(sum(map(score, expected)), abs=1e-3)
        assert ours.decode(found) == ours.decode(expected)
