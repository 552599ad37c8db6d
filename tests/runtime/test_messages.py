"""What every command says, whatever the names, the terminal and the disk."""

import errno
import io
import logging
import os
import sys

import pytest

from megatron_lite import main
from megatron_lite.cli.failures import message_of
from megatron_lite.runtime.atomic import atomic_file
from megatron_lite.runtime.errors import Problems, UserError, counted, listed, naming, suggest

NAME = os.fsdecode(b"caf\xc3\xa9 \x1b[2J\r\xff")


def test_any_name_is_shown_as_text_on_an_ascii_terminal(monkeypatch):
    def command(_):
        print("café \udcff")
        logging.getLogger("megatron_lite.data").warning("reading %s", NAME)
        raise UserError(f"{NAME} is missing.\nName another.")

    out, err = (io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True) for _ in range(2))
    monkeypatch.setattr(sys, "stdout", out)
    monkeypatch.setattr(sys, "stderr", err)
    monkeypatch.setattr("megatron_lite.cli.merge.run", command)
    # pytest would capture the raw name too, and its workers cannot send that to their controller.
    monkeypatch.setattr(logging.getLogger("megatron_lite"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("megatron_lite"), "handlers", [])
    assert main(["merge"]) == 2
    shown = rb"caf\xe9 \x1b[2J\r\xff"
    assert out.buffer.getvalue() == rb"caf\xe9 \udcff" + b"\n"
    assert err.buffer.getvalue().splitlines() == [
        b"warning: reading " + shown,
        b"error: " + shown + b" is missing.",
        b"Name another.",
    ]


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "The disk is full"),
        (OSError(errno.EROFS, "Read-only file system", ".out.partial"), "mounted read-only"),
        (Exception(f"I/O error: Disk quota exceeded (os error {errno.EDQUOT})"), "Free some"),
    ],
)
def test_a_failed_write_names_the_output_and_the_fix(error, fix, tmp_path):
    with pytest.raises(OSError) as caught, atomic_file(tmp_path / "out"):
        raise error
    message = message_of(caught.value)
    assert message.startswith(f"{tmp_path / 'out'}: ") and fix in message
    assert not any(tmp_path.iterdir())


def test_a_missing_input_is_not_blamed_on_the_output(tmp_path):
    with pytest.raises(FileNotFoundError, match="input"), naming(tmp_path / "out"):
        (tmp_path / "input").read_bytes()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("--hiden-size", "--hidden-size"),
        ("--wieght_decay", "--weight-decay"),
        ("--batch-size", "--micro-batch-size"),
        ("--output-dir", "--output"),
        ("--overwr", "--overwrite"),
        *((name, None) for name in ("--num-gpus", "--min-length", "--vocab-size", "--fp8", "--x")),
    ],
)
def test_only_a_related_name_is_suggested(typed, offered):
    known = "hidden-size weight-decay micro-batch-size output overwrite"
    known += " num-layers seq-length fp16 k"
    found = suggest(typed, [f"--{name}" for name in known.split()])
    assert found == (f" Did you mean {offered}?" if offered else "")


def test_numbers_and_long_lists_are_worded_for_people():
    assert [counted(n, "step") for n in (0, 1, 2000)] == ["0 steps", "1 step", "2,000 steps"]
    assert (listed("abc", 2), listed(range(2000), 2)) == ("a, b, c", "0, 1 and 1,998 more")
    problems = Problems()
    for number in [*range(3000), 0]:
        problems.add(f"file {number} is missing")
    with pytest.raises(UserError) as caught:
        problems.raise_if_any()
    lines = str(caught.value).splitlines()
    assert (lines[0], lines[-1], len(lines)) == ("3,000 problems:", "  and 2,980 more", 22)
