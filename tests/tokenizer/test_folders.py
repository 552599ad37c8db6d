"""A Hugging Face folder's ids are those of its own file."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from megatron_lite import UserError, main
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.formats.checkpoint.store import find_checkpoint
from megatron_lite.formats.hf.files import ModelFiles
from megatron_lite.tokenizer import load_tokenizer, open_saved_tokenizer
from megatron_lite.tokenizer.hf_export import export_tokenizer
from tests.support import ROOT, job, series, train
from tests.tokenizer.samples import PARAGRAPHS, odd_texts, our_model, write_jsonl

DIGITS = Path(__file__).parents[1] / "formats/v1_auto_tokenizer/digits"  # split as SmolLM2's are
LIST = "List:\n  1. pay 37\n  2. go on"
LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}


def load(folder, **flags):
    return load_tokenizer(TokenizerConfig(tokenizer_model=str(folder), **flags))


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def test_tokenizer_json_outranks_the_class_also_without_torch(tmp_path):
    expected = tokenizers.Tokenizer.from_file(str(DIGITS / "tokenizer.json")).encode(LIST).ids
    assert (
        load(DIGITS).encode(LIST) == expected != AutoTokenizer.from_pretrained(DIGITS).encode(LIST)
    )
    script = "import sys; from megatron_lite import main; "
    script += "assert main(sys.argv[1:]) == 0 and 'torch' not in sys.modules"
    words = ["--input", write_jsonl(tmp_path / "a.jsonl", [LIST]), "--tokenizer-model", DIGITS]
    words += ["--output-prefix", tmp_path / "a"]
    subprocess.run([sys.executable, "-c", script, "preprocess", *words], cwd=ROOT, check=True)
    assert IndexedFile(tmp_path / "a_text_document").sequence(0).tolist() == expected


def test_the_other_files_add_tokens_and_names_and_the_class_adds_none(tmp_path):
    shutil.copy(DIGITS / "tokenizer.json", tmp_path)
    size = load(tmp_path).vocab_size
    assert load(tmp_path).eod_id == 0  # by its usual name
    write(tmp_path, config={"model_type": "gpt2"})
    assert (load(tmp_path).bos_id, load(tmp_path).adds_bos) == (0, False)  # as GPT-2's class says

    added = {str(size): {"content": "<end>", "special": True}}
    settings = {"tokenizer_class": "LlamaTokenizer", "eos_token": "<end>"}
    write(tmp_path, tokenizer_config=settings | {"added_tokens_decoder": added})
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    tokenizer = load(tmp_path)
    assert (tokenizer.vocab_size, tokenizer.eod_id) == (size + 1, size)
    assert tokenizer.hf_form()[1]["chat_template"] == "{{ messages }}"
    assert size not in tokenizer.encode("<end>")


@pytest.mark.parametrize("adds_bos", [True, False])
def test_tokenizer_model_with_its_folders_tokens_and_template(adds_bos, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(our_model())
    added = {"600": {"content": "<end>", "special": True}}
    settings = LLAMA | {"eos_token": "<end>", "add_bos_token": adds_bos, "chat_template": "{{ 1 }}"}
    reference = sentencepiece.SentencePieceProcessor(model_proto=our_model())
    texts = [" a", "    return 1", "<end></s>", *odd_texts()]
    for more in ({}, {"601": {"content": "<gene>", "special": False}}):
        write(tmp_path, tokenizer_config=settings | {"added_tokens_decoder": added | more})
        load(tmp_path).save(tmp_path / "saved")
        tokenizer = open_saved_tokenizer(tmp_path / "saved")
        assert tokenizer.encode_batch(texts) == reference.encode(texts)
        assert (tokenizer.eod_id, tokenizer.adds_bos) == (600, adds_bos)
        assert tokenizer.to_hf().chat_template == "{{ 1 }}"
        assert (601 in tokenizer.encode("a<gene>")) == bool(more)


def test_a_llama2_folder_keeps_the_indentation_of_humaneval(reference_data, tmp_path):
    model = shutil.copy(reference_data / "llama2-tokenizer.model", tmp_path / "tokenizer.model")
    write(tmp_path, tokenizer_config=LLAMA, config={"model_type": "llama"})
    with gzip.open(reference_data / "HumanEval.jsonl.gz") as lines:
        bodies = [json.loads(line)["canonical_solution"] for line in lines]
    expected = sentencepiece.SentencePieceProcessor(str(model)).encode(bodies)
    tokenizer = load(tmp_path)
    assert tokenizer.encode_batch(bodies) == expected
    (tmp_path / "tokenizer.json").write_text(tokenizer.hf_form()[0], encoding="utf-8")
    assert load(tmp_path).kind == "huggingface" and load(tmp_path).encode_batch(bodies) == expected


def test_add_tokens_makes_a_control_token_one_that_is_found_in_text(tmp_path):
    text = "a<file_sep>b<|endoftext|>"
    plain, tokenizer = load(DIGITS), load(DIGITS, add_tokens=("<file_sep>",))
    assert 1 not in plain.encode(text) and tokenizer.vocab_size == plain.vocab_size
    expected = [*plain.encode("a"), 1, *plain.encode("b<|endoftext|>")]
    assert tokenizer.encode(text) == expected and tokenizer.decode(expected) == text
    assert tokenizer.identity != plain.identity
    export_tokenizer(tokenizer, tmp_path)
    assert load(tmp_path).encode(text) == expected


def test_a_run_with_a_repositorys_own_tokenizer_resumes(tmp_path, monkeypatch, capsys):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        monkeypatch.delitem(sys.modules, name)
    home, run = tmp_path / "home", tmp_path / "run"
    home.mkdir()
    (home / "loud.py").write_text(
        "from transformers import ByT5Tokenizer\nclass Loud(ByT5Tokenizer):\n"
        "    def _tokenize(self, text): return super()._tokenize(text.upper())\n"
    )
    auto_map = {"AutoTokenizer": ["loud.Loud", None]}
    write(home, tokenizer_config={"tokenizer_class": "Loud", "auto_map": auto_map})
    options = {"tokenizer_type": None, "vocab_size": None, "train_iters": 3}
    options |= {"train_data": write_jsonl(tmp_path / "a.jsonl", PARAGRAPHS[:60])}
    words = job(None, run, data_cache_path=tmp_path / "cache", **options)
    named = ["--tokenizer-model", str(home), "--trust-remote-code"]
    train([*words, *named, "--exit-interval", "1"])
    train([*words, *named, "--exit-interval", "1"])
    shutil.rmtree(home)
    assert main(["train", *words]) == 2 and "--trust-remote-code" in capsys.readouterr().err
    train([*words, "--trust-remote-code"])
    assert len(series(run)) == 3

    shutil.rmtree(tmp_path / "modules")
    assert main(["convert", "--input", str(run), "--output", str(home), "--to", "hf"]) == 0
    with pytest.raises(UserError, match="--trust-remote-code"):
        find_checkpoint(run).tokenizer().encode("a")
    assert not (tmp_path / "modules").exists()  # No code was loaded.
    generate = ["generate", "--model", str(run), "--prompt", "a", "--max-new-tokens", "1"]
    assert (main(generate), main([*generate, "--trust-remote-code"])) == (2, 0)
    assert load(home, trust_remote_code=True).encode("a") == [ord("A") + 3]


def test_a_gated_repository_says_to_ask_for_access(monkeypatch):
    import huggingface_hub
    import transformers.utils.hub
    from huggingface_hub.errors import GatedRepoError

    def gated(*arguments, **settings):
        raise GatedRepoError.__new__(GatedRepoError, "403 Client Error")

    def as_transformers_reports_it(*arguments, **settings):
        try:
            gated()
        except GatedRepoError as error:
            raise OSError("You are trying to access a gated repo.") from error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", gated)
    monkeypatch.setattr(transformers.utils, "cached_file", as_transformers_reports_it)
    for attempt in (lambda: load("lab/big"), lambda: ModelFiles("lab/big").find("config.json")):
        with pytest.raises(UserError, match=r"lab/big is gated\. Ask for access"):
            attempt()
