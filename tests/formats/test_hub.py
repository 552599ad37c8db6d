"""Downloading and publishing, with the real client and a stand-in server."""

import json
import shlex
import time

import pytest
import sentencepiece
import yaml
from huggingface_hub import constants

from megatron_lite import main
from megatron_lite.config.sections.export import ExportConfig
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.formats.hf.files import ModelFiles
from megatron_lite.formats.hf.local_paths import without_local_paths
from megatron_lite.formats.hf.publish import check_publishable, publish
from megatron_lite.formats.sources import open_source
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import load_tokenizer
from tests.formats.models import convert, edit_json, gap, load_hf, refusal
from tests.formats.stand_in_hub import Handler


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_only_what_is_read_is_fetched_and_the_cache_then_serves_offline(hub, llama, monkeypatch):
    others = {"pytorch_model.bin": b"the same again", "model.onnx": b"and again"}
    hub.repos["them/tiny"] = {"private": False, "files": files_in(llama) | others}
    source = open_source("them/tiny")
    assert source.model_config.num_layers == 2 and hub.downloads == ["config.json"]
    assert source.hub_details().base_model == "them/tiny"
    assert source.tokenizer().eod_id == 256
    assert not [name for name in hub.downloads if "safetensors" in name]
    assert gap(source, load_hf(llama)) < 1e-4
    assert not others.keys() & set(hub.downloads)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.repos.clear()
    offline = open_source("them/tiny")
    assert gap(offline, source) == 0 and offline.hub_details() == source.hub_details()
    assert offline.tokenizer().eod_id == 256
    with pytest.raises(UserError, match="hf download them/other"):
        open_source("them/other")


def test_an_optional_file_that_is_out_of_reach_stops_the_work(hub, llama, monkeypatch):
    template = {"chat_template.jinja": b"{{ messages }}"}
    hub.repos["them/tiny"] = {"private": False, "files": files_in(llama) | template}
    files = ModelFiles("them/tiny")
    assert files.find("config.json") and files.find("absent.json") is None
    assert files.find("tokenizer.json") and files.find("tokenizer_config.json")
    with monkeypatch.context() as mirror:
        mirror.setattr(Handler, "download", lambda *_: (404, b"", {}))
        assert files.find("absent_from_a_mirror.json") is None
    hub.is_down = True
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The client waits between its tries.
    assert files.find("config.json") and files.find("absent.json") is None
    with pytest.raises(UserError, match=r"lacks generation_config\.json.*HF_HUB_OFFLINE"):
        files.find("generation_config.json")
    with pytest.raises(UserError, match=r"lacks chat_template\.jinja"):
        load_tokenizer(TokenizerConfig(tokenizer_model="them/tiny"))


def test_a_name_that_is_neither_here_nor_there(hub, tmp_path, capsys):
    assert "runs/typo is no folder here" in refusal(capsys, "runs/typo", tmp_path / "out")


@pytest.mark.parametrize("public", [False, True])
def test_the_folder_is_published_and_private_by_default(public, hub, llama, tmp_path):
    flags = ["--push-to-hub", "tuned", *["--public"] * public]
    assert convert(llama, tmp_path / "out", "hf", *flags) == 0
    assert hub.repos == {"me/tuned": {"private": not public, "files": files_in(tmp_path / "out")}}


def test_a_new_upload_leaves_no_old_weights_and_names_its_base(hub, llama, tmp_path):
    hub.repos["them/tiny"] = {"private": False, "files": files_in(llama)}
    old = ["adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"]
    others = ["LICENSE", "models/run1/model.safetensors", "model_v1.safetensors", "old/config.json"]
    earlier = files_in(llama) | dict.fromkeys(old + others, b"mine")
    hub.repos["me/tuned"] = {"private": True, "files": earlier}
    assert convert("them/tiny", tmp_path / "out", "hf", "--push-to-hub", "me/tuned") == 0
    files = hub.repos["me/tuned"]["files"]
    assert files == files_in(tmp_path / "out") | dict.fromkeys(others, b"mine")
    assert yaml.safe_load(files["README.md"].split(b"---")[1])["base_model"] == "them/tiny"


@pytest.mark.parametrize("name", ["me/open", "open"])
def test_a_public_repository_is_refused_before_the_work(name, hub, llama, tmp_path, capsys):
    hub.repos["me/open"] = {"private": False, "files": {}}
    message = refusal(capsys, llama, tmp_path / "out", "hf", "--push-to-hub", name)
    assert "me/open is public, and --public was not given" in message
    assert not hub.repos["me/open"]["files"]


