import contextlib
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_lite import UserError
from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.preprocess import cache, parts, workers
from megatron_lite.preprocess.cache import cache_entry, tokenize_cached
from megatron_lite.tokenizer import ByteTokenizer
from tests.tokenizer.samples import load_model, our_model, write_jsonl


def cached(source, folder, tokenizer=None, split="train", token_limit=None, **settings):
    tokenizer, reading = tokenizer or ByteTokenizer(), ReadingConfig(**settings)
    return tokenize_cached([str(source)], tokenizer, folder / "cache", reading, split, token_limit)


def tokens(prefix):
    file = IndexedFile(prefix)
    return file.tokens(0, file.token_count).tolist()


@pytest.mark.parametrize("remember_from", [0, 1 << 20])
def test_the_key_is_the_content_and_the_settings(remember_from, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "REMEMBER_HASHES_FROM_BYTES", remember_from)
    source = tmp_path / "a.jsonl"
    source.write_text('{"text": "a", "more": "b"}')
    first = cached(source, tmp_path)
    assert tokens(first) == [97, 256]
    assert tokens(cached(source, tmp_path, json_keys=["text", "more"])) == [97, 256, 98, 256]
    with_bos = load_model(tmp_path, our_model())
    without = load_model(tmp_path, our_model(), "GPTSentencePieceTokenizer")
    assert tokens(cached(source, tmp_path, with_bos)) == [1, *with_bos.encode("a"), 2]
    assert tokens(cached(source, tmp_path, without)) == [*with_bos.encode("a"), 2]
    with monkeypatch.context() as patch:
        patch.setattr(cache, "Job", None)  # Nothing may be tokenized.
        assert (
            cached(shutil.copy(source, tmp_path / "moved.jsonl"), tmp_path, token_limit=1) == first
        )

    before = source.stat()
    source.write_text('{"text": "c", "more": "b"}')
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens(cached(source, tmp_path)) == [99, 256]


def test_what_was_skipped_does_not_pass_for_clean(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\nbroken')
    assert tokens(cached(tmp_path / "a.jsonl", tmp_path, on_bad_line="skip")) == [97, 256]
    with pytest.raises(UserError, match="line 2"):
        cached(tmp_path / "a.jsonl", tmp_path)


def test_skipping_goes_on_from_the_shards_before_the_bad_line(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(parts, "SMALLEST_PART_BYTES", 1)
    caplog.set_level("INFO", "megatron_lite")
    write_jsonl(tmp_path / "in/a.jsonl", ["a"])
    (tmp_path / "in/b.jsonl").write_text('{"text": "b"}\nbroken')
    with pytest.raises(UserError, match="line 2"):
        cached(tmp_path / "in", tmp_path)
    assert tokens(cached(tmp_path / "in", tmp_path, on_bad_line="skip")) == [97, 256, 98, 256]
    assert "resuming with 1 of 2 shards" in caplog.text


def test_a_file_that_changes_while_it_is_tokenized_is_not_cached(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "a.jsonl", ["a"])
    before, find_shards = source.stat(), cache.find_shards

    def edit_first(*arguments):
        write_jsonl(source, ["b"])
        os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
        return find_shards(*arguments)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="changed while it was"):
        patch.setattr(cache, "find_shards", edit_first)
        cached(source, tmp_path)
    write_jsonl(source, ["a"])
    assert tokens(cached(source, tmp_path)) == [97, 256]
    with pytest.raises(UserError, match="changed while it was"):
        cache.source_entry([str(source)], tmp_path, "train", "key", lambda _: source.unlink())


def test_builders_that_no_lock_keeps_apart_leave_one_right_entry(tmp_path, monkeypatch):
    texts = [f"{number:050}" for number in range(400)]
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    monkeypatch.setattr(cache, "held", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(workers, "BATCH_LETTERS", 2000)
    in_step, append = threading.Barrier(3, timeout=60), parts.PartWriter.append

    def append_in_step(*arguments):
        in_step.wait()
        append(*arguments)

    monkeypatch.setattr(parts.PartWriter, "append", append_in_step)
    with ThreadPoolExecutor(3) as pool:
        (prefix,) = set(pool.map(lambda _: cached(source, tmp_path), range(3)))
    assert tokens(prefix) == [id_ for text in texts for id_ in (*text.encode(), 256)]


@pytest.mark.parametrize("is_old", [False, True])
def test_the_default_cache_is_closed_to_other_users(is_old, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if is_old:
        (tmp_path / "megatron_lite/data").mkdir(parents=True)
        (tmp_path / "megatron_lite/data").chmod(0o755)
    source = write_jsonl(tmp_path / "a.jsonl", ["private"])
    prefix = tokenize_cached([str(source)], ByteTokenizer(), None, ReadingConfig())
    assert prefix.parent.parent.stat().st_mode & 0o777 == 0o700


def test_many_ranks_share_one_build(tmp_path, caplog):
    source = write_jsonl(tmp_path / "a.jsonl", ["text"] * 2000)
    caplog.set_level("INFO")
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: cached(source, tmp_path), range(4)))) == 1
    assert caplog.text.count("tokenizing") == 1


HOLDER = """
import sys
from megatron_lite.preprocess.cache import cache_entry
def build(folder):
    (folder / "half").touch()
    print("building", flush=True)
    sys.stdin.read()
cache_entry(sys.argv[1], "key", build)
"""


def test_a_killed_builder_leaves_no_lock_and_no_half_entry(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", HOLDER, str(tmp_path)]
    with ThreadPoolExecutor(1) as pool, subprocess.Popen(command, **pipes) as holder:
        assert holder.stdout.readline() == b"building\n"
        waiter = pool.submit(cache_entry, tmp_path, "key", lambda to: (to / "whole").touch())
        with pytest.raises(TimeoutError):
            waiter.result(0.3)
        holder.kill()
        assert [path.name for path in waiter.result(60).iterdir()] == ["whole"]
    assert not list(tmp_path.glob("*.partial"))
