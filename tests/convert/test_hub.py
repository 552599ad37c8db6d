"""Downloading and publishing, with the real client and a stand-in server."""

import pytest
import yaml
from huggingface_hub import constants

from megatron_lite.convert.sources import open_source
from megatron_lite.runtime.errors import UserError
from tests.convert.models import convert, gap, load_hf, refusal


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_only_what_is_read_is_fetched_and_the_cache_then_serves_offline(hub, llama, monkeypatch):
    others = {"pytorch_model.bin": b"the same again", "model.onnx": b"and again"}
    hub.repos["them/tiny"] = {"private": False, "files": files_in(llama) | others}
    source = open_source("them/tiny")
    assert source.model_config.num_layers == 2 and hub.downloads == ["config.json"]
    assert source.hub_details()["base_model"] == "them/tiny"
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


def test_a_name_that_is_neither_here_nor_there(hub, tmp_path, capsys):
    assert "runs/typo is no folder here" in refusal(capsys, "runs/typo", tmp_path / "out")


@pytest.mark.parametrize("public", [False, True])
def test_the_folder_is_published_and_private_by_default(public, hub, llama, tmp_path):
    flags = ["--push-to-hub", "tuned", *["--public"] * public]
    assert convert(llama, tmp_path / "out", "hf", *flags) == 0
    assert hub.repos == {"me/tuned": {"private": not public, "files": files_in(tmp_path / "out")}}


def test_a_new_upload_leaves_no_old_weights_and_names_its_base(hub, llama, tmp_path):
    hub.repos["them/tiny"] = {"private": False, "files": files_in(llama)}
    old = ["LICENSE", "adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"]
    earlier = files_in(llama) | dict.fromkeys(old, b"mine")
    hub.repos["me/tuned"] = {"private": True, "files": earlier}
    assert convert("them/tiny", tmp_path / "out", "hf", "--push-to-hub", "me/tuned") == 0
    files = hub.repos["me/tuned"]["files"]
    assert files == files_in(tmp_path / "out") | {"LICENSE": b"mine"}
    assert yaml.safe_load(files["README.md"].split(b"---")[1])["base_model"] == "them/tiny"


def test_nothing_goes_to_a_public_repository_unasked(hub, llama, tmp_path, capsys):
    hub.repos["me/open"] = {"private": False, "files": {}}
    assert convert(llama, tmp_path / "out", "hf", "--push-to-hub", "me/open") == 2
    message = capsys.readouterr().err
    assert "--public was not given" in message and "hf upload" not in message
    assert not hub.repos["me/open"]["files"]


def test_a_repository_that_stays_private_is_not_called_public(hub, llama, tmp_path, capsys):
    hub.repos["me/shut"] = {"private": True, "files": {}}
    assert convert(llama, tmp_path / "out", "hf", "--push-to-hub", "me/shut", "--public") == 0
    message = capsys.readouterr().err
    assert "stays so" in message and "(private)" in message


def test_a_failed_upload_loses_nothing(hub, llama, tmp_path, capsys):
    hub.refuses_commits = True
    assert convert(llama, tmp_path / "out", "hf", "--push-to-hub", "me/tuned") == 2
    message = capsys.readouterr().err
    assert "quota" in message and f"hf upload me/tuned {tmp_path / 'out'} . --private" in message
    assert gap(load_hf(tmp_path / "out"), load_hf(llama)) == 0


def test_a_bad_name_or_no_token_is_caught_first(hub, llama, tmp_path, capsys, monkeypatch):
    def message(*flags):
        return refusal(capsys, llama, tmp_path / "out", "hf", *flags)

    for name in ("", "a/b/c", "me/my model"):
        assert "needs a repository name" in message("--push-to-hub", name)
    assert "--public needs --push-to-hub" in message("--public")
    monkeypatch.delenv("HF_TOKEN")
    assert "HF_TOKEN" in message("--push-to-hub", "me/tuned")
    assert not hub.repos
