"""Mistakes stop a run before it starts, with one message and status 2."""

import subprocess
import sys

import pytest

from megatron_lite import main
from megatron_lite.engine import device
from tests.support import finish, job, output_of, start_ranks, train, write_corpus


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("data") / "corpus")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"data_path": "nowhere"}, ["nowhere"]),
        ({"global_batch_size": 7}, ["--global-batch-size 7", "--micro-batch-size"]),
        ({"vocab_size": 50}, ["corpus", "vocabulary"]),
        ({"optimizer": "adamww"}, ["Did you mean adamw?"]),
        ({"tokenizer_type": "ByteTokenizer"}, ["--vocab-size 100"]),
        ({"finetune": True}, ["--load"]),
        ({"lora_rank": 4}, ["--hf-model"]),
        ({"response_template": "A:"}, ["--response-template", "--train-data"]),
        ({"chat_template": "builtin", "no_packing": True}, ["--chat-template", "--no-packing"]),
        ({"tf32": True}, ["--tf32"]),
        ({"data_path": "nowhere", "lr": None, "optimizer": "x"}, ["3 problems", "nowhere", "--lr"]),
    ],
    ids=str,
)
def test_one_clear_message(corpus, tmp_path, capsys, mistake, words):
    assert main(["train", *job(corpus, tmp_path / "run", **mistake)]) == 2
    error = capsys.readouterr().err
    assert error.count("error:") == 1
    assert all(word in error.partition("error:")[2] for word in words), error
    assert not list(tmp_path.glob("run/iter_*"))


def test_a_save_folder_that_cannot_be_written(corpus, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["train", *job(corpus, tmp_path / "file" / "run")]) == 2
    assert "cannot write to --save" in capsys.readouterr().err


@pytest.mark.parametrize("mistake", [{"num_layerz": 2}, {"global_batch_size": 6}], ids=str)
def test_two_ranks_give_the_message_once(corpus, tmp_path, mistake):
    assert finish(start_ranks(2, job(corpus, tmp_path / "run", **mistake), tmp_path)) == [2, 2]
    assert output_of(tmp_path).count("error:") == 1
    assert "Traceback" not in output_of(tmp_path)


def test_without_a_compiler_it_says_so_and_runs_eagerly(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    train(job(corpus, tmp_path, compile=True, train_iters=1))
    assert "(no-such-compiler), which is missing, so layers run eagerly" in capsys.readouterr().err


def test_fp16_is_refused_where_the_device_lacks_it(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(type(device.get_accelerator()), "is_fp16_supported", lambda _: False)
    assert main(["train", *job(corpus, tmp_path, fp16=True)]) == 2
    assert "cannot compute in fp16" in capsys.readouterr().err


def test_help_and_a_dry_run_import_neither_torch_nor_deepspeed(corpus, tmp_path):
    program = (
        "import contextlib, sys\n"
        "from megatron_lite.cli.dispatch import COMMANDS, main\n"
        "for command in COMMANDS:\n"
        "    with contextlib.suppress(SystemExit):\n"
        "        main([command, '--help'])\n"
        "assert main(['train', '--dry-run', *sys.argv[1:]]) == 0\n"
        "assert not {'torch', 'deepspeed', 'tensorboard'} & set(sys.modules)\n"
    )
    command = [sys.executable, "-c", program, *job(corpus, tmp_path / "run")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--tensor-model-parallel-size" in result.stdout
    assert not (tmp_path / "run").exists()
