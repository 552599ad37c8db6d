import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from megatron_lite.data.indexed.file import IndexedWriter
from megatron_lite.evaluation.perplexity import windows
from tests.evaluation.files import run, scores_of, write_rows
from tests.formats.models import edit_json

TEXT = "Now is the winter of our discontent, made glorious summer by this sun of York."


@torch.no_grad()
def losses(network, tokens, length, stride):
    """Each token's loss, from a pass of its own over what it is meant to see."""
    found = []
    for place in range(1, len(tokens)):
        start = max(0, math.ceil((place - length) / stride) * stride)
        logits = network(torch.tensor([tokens[start:place]])).logits[0, -1]
        found.append(-logits.log_softmax(-1)[tokens[place]].item())
    return found


def write_indexed(prefix, tokens):
    with IndexedWriter(prefix, np.dtype("<u2")) as writer:
        writer.add_document(tokens)
    return prefix


@given(st.integers(1, 60), st.integers(1, 12), st.integers(1, 12))
def test_every_token_is_scored_once(count, length, stride):
    spans = list(windows(count, length, min(stride, length)))
    assert [n for _, stop, new in spans for n in range(stop - new, stop)] == list(range(count))
    assert all(0 < new <= stop - start <= length for start, stop, new in spans)


@pytest.mark.parametrize(
    ("kind", "flags", "length", "stride"),
    [
        ("llama", [], 96, 96),
        ("gpt2", ["--seq-length", 16], 16, 16),
        ("phi", ["--seq-length", 16, "--stride", 5], 16, 5),
    ],
)
def test_it_equals_transformers_losses(tiny, tmp_path, kind, flags, length, stride):
    folder, network = tiny(kind)
    (tmp_path / "a.txt").write_text(TEXT)
    words = ("perplexity", "--model", folder, "--data", tmp_path / "a.txt", *flags)
    scores = scores_of(tmp_path / "out.json", *words)
    expected = np.mean(losses(network, [*TEXT.encode(), 256], length, stride))
    assert scores["tokens"] == len(TEXT)
    assert scores["perplexity"] == pytest.approx(math.exp(expected), rel=1e-5)


def test_each_source_has_its_own_loss_beside_the_mean_over_tokens(tiny, tmp_path):
    folder, network = tiny("llama")
    raw = write_rows(tmp_path / "raw.jsonl", [{"body": "ab"}, {"body": "c"}])
    indexed = write_indexed(tmp_path / "indexed", list(TEXT.encode()))
    flags = ("--problems", raw, indexed, "--json-keys", "body", "--max-tokens", 20)
    scores = scores_of(tmp_path / "out.json", "perplexity", "--model", folder, *flags)
    tokens = [[97, 98, 256, 99, 256], list(TEXT.encode()[:21])]
    expected = [losses(network, ids, 96, 96) for ids in tokens]
    found = [part["loss"] for part in scores["by_source"].values()]
    assert found == pytest.approx([np.mean(part) for part in expected], rel=1e-5)
    assert scores["loss"] == pytest.approx(np.mean(expected[0] + expected[1]), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "tokens", "flags", "message"),
    [
        ("llama", [1, 300], [], "Token 300 is beyond"),
        ("llama", [1], [], "no token to predict"),
        ("llama", [1, 2], ["--seq-length", 97], "beyond the model's context"),
        ("llama", [1, 2], ["--stride", 97], "would skip tokens"),
        ("t5", [1, 2], [], "encoder-decoder"),
    ],
)
def test_bad_input_is_named(tiny, tmp_path, capsys, kind, tokens, flags, message):
    data = write_indexed(tmp_path / "data", tokens)
    assert run("evaluate", "perplexity", "--model", tiny(kind)[0], "--data", data, *flags) == 2
    assert message in capsys.readouterr().err


def test_a_megatron_checkpoint_scores_as_megatrons_own_logits_do(reference_data, tmp_path):
    folder = reference_data / "megatron"
    expected = load_file(folder / "mds-tp2/expected.safetensors")
    tokens, logits = expected["input_ids"][0], expected["logits"][0]
    model = ("--model", folder / "mds-tp2", "--tokenizer-model", folder / "tokenizer.model")
    data = write_indexed(tmp_path / "data", tokens.tolist())
    scores = scores_of(tmp_path / "out.json", "perplexity", *model, "--data", data)
    loss = torch.nn.functional.cross_entropy(logits[:-1], tokens[1:])
    assert scores["loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_the_flags_that_a_bad_row_is_told_to_pass_exist(tiny, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "abc"}, {"body": "x"}])
    words = ("perplexity", "--model", tiny("llama")[0], "--data", rows)
    assert run("evaluate", *words) == 2
    assert "--on-bad-line skip" in capsys.readouterr().err
    assert scores_of(tmp_path / "scores.json", *words, "--on-bad-line", "skip")["tokens"] == 3
    write_rows(rows, [{"text": "a" * 5000}])
    assert run("evaluate", *words, "--max-record-mb", 0.001) == 2
    assert "Raise --max-record-mb" in capsys.readouterr().err


def test_yarn_reaches_beyond_a_maximum_that_was_left_as_it_was(tiny, tmp_path):
    """Qwen's instructions add the scaling to config.json, and change nothing else."""
    folder = shutil.copytree(tiny("llama")[0], tmp_path / "model")
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 96}
    edit_json(folder / "config.json", rope_parameters=yarn | {"rope_theta": 10000.0})
    tokens = torch.tensor([list(range(193))])
    prefix = write_indexed(tmp_path / "data", tokens[0].tolist())
    scores = scores_of(tmp_path / "s.json", "perplexity", "--model", folder, "--data", prefix)
    loss = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=tokens).loss
    assert scores["loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_another_document_separator_stands_for_the_end_token(tiny, tmp_path):
    def loss(marker, *flags):
        (tmp_path / "a.txt").write_text(f"one\n{marker}\ntwo")
        words = ("perplexity", "--model", tiny("llama")[0], "--data", tmp_path / "a.txt")
        return scores_of(tmp_path / "out.json", *words, *flags)["loss"]

    assert loss("@@@", "--document-separator", "@@@") == loss("<|endoftext|>") != loss("@@@")
