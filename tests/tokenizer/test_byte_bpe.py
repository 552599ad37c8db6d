"""train-tokenizer --model-type byte-bpe."""

import json

import pytest
import tokenizers

from megatron_lite import main
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.tokenizer import load_tokenizer
from megatron_lite.tokenizer.base import AWKWARD_TEXTS
from tests.support import LLAMA, job, train
from tests.tokenizer.samples import PARAGRAPHS, odd_texts

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<pad>"]
TEXTS = [f"{text}.\n\n    And <|endoftext|> so on.\n" for text in PARAGRAPHS[:100]]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAYON_NUM_THREADS", "1")  # so that the command's value is undone
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in TEXTS))
    words = ["train-tokenizer", "--input", "a.jsonl", "--vocab-size", "400", "--workers", "2"]
    return [*words, "--model-type", "byte-bpe"]


def test_it_is_reproducible_and_gives_any_text_back(command, tmp_path):
    def trained(*flags):
        assert main([*command, *flags, "--overwrite"]) == 0
        return (tmp_path / "tokenizer.json").read_text(encoding="utf-8")

    few = ["--sample-lines", "150"]
    assert (
        trained() == trained() and len({trained(), trained(*few), trained(*few, "--seed=1")}) == 3
    )
    library = tokenizers.Tokenizer.from_str(trained("--chat-tokens", "--special-tokens", "<pad>"))
    ours = load_tokenizer(TokenizerConfig(tokenizer_model="tokenizer.json"))
    assert (ours.vocab_size, ours.eod_id, ours.adds_bos) == (400, 396, False)
    assert ours.pieces()[396:] == SPECIAL
    assert [len(ours.encode(text)) for text in (" the", ".\n\n", "   ", "2024")] == [1, 1, 1, 4]
    assert [row.tolist() for row in ours.encode_arrays(AWKWARD_TEXTS)] == [
        library.encode(text).ids for text in AWKWARD_TEXTS
    ]
    for text in [*AWKWARD_TEXTS, *odd_texts(), *SPECIAL, "\u2581 \u0120the"]:
        ids = ours.encode(text)
        assert ours.decode(ids) == text and max(ids, default=0) < 396


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model-type", "bpe", "--chat-tokens"], "--chat-tokens needs --model-type byte-bpe"),
        (["--model-type", "unigram", "--special-tokens", "<a>"], "--special-tokens needs"),
        (["--special-tokens", "the"], "mistaken for ordinary text"),
        (["--special-tokens", "\u0120."], "mistaken for ordinary text"),
        (["--vocab-size", "260", "--chat-tokens", "--special-tokens", "<a>", "<b>"], "least 261"),
        (["--vocab-size", "1e12"], "too large for this text. Pass at most"),
        (["--output", "tokenizer.model"], "Name it tokenizer.json"),
        (["--output", "model/tokenizer_config.json", "--overwrite"], "never replaced"),
        (["--output", "model"], "tokenizer_config.json of another tokenizer"),
    ],
)
def test_refusals(command, tmp_path, capsys, flags, message):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "tokenizer_config.json").write_text("{}")
    before = set(tmp_path.rglob("*"))
    assert main([*command, *flags]) == 2
    assert message in capsys.readouterr().err and set(tmp_path.rglob("*")) == before


@pytest.mark.slow
def test_from_raw_text_to_a_chat_model_in_transformers(command, tmp_path):
    from transformers import AutoConfig, AutoTokenizer

    assert main([*command, "--chat-tokens"]) == 0
    named = ["--tokenizer-model", "tokenizer.json"]
    words = ["preprocess", "--input", "a.jsonl", "--output-prefix", "a", "--append-eod"]
    assert main([*words, *named, "--workers", "1"]) == 0
    own = {"tokenizer_type": None, "vocab_size": None, "train_iters": 2, "seq_length": 64}
    train([*job("a_text_document", "base", LLAMA, **own), *named])
    chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "The king."}]
    (tmp_path / "chats.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 40)
    tuning = "--finetune --train-data chats.jsonl --epochs 1 --micro-batch-size 2 --lr 1e-3"
    train(["--load", "base", "--save", "chat", "--seq-length", "64", *tuning.split()])
    assert main(["generate", "--model", "chat", "--prompt", "Who?", "--max-new-tokens", "3"]) == 0
    assert main(["convert", "--input", "chat", "--to", "hf", "--output", "export"]) == 0

    exported = AutoTokenizer.from_pretrained("export")
    assert len(exported) == AutoConfig.from_pretrained("export").vocab_size == 400
    ids = exported.encode(TEXTS[0], split_special_tokens=True)
    assert IndexedFile("a_text_document").sequence(0).tolist() == [*ids, 397]
    rendered = exported.apply_chat_template(chat, return_dict=False)
    assert rendered.count(398) == rendered.count(399) == 2
