"""--log-layer-stats against plain formulas on one rank, and one rank against two."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.overrides import TorchFunctionMode

from megatron_lite import main
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.data.batch import IGNORED
from megatron_lite.engine.engine import Engine
from megatron_lite.formats.checkpoint.store import find_checkpoint
from megatron_lite.model import activation_stats
from megatron_lite.model.blocks import attention
from megatron_lite.model.blocks.multi_token import shifted
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.kernels import capped_attention
from megatron_lite.model.micro_batch import micro_batch
from megatron_lite.monitoring.plot import draw
from megatron_lite.monitoring.plot_data import read_runs
from megatron_lite.monitoring.reports import LAYER_STATS
from megatron_lite.monitoring.sinks import wandb
from megatron_lite.monitoring.sinks.entry import LogEntry
from megatron_lite.training import models
from tests import faults
from tests.backends import tiny_transformers
from tests.chat.chats import sums, write_rows
from tests.engine.layouts import CONTEXT, PIPELINE, SEQUENCE, TENSOR, allow_fp16, with_gathering
from tests.model.architectures import GEMMA, HYBRID, LATENT, MULTI_TOKEN
from tests.support import (
    EXPERTS,
    GPT,
    job,
    records,
    series,
    train,
    train_on_ranks,
    weights,
    write_corpus,
)

DOCUMENTS = {"reset_attention_mask": True, "reset_position_ids": True, "eod_mask_loss": True}
PADDED = dict.fromkeys(["data_path", "split", "vocab_size"]) | {
    "tokenizer_type": "ByteTokenizer",
    "chat_template": "none",
    "seq_length": 64,
    "global_batch_size": 4,
}
CASES = {
    "windows": {"model": GEMMA, **DOCUMENTS},  # with GQA, a soft cap and a tied embedding
    "latent": {"model": LATENT | MULTI_TOKEN},
    "padded": {"model": HYBRID, **PADDED},
    "experts": {"model": EXPERTS},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layer_stats")
    write_corpus(folder / "corpus")
    write_rows(folder / "sums.jsonl", sums(40))
    return folder


def arguments(folder, case, run, **options):
    usual = {"train_iters": 2, "log_layer_stats": 2, "eval_iters": 0, "init_method_std": 0.2}
    usual |= {"lr_decay_style": "constant", "adam_eps": 1e-4}
    if case == "padded":
        usual |= {"train_data": folder / "sums.jsonl", "data_cache_path": folder / "cache"}
    return job(folder / "corpus", folder / f"{case}-{run}", **usual | CASES[case] | options)


def logged(run):
    [row] = records(run, "grad_norm_by_layer")
    return {key: row[key] for key in LAYER_STATS}


def assert_same(found, expected, tolerance):
    for key in LAYER_STATS:
        assert found[key] == pytest.approx(expected[key], rel=tolerance), key


def by_formula(run, batch, monkeypatch):
    """Of step 2: one pass over the whole batch, with whole matrices of scores."""
    before, after = find_checkpoint(run, "1"), find_checkpoint(run, "2")
    model = Decoder(before.model_config).load(before.weight).train()
    places = np.arange(batch.tokens.shape[1])
    ends = [max(np.flatnonzero(row != IGNORED)) for row in batch.labels]
    real = torch.tensor([[place <= end or not batch.examples for place in places] for end in ends])
    documents = torch.tensor(0 * batch.tokens if batch.documents is None else batch.documents)
    logits, sizes, fused = {}, {}, attention.causal_attention

    def watching(query, key, value, bounds, window, dropout, cap):
        keys = key.repeat_interleave(query.shape[2] // key.shape[2], dim=2)
        scores = query.transpose(1, 2) @ keys.permute(0, 2, 3, 1) / math.sqrt(query.shape[-1])
        scores = cap * torch.tanh(scores / cap) if cap else scores
        distance = torch.tensor(places[:, None] - places)
        seen = (distance >= 0) & (distance < (window or len(places))) & real[:, :, None]
        seen = seen & (documents[:, :, None] == documents[:, None])
        logits[str(len(sizes))] = scores.detach()[seen[:, None].expand_as(scores)].max().item()
        return fused(query, key, value, bounds, window, dropout, cap)

    def add_size(layer, inputs, output):
        sizes[str(len(sizes))] = output[0].detach()[real].square().mean().sqrt().item()

    monkeypatch.setattr(attention, "causal_attention", watching)
    for layer in model.blocks():
        layer.register_forward_hook(add_size)
    depths = range(model.config.mtp_num_layers + 1)
    whole, *ahead = (
        micro_batch(shifted(batch, depth) if depth else batch, slice(None), torch.device("cpu"))
        for depth in depths
    )
    output = model(dataclasses.replace(whole, ahead=tuple(ahead)))
    sum(t.weight * output.sums[t.name] / t.count(batch) for t in model.loss_terms).backward()

    def norms(read):
        squares = {}
        for name in model.pieces():
            part = name.removeprefix("layers.").split(".")[0]
            squares[part] = squares.get(part, 0) + read(name).square().sum().item()
        return {part: math.sqrt(total) for part, total in squares.items()}

    pieces, old = model.pieces(), norms(before.weight)
    moved = norms(lambda name: after.weight(name) - before.weight(name))
    gradients = norms(lambda name: pieces[name].of(pieces[name].parameter.grad))
    ratios = {part: moved[part] / old[part] for part in old}
    return dict(zip(LAYER_STATS, (gradients, ratios, sizes, logits), strict=True))


@pytest.mark.parametrize("case", ["windows", "latent", "padded"])
def test_each_statistic_is_its_plain_formula(folder, case, monkeypatch):
    batches, train_step = [], Engine.train_step
    monkeypatch.setattr(capped_attention, "QUERY_BLOCK", 13)
    monkeypatch.setattr(activation_stats, "KEY_BLOCK", 7)
    monkeypatch.setattr(
        Engine, "train_step", lambda *given: batches.append(given[1]) or train_step(*given)
    )
    train(arguments(folder, case, "formula", save_interval=1))
    run = folder / f"{case}-formula"
    expected = by_formula(run, batches[1], monkeypatch)
    assert_same(logged(run), expected, 1e-4)
    logits = expected["max_attention_logit_by_layer"]
    assert series(run, "max_attention_logit") == pytest.approx([max(logits.values())], rel=1e-4)
    if case == "padded":
        assert list(logits) == ["1"] and (batches[1].labels[:, -1] == IGNORED).any()


def test_padding_has_no_logit_and_no_matrix_spans_a_long_sequence():
    class Largest(TorchFunctionMode):
        elements = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    length = 2 * activation_stats.KEY_BLOCK
    block = attention.SoftmaxAttention(ModelConfig(hidden_size=4, num_attention_heads=1), None)
    query, key = torch.ones(2, 1, length, 1, 4)
    query[0, -2], key[0, 0], query[0, -1] = 3, 5, 1000
    with Largest() as largest:
        is_real = torch.arange(length)[None] < length - 1
        assert activation_stats.largest_logit(block, query, key, None, is_real) == 3 * 5 * 4 / 2
    assert largest.elements <= capped_attention.QUERY_BLOCK * length


def test_training_is_unchanged_and_every_sink_shows_the_statistics(folder, capsys):
    options = {"model": GPT, "hidden_dropout": 0.1, "attention_dropout": 0.1, "train_iters": 3}
    options |= {"recompute_granularity": "full", "log_interval": 3}
    train(arguments(folder, "latent", "plain", **options, log_layer_stats=None))
    assert "Activation RMS" not in capsys.readouterr().out
    train(arguments(folder, "latent", "measured", **options))
    run = folder / "latent-measured"
    torch.testing.assert_close(weights(run), weights(folder / "latent-plain"), atol=0, rtol=0)
    assert series(run, "iteration") == [2, 3]

    found, console = logged(run), capsys.readouterr().out
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    for_wandb = LogEntry("step", 2, 0, 0, records(run)[0]).named(wandb.KEYS)
    panels = {axes.get_title("left"): axes for axes in draw(read_runs([run]), "steps", 1).axes}
    for key, title in LAYER_STATS.items():
        value = found[key]["1"]
        assert title in console and f"{value:.4g}" in console
        [point] = events.Scalars(f"{key.replace('_', '-')}/1")
        assert (point.step, point.value) == (2, pytest.approx(value))
        assert for_wandb[f"{key.replace('_', '-')}/1"] == value
        curves = [line.get_xydata().tolist() for line in panels[f"{title} by layer"].lines]
        assert curves == [[[2, each]] for each in found[key].values()]


def test_a_cancelled_step_shows_its_gradients_under_megatrons_flag(folder, monkeypatch):
    faults.inject(monkeypatch.setattr, {12: (0, 1000.0)})
    options = {"log_layer_stats": None, "log_max_attention_logit": True, "log_interval": 12}
    options |= {"train_iters": 13, "skip_grad_spike": 10, "global_batch_size": 2}
    train(arguments(folder, "windows", "spike", **options))
    row = records(folder / "windows-spike")[0]
    assert (row["skipped_steps"], row["grad_norm_max_step"]) == (1, 12)
    assert math.hypot(*row["grad_norm_by_layer"].values()) == pytest.approx(row["grad_norm"])
    assert set(logged(folder / "windows-spike")["update_ratio_by_layer"].values()) == {0}


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 3])
def test_the_loss_scale_is_divided_out(folder, monkeypatch, stage):
    allow_fp16(monkeypatch)
    train(arguments(folder, "latent", f"fp16-{stage}", fp16=True, loss_scale=64, zero_stage=stage))
    row = records(folder / f"latent-fp16-{stage}")[-1]
    norm = math.hypot(*row["grad_norm_by_layer"].values())
    assert norm == pytest.approx(row["grad_norm"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_compiled_layers_do_not_compile_again(folder, monkeypatch, recompute):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(models, "COMPILE_BACKEND", counting)
    options = {"model": GPT, "compile": True, "recompute_granularity": recompute, "train_iters": 3}
    runs, counts = [f"{recompute}-{n}" for n in range(3)], []
    for run, interval in zip(runs, (None, 2), strict=False):
        torch.compiler.reset()
        train(arguments(folder, "latent", run, **options, log_layer_stats=interval))
        counts.append(len(graphs))
    assert counts[1] == 2 * counts[0] > 0
    train(arguments(folder, "latent", runs[2], model=GPT, train_iters=3))
    plain, measured, eager = (folder / f"latent-{run}" for run in runs)
    torch.testing.assert_close(weights(measured), weights(plain), atol=0, rtol=0)
    assert_same(logged(measured), logged(eager), 1e-4)


@pytest.mark.slow
def test_lora_is_measured_and_a_transformers_model_is_refused(tmp_path, capsys):
    llama = tiny_transformers.save_tiny(tmp_path / "llama", "llama")
    for run, interval in (("plain", None), ("measured", 3)):
        flags = {"lora_rank": 2, "lora_dropout": 0.3, "log_layer_stats": interval}
        train(tiny_transformers.job(llama, tmp_path / run, **flags))
    found = weights(tmp_path / "measured")
    torch.testing.assert_close(found, weights(tmp_path / "plain"), atol=0, rtol=0)
    assert all(list(each) == ["0", "1"] for each in logged(tmp_path / "measured").values())
    phi = tiny_transformers.save_tiny(tmp_path / "phi", "phi")
    assert main(["train", *tiny_transformers.job(phi, None, log_layer_stats=1, dry_run=True)]) == 2
    assert "--log-layer-stats looks inside our decoder" in capsys.readouterr().err


CHUNKS = {"num_layers_per_virtual_pipeline_stage": 1, "num_layers": 4}
LAYOUTS = {
    "windows": [
        {"zero_stage": 2, "offload_optimizer": True},
        {"zero_stage": 3, "recompute_granularity": "full"},
        TENSOR,
        CONTEXT,
        PIPELINE,
    ],
    "latent": [SEQUENCE | {"recompute_granularity": "selective"}, CONTEXT, PIPELINE],
    "padded": [{"zero_stage": 3, "offload_optimizer": True}, SEQUENCE, CONTEXT],
    "experts": [{"expert_model_parallel_size": 2}],
}


@pytest.mark.slow
def test_every_layout_gives_the_statistics_of_one_rank(folder):
    runs = [(case, n, layout) for case, each in LAYOUTS.items() for n, layout in enumerate(each)]
    jobs = [arguments(folder, case, n, **with_gathering(layout)) for case, n, layout in runs]
    # Sophia's own pass before the step must not count.
    chunked = {"model": GPT, "optimizer": "sophiag", "sophiag_hessian_interval": 1, "num_layers": 4}
    jobs.append(arguments(folder, "latent", "chunks", **chunked | PIPELINE | CHUNKS))
    sharded = with_gathering(LAYOUTS["windows"][1])
    jobs.append(arguments(folder, "windows", "unmeasured", **sharded, log_layer_stats=None))
    train_on_ranks(2, [[*each, "--distributed-timeout-minutes", "2"] for each in jobs], folder)

    for case in LAYOUTS:
        train(arguments(folder, case, "alone"))
    for case, n, _ in runs:
        assert_same(logged(folder / f"{case}-{n}"), logged(folder / f"{case}-alone"), 1e-4)
    train(arguments(folder, "latent", "unchunked", **chunked))
    assert_same(logged(folder / "latent-chunks"), logged(folder / "latent-unchunked"), 1e-3)
    unmeasured = weights(folder / "windows-unmeasured")
    torch.testing.assert_close(weights(folder / "windows-1"), unmeasured, atol=0, rtol=0)
