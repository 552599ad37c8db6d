import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.locks import held, is_held

# A lock of the kind that GPFS and NFS share among hosts.
HOLDER = """
import fcntl, sys
file = open(sys.argv[1], "a")
fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
print("locked", flush=True)
sys.stdin.read()
"""


@contextmanager
def another_process(path):
    """Yields the process, and whether it got the lock."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-S", "-c", HOLDER, path], **pipes) as process:
        yield process, process.stdout.readline() == b"locked\n"


def is_free(path):
    with another_process(path) as (_, got_it):
        return got_it


def take_at_once(path):
    with held(path, "the test", timeout=0):
        pass


def test_the_lock_is_one_that_hosts_share_and_a_kill_frees_it(tmp_path):
    lock = tmp_path / "lock"
    assert not is_held(lock) and not lock.exists()
    with another_process(lock) as (process, _):
        assert is_held(lock)
        with pytest.raises(TimeoutError):
            take_at_once(lock)
        process.kill()
        process.wait()
        assert not is_held(lock)
        take_at_once(lock)


def test_a_thread_that_asks_is_refused_and_does_not_free_the_lock(tmp_path):
    lock = tmp_path / "lock"
    (tmp_path / "alias").symlink_to(tmp_path)
    with held(lock, "the test"), ThreadPoolExecutor() as threads:
        asked = threads.submit(take_at_once, tmp_path / "alias/lock")
        assert isinstance(asked.exception(), TimeoutError)
        assert is_held(lock)
        assert not is_free(lock)
    assert is_free(lock)


def test_a_lock_on_a_file_that_was_deleted_meanwhile_does_not_count(tmp_path, monkeypatch):
    lock, lockf = tmp_path / "lock", os.lockf

    def late(*arguments):
        lock.unlink()
        monkeypatch.undo()
        lockf(*arguments)

    monkeypatch.setattr(os, "lockf", late)
    with held(lock, "the test"):
        assert not is_free(lock)


@pytest.mark.parametrize(
    ("call", "number", "kind", "words"),
    [
        ("open", errno.EROFS, OSError, "Read-only file system"),
        ("lockf", errno.ENOSYS, UserError, "a disk that has file locks"),
    ],
)
def test_the_real_cause_is_named(tmp_path, monkeypatch, call, number, kind, words):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch, pytest.raises(kind, match=words):
        patch.setattr(os, call, fail)
        take_at_once(tmp_path / "lock")
