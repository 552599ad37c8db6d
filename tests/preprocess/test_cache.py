import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_lite import UserError
from megatron_lite.data.indexed import IndexedFile
from megatron_lite.preprocess import cache, parts, workers
from megatron_lite.preprocess.cache import cache_entry, tokenize_cached
from megatron_lite.tokenizer import ByteTokenizer
from tests.tokenizer.samples import load_model, our_model, write_jsonl


def cached(source, folder, tokenizer=None, **settings):
    return tokenize_cached(
        [str(source)], tokenizer or ByteTokenizer(), folder / "cache", **settings
    )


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
    assert "resuming: 1 of 2 shards" in caplog.text


def test_a_stream_is_read_only_as_far_as_needed(tmp_path, monkeypatch):
    import datasets

    served = []

    def rows(shards):
        for shard in shards:
            for _ in range(10_000):
                served.append(shard)
                yield {"text": shard * 9}

    def load_dataset(*arguments, **settings):
        stream = datasets.IterableDataset.from_generator
        names = {"train": ["a", "b"], "validation": ["v"]}
        return {split: stream(rows, gen_kwargs={"shards": some}) for split, some in names.items()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(workers, "BATCH_LETTERS", 100)
    monkeypatch.setattr(cache, "usable_cores", lambda: 2)
    assert tokens(cached("org/set", tmp_path, token_limit=95)) == ([97] * 9 + [256]) * 10
    assert len(served) < 100
    assert set(tokens(cached("org/set", tmp_path, split="validation", token_limit=5))) == {118, 256}
    with pytest.raises(UserError, match="no test split"):
        cached("org/set", tmp_path, split="test")
    monkeypatch.setattr(workers, "BATCH_LETTERS", 10_000)
    assert tokens(cached("org/set", tmp_path, token_limit=100_001))[-11:] == [256, *b"b" * 9, 256]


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
