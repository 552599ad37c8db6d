"""Whose command line it is, and what follows. Expected values are those of the two parsers."""

import csv
import re

import pytest

from megatron_lite import main
from megatron_lite.config.megatron import flags as megatron_flags
from megatron_lite.config.megatron.flavor import SIGNS, describe
from megatron_lite.config.options import flag, flatten, options_by_spelling, options_of
from megatron_lite.config.parsing.sources import TrainCommand
from megatron_lite.config.train import TrainConfig
from megatron_lite.runtime.errors import UserError
from tests.config.requests import request
from tests.support import ROOT

NVIDIA, FORK = "--use-mcore-models", "--deepspeed"
ROPE_RESET = "--use-rotary-position-embeddings --reset-position-ids"


def values(line):
    return flatten(request(line).config())


def notice(line):
    asked = request(line)
    return describe(asked.reading, asked.given, asked.typed)


@pytest.fixture
def nvidias_defaults(reference_data):
    with (reference_data / "commands/nvidia-flags.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    return {name.replace("_", "-"): row["default"] for row in rows for name in row["flag"].split()}


@pytest.mark.parametrize(
    ("line", "name", "ours", "nvidias", "forks"),
    [
        ("--optimizer adam", "optimizer", "adam", "adamw", "adam"),
        ("", "optimizer", "adamw", "adamw", "adam"),
        ("--preset shakespeare-char", "optimizer", "adamw", "adamw", "adamw"),
        ("--hf-model gpt2", "optimizer", "adamw", "adamw", "adamw"),
        ("", "openai_gelu", False, True, True),
        ("--no-bias-gelu-fusion", "openai_gelu", False, False, False),
        ("--disable-bias-linear", "openai_gelu", False, False, False),
        ("--onnx-safe 1", "openai_gelu", False, True, False),
        ("--tokenizer-type GPT2BPETokenizer --vocab-size 50", "vocab_size", 50, 0, 50),
        ("--rope-scaling-factor 8", "rope_scaling_factor", 8, 1, 8),
        ("--swiglu", "openai_gelu", False, False, False),
        ("--no-openai-gelu", "openai_gelu", False, False, False),
        ("--tokenizer-type NullTokenizer --vocab-size 50", "vocab_size", 50, 49, 50),
        ("--tokenizer-type ByteTokenizer --vocab-size 300", "vocab_size", 300, 300, 300),
        (ROPE_RESET, "reset_position_ids", True, False, False),
        ("--reset-position-ids", "reset_position_ids", True, True, True),
        ("--optimizer muon", "muon_nesterov", True, False, True),
        ("--optimizer muon --muon-nesterov", "muon_nesterov", True, True, True),
        ("--optimizer muon --muon-momentum 0.5", "muon_momentum", 0.5, 0.5, 0.5),
        ("--optimizer muon --adam-beta2 0.5", "adam_beta2", 0.5, 0.5, 0.999),
        ("--optimizer muon", "adam_eps", 1e-8, 1e-8, 1e-12),
    ],
)
def test_each_megatron_has_its_meaning(line, name, ours, nvidias, forks):
    assert [values(f"{line} {sign}")[name] for sign in ("", NVIDIA, FORK)] == [ours, nvidias, forks]
    assert values(f"{line} {FORK} --megatron-flavor nvidia")[name] == nvidias
    assert values(f"{line} {NVIDIA} --megatron-flavor deepspeed")[name] == forks


def test_muons_defaults_are_those_of_nvidias_parser(nvidias_defaults):
    found = values(f"--optimizer muon {NVIDIA}")
    for name in ("momentum", "num_ns_steps", "coefficient_type", "extra_scale_factor"):
        ours = found[f"muon_{name}".replace("num_", "")]
        assert str(ours) == nvidias_defaults[flag(f"muon_{name}")]


def test_the_forks_muon_flags():
    line = "--optimizer muon --muonadamw-beta1 .5 --muonadamw-beta2 .6 --muonadamw-eps 1e-3"
    found = values(f"{line} --adam-beta1 0.1")
    assert (found["adam_beta1"], found["adam_beta2"], found["adam_eps"]) == (0.5, 0.6, 1e-3)
    assert values(f"{line} --optimizer adamw")["adam_beta1"] == 0.9
    for words in ("--muon-nesterov True", "--muon_nesterov=1"):
        assert values(f"--optimizer muon {NVIDIA} {words} --lr 1")["muon_nesterov"]
    with pytest.raises(UserError, match="takes any word for true"):
        request("--muon-nesterov False")


def test_signs_are_flags_that_we_take_and_only_one_megatron_has(nvidias_defaults):
    taken = {*options_by_spelling(TrainCommand), *megatron_flags.ACCEPTED}
    taken |= {name for name, row in megatron_flags.FLAGS.items() if row.default}
    foreign = taken - options_of(TrainConfig).keys()
    assert {*SIGNS["nvidia"], *SIGNS["deepspeed"]} <= foreign
    assert request("--moe-permute-fusion").reading.flavor == "nvidia"
    assert not {flag(name) for name in SIGNS["deepspeed"]} & nvidias_defaults.keys()
    assert {flag(name) for name in SIGNS["nvidia"]} - nvidias_defaults.keys() <= {
        "--use-legacy-models"  # of earlier versions
    }
    assert request("--zero-stage 2 --qk-layernorm --num-key-value-heads 2").reading.flavor is None
    # Our own docs show this one, so people who never used Megatron write it.
    assert request("--cp-comm-type a2a").reading.flavor is None


def test_only_the_page_on_megatron_offers_a_spelling_that_is_a_sign():
    """A reader who took one for an option of ours would get that Megatron's defaults with it."""
    signs = [row for row in megatron_flags.FLAGS.values() if row.only_in and row.kind == "spelling"]
    pages = [page for page in (ROOT / "docs").glob("*.md") if page.name != "megatron.md"]
    for page in (ROOT / "README.md", *pages):
        assert not {row.flag for row in signs} & {*re.findall(r"--[\w-]+", page.read_text())}, page


def test_a_yaml_file_has_a_flavor_too(tmp_path):
    (tmp_path / "a.yaml").write_text("optimizer: adam\nnorm_epsilon: 1e-6\ndeepspeed: false\n")
    assert values(f"--config {tmp_path}/a.yaml")["optimizer"] == "adamw"


def test_a_stored_config_is_not_read_a_second_time(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "format_version: 1\noptimizer: adam\ntokenizer_type: NullTokenizer\nvocab_size: 50\n"
    )
    found = values(f"--config {tmp_path}/config.yaml {NVIDIA}")
    assert (found["optimizer"], found["vocab_size"]) == ("adam", 50)


def test_preprocess_writes_what_nvidias_tool_wrote(reference_data, tmp_path):
    folder = reference_data / "megatron/indexed"
    words = [
        "--input",
        folder / "sample.jsonl",
        "--output-prefix",
        tmp_path / "out",
        "--append-eod",
    ]
    words += ["--tokenizer-model", reference_data / "llama2-tokenizer.model", "--overwrite"]
    theirs = (folder / "nvidia-eod_text_document.bin").read_bytes()
    for flags, is_nvidias in [
        ("Llama2Tokenizer", False),
        ("Llama2Tokenizer --megatron-flavor nvidia", True),
        ("SentencePieceTokenizer --keep-sequential-samples", True),
    ]:
        assert main(["preprocess", *map(str, words), "--tokenizer-type", *flags.split()]) == 0
        assert ((tmp_path / "out_text_document.bin").read_bytes() == theirs) == is_nvidias


def test_one_line_says_whose_it_is_and_why():
    line = notice(f"--optimizer adam --swiglu {NVIDIA}")
    assert "NVIDIA" in line and NVIDIA in line and line.endswith(": --optimizer adamw.")


def test_flags_of_both_are_refused_where_it_matters():
    with pytest.raises(UserError, match=r"differ in --optimizer\. Pass --megatron-flavor"):
        notice(f"--optimizer adam {NVIDIA} {FORK}")
    assert "both" in notice(f"--optimizer adamw {NVIDIA} {FORK}")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("--num-layer", "--num-layers"), ("--hiden-size", "--hidden-size")]
    + [(name, None) for name in ("--export-quant-cfg", "--image-tag-type", "--galore-rank")],
)
def test_only_a_related_flag_is_suggested(typed, offered):
    with pytest.raises(UserError, match=f"Unknown flag {typed}") as caught:
        request(typed)
    assert str(caught.value).partition("Did you mean ")[2].rstrip("?") == (offered or "")
