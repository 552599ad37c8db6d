"""The presets' own weights are large or gated, so each runs on a tiny model of its architecture."""

import json
from importlib.resources import files

import pytest
import yaml
from huggingface_hub.errors import LocalEntryNotFoundError

from megatron_lite import main
from tests.backends.tiny_transformers import save_tiny
from tests.chat.chats import sums, write_rows
from tests.support import series, train

ARCHITECTURES = {
    "qwen2.5-0.5b-lora": "qwen2",
    "qwen2.5-0.5b": "qwen2",
    "qwen2.5-1.5b": "qwen2",
    "qwen2.5-7b": "qwen2",
    "qwen2.5-14b": "qwen2",
    "qwen2.5-coder-1.5b-128k": "qwen2",
    "qlora-t4": "qwen2",
    "phi-2-lora": "phi",
    "switch-base": "switch_transformers",
    "llama3-8b-continued": "llama",
}
POSITIONS = {"qwen2": 32768, "phi": 2048, "llama": 8192}  # as the real models have


def arguments(preset, folder):
    architecture = ARCHITECTURES[preset]
    longest = (
        {"max_position_embeddings": POSITIONS[architecture]} if architecture in POSITIONS else {}
    )
    rows = sums(200)
    if "continued" in preset:
        rows = [{"text": row["prompt"] * 400} for row in rows]
    return [
        f"--preset={preset}",
        f"--hf-model={save_tiny(folder / 'model', architecture, **longest)}",
        f"--train-data={write_rows(folder / 'rows.jsonl', rows)}",
        f"--data-cache-path={folder / 'cache'}",
    ]


def test_every_preset_that_starts_from_a_model_is_listed_here():
    presets = (files("megatron_lite.config") / "presets").iterdir()
    tuning = [p.name for p in presets if "hf_model" in yaml.safe_load(p.read_text())]
    assert sorted(tuning) == sorted(f"{name}.yaml" for name in ARCHITECTURES)


@pytest.mark.parametrize("preset", ARCHITECTURES)
def test_a_dry_run_passes(preset, tmp_path, capsys):
    given = arguments(preset, tmp_path)
    capsys.readouterr()
    assert main(["train", *given, "--dry-run", "--json", "--world-size=8"]) == 0
    assert json.loads(capsys.readouterr().out)["parameters"] > 50_000


@pytest.mark.parametrize("preset", ARCHITECTURES)
def test_a_dry_run_without_a_network_says_what_it_could_not_check(preset, capsys, monkeypatch):
    def unreachable(*_, **__):
        raise LocalEntryNotFoundError("offline")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    assert main(["train", "--preset", preset, "--dry-run", "--world-size=8"]) == 0
    assert "NOT checked" in capsys.readouterr().out
    assert main(["train", "--preset", preset, "--dry-run", "--world-size=3"]) == 2
    assert main(["train", "--preset", preset, "--dry-run", "--train-data=absent.jsonl"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("preset", ARCHITECTURES)
def test_it_trains_and_exports(preset, tmp_path):
    smaller = ["--seq-length=128", "--global-batch-size=8", "--train-iters=6", "--eval-iters=1"]
    train([*arguments(preset, tmp_path), *smaller, "--lr=3e-3", f"--save={tmp_path / 'run'}"])
    before, after = series(tmp_path / "run", "valid_loss")
    assert after < before - 0.05
    assert list((tmp_path / "run/hf").glob("*.safetensors"))