def test_an_outage_stops_no_job_and_the_upload_checks_again(hub, llama, tmp_path, caplog):
    hub.is_down, hub.repos["me/open"] = True, {"private": False, "files": {}}
    export = ExportConfig(push_to_hub="me/open")
    check_publishable(export)
    assert "asked again before the upload" in caplog.text
    hub.is_down = False
    assert convert(llama, tmp_path / "out") == 0
    with pytest.raises(UserError, match="me/open is public"):
        publish(tmp_path / "out", export)
    assert not hub.repos["me/open"]["files"]


def test_a_repository_that_stays_private_is_not_called_public(hub, llama, tmp_path, capsys):
    hub.repos["me/shut"] = {"private": True, "files": {}}
    assert convert(llama, tmp_path / "out", "hf", "--push-to-hub", "me/shut", "--public") == 0
    message = capsys.readouterr().err
    assert "stays so" in message and "(private)" in message


def test_the_retry_of_a_failed_upload_sends_only_the_export_and_only_in_private(
    hub, llama, tmp_path, capsys
):
    hub.refuses_commits, output = True, tmp_path / "my model"
    assert convert(llama, output, "hf", "--push-to-hub", "me/tuned") == 2
    reason, command = capsys.readouterr().err.split("To try again, run: ")
    program, *retry = shlex.split(command)
    assert "quota" in reason and program == "megatron-lite"
    assert gap(load_hf(output), load_hf(llama)) == 0

    exported, repository = files_in(output), hub.repos["me/tuned"]
    (output / "notes.txt").write_text("not for others")
    hub.refuses_commits = repository["private"] = False
    assert main(retry) == 2 and not repository["files"]
    repository["private"] = True
    assert main(retry) == 0 and repository["files"] == exported

    (output / "model.safetensors").unlink()
    assert main(retry) == 2 and "lacks model.safetensors" in capsys.readouterr().err
    assert main(["publish", "--input", str(llama), "--push-to-hub", "me/tuned"]) == 2
    assert repository["files"] == exported


def test_no_local_path_is_uploaded(hub, llama, tmp_path):
    corpus = tmp_path / "secret-project.txt"
    corpus.write_text("the quick brown fox jumps over the lazy dog\n" * 20)
    sentencepiece.SentencePieceTrainer.train(
        input=corpus, model_prefix=tmp_path / "secret", vocab_size=40, model_type="bpe"
    )
    edit_json(llama / "config.json", teacher={"_name_or_path": "secret/a", "data_dir": "/secret"})
    flags = ["--tokenizer-model", tmp_path / "secret.model", "--push-to-hub", "me/tuned"]
    assert convert(llama, tmp_path / "out", "hf", *flags) == 0
    files = hub.repos["me/tuned"]["files"]
    assert not [name for name, content in files.items() if b"secret" in content]
    trained = sentencepiece.SentencePieceProcessor(str(tmp_path / "secret.model"))
    uploaded = sentencepiece.SentencePieceProcessor(model_proto=files["tokenizer.model"])
    assert uploaded.encode(corpus.read_text()) == trained.encode(corpus.read_text())


@pytest.mark.parametrize(
    ("base", "uploaded"),
    [
        ("them/tiny", ["them/tiny", None]),
        ("/home/me/base", [None, None]),
        (f"/home/me/hub/models--them--tiny/snapshots/{'a' * 40}", ["them/tiny", "a" * 40]),
    ],
)
def test_an_uploaded_adapter_names_its_base_only_by_a_hub_id(base, uploaded, tmp_path):
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps({"base_model_name_or_path": base, "revision": None}))
    content = without_local_paths(path)
    assert list(json.loads(path.read_text() if content is path else content).values()) == uploaded


def test_a_bad_name_or_no_token_is_caught_first(hub, llama, tmp_path, capsys, monkeypatch):
    def message(*flags):
        return refusal(capsys, llama, tmp_path / "out", "hf", *flags)

    for name in ("", "a/b/c", "me/my model"):
        assert "needs a repository name" in message("--push-to-hub", name)
    assert "--public needs --push-to-hub" in message("--public")
    hub.token_role = "read"
    assert "may only read" in message("--push-to-hub", "me/tuned")
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "does not accept the token" in message("--push-to-hub", "me/tuned")
    monkeypatch.delenv("HF_TOKEN")
    assert "HF_TOKEN" in message("--push-to-hub", "me/tuned")
    assert not hub.repos
