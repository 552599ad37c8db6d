"""What two CPU ranks can show of faults that only hurt on a cluster."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_lite import main
from megatron_lite.cli.train import describe_failure
from megatron_lite.engine import device
from megatron_lite.engine.engine import Engine
from megatron_lite.engine.patching import patch
from megatron_lite.model.decoder import Decoder
from megatron_lite.optim import muon
from megatron_lite.runtime.errors import RunFailure
from tests.engine.layouts import MODELS, PIPELINE, TENSOR, allow_fp16
from tests.support import GPT, job, series, train, train_on_ranks, write_corpus

DROPOUT = {"model": GPT, "hidden_dropout": 0.1, "attention_dropout": 0.1, **PIPELINE}
SHORT = {"train_iters": 3, "eval_interval": 2}
JOBS = {
    "zero2": {"zero_stage": 2, "micro_batch_size": 4, "eval_iters": 0},
    "compiled": DROPOUT | {"compile": True},
    "eager": DROPOUT,
    "tensor-compiled": {**MODELS["untied"], **TENSOR, "compile": True},
    "tensor-eager": {**MODELS["untied"], **TENSOR},
    "many": PIPELINE | {"micro_batch_size": 1, "global_batch_size": 16},
}
# As mpiexec leaves it when each task sees one GPU, whose index is 0.
OPEN_MPI = {"OMPI_COMM_WORLD_LOCAL_RANK": "5", "HF_HUB_OFFLINE": "0"}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("data") / "corpus")


@pytest.fixture(scope="module")
def folder(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    jobs = [job(corpus, folder / name, **SHORT | options) for name, options in JOBS.items()]
    train_on_ranks(2, jobs, folder, Path(__file__).with_name("watch_ranks.py"), OPEN_MPI)
    return folder


def seen(folder, rank, name, what):
    log = (folder / f"{rank}.log").read_text().split("job: ")[1 + list(JOBS).index(name)]
    return re.findall(rf"seen {what} (\S+)", log)


def test_one_hosts_ranks_listen_on_loopback_alone(folder):
    for rank in (0, 1):
        assert set(seen(folder, rank, "zero2", "listens")) == {"127.0.0.1"}


def test_no_rank_probes_deepspeeds_operators(folder):
    assert not seen(folder, 1, "zero2", "probe")


def test_only_the_first_rank_opens_every_data_file_and_asks_the_hub(folder):
    for what in ("opens_every_file", "may_ask_hub"):
        assert [seen(folder, rank, "zero2", what) for rank in (0, 1)] == [["True"], ["False"]]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_stage_compiles_before_it_waits_for_another_and_that_changes_nothing(folder, rank):
    assert "0" not in seen(folder, rank, "compiled", "graphs_before")
    assert set(seen(folder, rank, "compiled", "graphs_during")) == {"0"}
    for key in ("loss", "grad_norm", "valid_loss"):
        assert series(folder / "compiled", key) == pytest.approx(series(folder / "eager", key))


def test_compiled_collectives_keep_their_gradients(folder):
    expected = series(folder / "tensor-eager", "grad_norm")
    assert series(folder / "tensor-compiled", "grad_norm") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_stage_has_receive_buffers_only_for_what_is_in_flight(folder, rank):
    assert max(map(int, seen(folder, rank, "many", "buffers"))) == 1


@pytest.mark.parametrize(("precision", "stage"), [("bf16", 1), ("fp16", 1), ("bf16", 2)])
def test_a_step_reads_no_value_until_the_last_pass_is_over(
    corpus, tmp_path, monkeypatch, precision, stage
):
    """On a GPU each such read would wait for the device."""
    events = []

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            if operator is torch.ops.aten._local_scalar_dense.default:
                events.append("read")
            return operator(*arguments, **options or {})

    def watched(*arguments, train=Engine._train):
        with Reads():
            return train(*arguments)

    def forward(model, batch, forward=Decoder.forward):
        output = forward(model, batch)
        model.embedding.words.weight.register_hook(lambda _: events.append("backward"))
        return output

    allow_fp16(monkeypatch)
    monkeypatch.setattr(Engine, "_train", watched)
    monkeypatch.setattr(Decoder, "forward", forward)
    monkeypatch.setattr(
        type(device.get_accelerator()), "synchronize", lambda *_: events.append("wait")
    )
    train(
        job(
            corpus,
            tmp_path,
            train_iters=1,
            eval_iters=0,
            zero_stage=stage,
            loss_scale=8 if precision == "fp16" else None,
            **{precision: True},
        )
    )
    passes = [place for place, event in enumerate(events) if event == "backward"]
    assert len(passes) >= 4 and "read" in events
    assert set(events[passes[0] : passes[-1]]) == {"backward"}


def test_a_patch_to_an_attribute_that_deepspeed_lacks_fails():
    owner = SimpleNamespace(kept=1)
    patch(owner, kept=2)
    patch(owner, mark=3, read_by=lambda parameter: parameter.mark)
    assert vars(owner) == {"kept": 2, "mark": 3}
    with pytest.raises(RunFailure, match="has no gone in SimpleNamespace"):
        patch(owner, gone=1)
    with pytest.raises(RunFailure, match="has no mark in"):
        patch(owner, mark=1, read_by=lambda parameter: parameter.renamed)


def test_tf32_is_on_only_where_asked_for_and_around_muon(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", lambda _: None)
    for asked, expected in ((True, "high"), (False, "highest")):
        device.choose_kernels(torch.device("cuda"), tf32=asked, fixed_shapes=True)
        assert torch.get_float32_matmul_precision() == expected

    inside, weight = [], torch.nn.Parameter(torch.ones(2, 2))
    group = {"name": "matrices", "params": [weight], "lr": 0.1, "weight_decay": 0}
    optimizer = muon.Muon([group], muon.OptimizerConfig())
    optimizer.map_matrices = lambda *_: inside.append(torch.get_float32_matmul_precision())
    for optimizer.tf32 in (False, True):
        weight.grad = torch.ones(2, 2)
        optimizer.step()
    assert inside == ["highest", "high"] and torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(
    ("kind", "cause", "lost"),
    [
        ("ncclUnhandledCudaError: Call to CUDA function failed.", "Cuda failure 2", False),
        ("ncclInvalidUsage: invalid usage of NCCL library.", "Duplicate GPU detected", False),
        ("ncclRemoteError: a remote process exiting prematurely.", "peer gpu07<4411>", True),
    ],
)
def test_an_nccl_error_shows_its_cause_rank_and_host(monkeypatch, kind, cause, lost):
    monkeypatch.setattr("socket.gethostname", lambda: "gpu03")
    error = dist.DistBackendError(f"NCCL error in: NCCLUtils.cpp:94\n{kind}\nLast error:\n{cause}")
    message = describe_failure(error, 11)
    assert all(part in message for part in ("rank 11", "gpu03", cause))
    assert ("lost contact" in message) == lost


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(corpus, tmp_path, capsys):
    sizes = {"hidden_size": 100_000, "ffn_hidden_size": 400_000, "num_layers": 40}
    assert main(["train", *job(corpus, tmp_path, **sizes)]) == 2
    assert re.search(r"does not fit in memory.* GB .*--hidden-size", capsys.readouterr().err)


def test_running_out_of_memory_says_what_to_change(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Decoder, "forward", lambda *_: torch.empty(2**58))
    assert main(["train", *job(corpus, tmp_path)]) == 2
    assert "out of memory. Lower --micro-batch-size" in capsys.readouterr().err
