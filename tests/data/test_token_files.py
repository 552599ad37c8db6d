"""Files in use: one rank lists them, the others open what they read, and none may change."""

import os
import pickle
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from megatron_lite import UserError
from megatron_lite.tokenizer.simple import NullTokenizer
from tests.data.numbered import FILE_STRIDE, open_flags, places, scored_places, write_numbered

FLAGS = {"data_path": "data/*", "split": "8,1,1", "seq_length": 100}
COUNT_OPENS = """
import json, os, pickle, sys
from tests.data.numbered import open_flags

listing, touched, stat = pickle.load(open("listing", "rb")), [], os.stat
sys.addaudithook(lambda event, args: event in ("open", "os.scandir") and touched.append(args[0]))
os.stat = lambda path, **more: touched.append(path) or stat(path, **more)

def report():
    print(sorted(os.path.basename(p) for p in map(str, touched) if p.startswith(os.getcwd())))

stream = open_flags(listing=listing, data_path="data/*", split="8,1,1", seq_length=100).train
report()
stream.batch(range(2))
stream.batch(range(2))
report()
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(6):
        write_numbered(f"data/{number}", number, [100] * 100)
    for path in Path("data").iterdir():
        os.utime(path, (1e9, 1e9))


def write_at(path, offset, count):
    with open(path, "r+b") as file:
        file.seek(4 * offset)
        file.write(np.ones(count, "<i4").tobytes())


def overwrite_keeping_the_time(path):
    write_at(path, 0, 10_000)
    os.utime(path, (1e9, 1e9))


CHANGES = {
    "overwritten": lambda path: write_at(path, 0, 10_000),
    "edited between the probes": lambda path: write_at(path, 2000, 10),
    "with its old time": overwrite_keeping_the_time,
    "cut short": lambda path: os.truncate(path, 40),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("was_read", [False, True])
def test_a_file_that_changes_during_the_run_stops_it(change, was_read):
    stream = open_flags(**FLAGS).train
    stream.batch(range(12 * was_read))
    CHANGES[change]("data/3.bin")
    with pytest.raises(UserError, match=r"3\.bin was modified while"):
        stream.batch(range(12))


def test_a_new_mode_or_link_or_a_replaced_file_that_is_open_changes_nothing():
    stream = open_flags(**FLAGS).train
    expected = places(stream, range(12))
    os.chmod("data/1.bin", 0o600)
    os.link("data/2.bin", "backup")
    write_numbered("data/3", 9, [100] * 100)
    assert places(stream, range(12)) == expected


def test_an_index_that_masks_use_may_not_change_either():
    tokenizer = NullTokenizer(10 * FILE_STRIDE)
    stream = open_flags(tokenizer, reset_attention_mask=True, **FLAGS).train
    stream.batch(range(12))
    os.truncate("data/3.idx", 0)
    with pytest.raises(UserError, match=r"3\.idx was modified while"):
        stream.batch(range(12))


def test_other_ranks_open_only_the_files_that_they_read(pytestconfig):
    first = open_flags(**FLAGS)
    Path("listing").write_bytes(pickle.dumps(first.listing))
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    shown = subprocess.check_output([sys.executable, "-c", COUNT_OPENS], env=environment, text=True)
    read = sorted(f"{number}.bin" for number, _ in places(first.train, range(2)))
    assert shown.splitlines() == ["[]", str(read)]


def test_other_ranks_read_the_same_samples_from_their_own_copies():
    first = open_flags(**FLAGS)
    expected = [places(first.train, range(50)), *map(scored_places, (first.valid, first.test))]
    for path in Path("data").iterdir():
        os.utime(path, (1.1e9, 1.1e9))
    other = open_flags(listing=pickle.loads(pickle.dumps(first.listing)), **FLAGS)
    assert [
        places(other.train, range(50)),
        *map(scored_places, (other.valid, other.test)),
    ] == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (os.unlink, f"is missing on the host {socket.gethostname()}"),
        (overwrite_keeping_the_time, f"on the host {socket.gethostname()} differs"),
        (lambda path: (write_at(path, 2000, 1), os.utime(path, (2e9, 2e9))), "was modified"),
    ],
)
def test_another_rank_stops_at_a_missing_or_different_file(change, message):
    other = open_flags(listing=open_flags(**FLAGS).listing, **FLAGS)
    change("data/3.bin")
    with pytest.raises(UserError, match=rf"3\.bin {message}"):
        other.train.batch(range(12))


def test_a_rank_with_paths_of_its_own_must_find_the_same_data():
    first, flags = open_flags(**FLAGS), FLAGS | {"data_path": "local/*"}
    expected = places(first.train, range(12))
    shutil.move("data", "local")
    assert places(open_flags(listing=first.listing, **flags).train, range(12)) == expected
    write_numbered("local/3", 9, [100] * 100)
    with pytest.raises(UserError, match="other data on the host"):
        open_flags(listing=first.listing, **flags)
