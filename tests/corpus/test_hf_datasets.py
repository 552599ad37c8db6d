"""Data set folders, and data sets on a stand-in hub on loopback."""

import hashlib
import json
import re

import pytest

from megatron_lite import UserError
from megatron_lite.config.options import build
from megatron_lite.config.train import TrainConfig
from megatron_lite.corpus.sources import has_split
from megatron_lite.datasets import open_datasets
from megatron_lite.preprocess import cache, workers
from megatron_lite.tokenizer import ByteTokenizer
from tests.corpus.reading import ROWS, TEXTS, saved, texts_of
from tests.formats import stand_in_hub
from tests.preprocess.test_cache import cached, tokens
from tests.preprocess.test_preprocess import BYTES, preprocess, texts


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf-datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
    return datasets


def repository(folder, files, config="  data_files: data/*\n"):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        saved(folder, name, content)
    (folder / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n{config}---\n")
    return folder


def jsonl(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def test_a_folder_from_save_to_disk(datasets, tmp_path):
    text = datasets.Json() if hasattr(datasets, "Json") else datasets.Value("string")
    features = datasets.Features({"id": datasets.Value("int64"), "text": text})
    splits = {
        "train": datasets.Dataset.from_list(ROWS, features),
        "dev": datasets.Dataset.from_list(ROWS[:1]),
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 2, "dev": 1})
    assert texts_of(tmp_path / "saved") == texts_of(tmp_path / "saved/train") == TEXTS
    assert texts_of(tmp_path / "saved", split="validation") == TEXTS[:1]
    assert not has_split([str(tmp_path / "saved")], "test")


def test_a_card_says_which_files_are_which_split(tmp_path):
    files = {f"{name}.jsonl": jsonl(name) for name in ("a", "b", "dev")}
    splits = "  - {split: train, path: [a.jsonl, dev.jsonl]}\n  - {split: val, path: b.jsonl}\n"
    repository(tmp_path, files, f"  data_files:\n{splits}")
    assert texts_of(tmp_path) == ["a", "dev"]
    assert texts_of(tmp_path, split="validation") == ["b"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.jsonl": jsonl(18, 1.5) + b"broken\n" + jsonl("x")}, ["18", "1.5", "x"]),
        ({"a.txt": b"one\ndocument\n"}, ["one\ndocument\n"]),
        ({"a.jsonl": jsonl("a"), "test.jsonl": jsonl("held out")}, ["a"]),
        # An empty frame that asks for a window of 2 GiB, as zstd --long=31 does, then a raw block.
        ({"a.jsonl.zst": b"\x28\xb5\x2f\xfd\0\xa8\x71\0\0" + jsonl("a")}, ["a"]),
    ],
)
def test_a_card_changes_nothing_in_how_files_are_read(files, expected, tmp_path):
    repository(tmp_path, {f"data/{name}": content for name, content in files.items()})
    for source in (tmp_path, tmp_path / "data/*"):
        assert texts_of(source, on_bad_line="skip") == expected


def test_formats_that_only_the_library_reads(tmp_path):
    files = {"data/a.csv": b"id,text\n1,18\n2,1.50\n", "data/b.csv": b'id,text\n3,None\n4,"a\nb"\n'}
    assert texts_of(repository(tmp_path / "csv", files)) == ["18", "1.50", "None", "a\nb"]
    files = {"data/a.json": json.dumps({"rows": ROWS}).encode()}
    nested = repository(tmp_path / "nested", files, "  data_files: data/*\n  field: rows\n")
    assert texts_of(nested) == TEXTS


def test_a_limit_may_fall_anywhere_in_a_stream_of_several_shards(tmp_path, monkeypatch):
    files = {f"data/{letter}.jsonl": jsonl(*[letter * 9] * 3) for letter in "abcdef"}
    folder = repository(tmp_path / "set", files | {"data/z.jsonl": b"broken, and never needed"})
    monkeypatch.setattr(cache, "usable_cores", lambda: 4)
    monkeypatch.setattr(workers, "BATCH_LETTERS", 50)
    everything = [id_ for letter in b"abcdef" for id_ in ([letter] * 9 + [256]) * 3]
    for limit, length in [(1, 10), (30, 30), (31, 40), (175, 180)]:
        assert tokens(cached(folder, tmp_path, token_limit=limit)) == everything[:length]


class Handler(stand_in_hub.Handler):
    """Serves the data set org/set, whose commits are in `server.commits`."""

    def route(self, path, body):
        self.server.requests.append(path)
        found = re.fullmatch(r"(?:/api)?/datasets/org/set(?:/([\w-]+)/(\w+)/?(.*))?", path)
        if not found:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        action, revision, name = found.groups()
        commit = revision if revision in self.server.commits else list(self.server.commits)[-1]
        files = self.server.commits[commit]
        if action in (None, "revision"):
            return 200, {"id": "org/set", "sha": commit}, {}
        if action in ("tree", "paths-info") and not name:
            entries = [{"path": key, "size": len(data)} for key, data in files.items()]
            return 200, [entry | {"type": "file", "oid": "0"} for entry in entries], {}
        if action != "resolve" or name not in files:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        content = files[name]
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return 206, content[int(span[1]) : int(span[2]) + 1], headers
        return 200, content, headers


plain_hub = stand_in_hub.hub


@pytest.fixture
def hub(plain_hub, datasets, tmp_path, monkeypatch):
    from huggingface_hub import HfFileSystem

    plain_hub.RequestHandlerClass, plain_hub.commits, plain_hub.requests = Handler, {}, []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", plain_hub.url)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    HfFileSystem.clear_instance_cache()
    yield plain_hub
    HfFileSystem.clear_instance_cache()


def test_a_hub_name_takes_a_revision_a_config_and_a_split(hub):
    import pyarrow.parquet

    parquet = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), parquet)
    card = b"---\nconfigs:\n- config_name: en\n  data_files: [{split: sft, path: a.parquet}]\n---\n"
    hub.commits["a" * 40] = {"README.md": card, "a.parquet": parquet.getvalue().to_pybytes()}
    hub.commits["b" * 40] = {"train.jsonl": jsonl("newest")}
    assert texts_of("org/set") == ["newest"]
    assert texts_of(f"org/set@{'a' * 40}:en:sft") == TEXTS
    with pytest.raises(UserError, match="no split train, only sft"):
        texts_of(f"org/set@{'a' * 40}:en")
    with pytest.raises(UserError, match="no file or folder, and cannot be opened"):
        texts_of("org/other")


def test_a_resumed_job_never_mixes_revisions(hub, tmp_path):
    hub.commits["a" * 40] = {"0.jsonl": jsonl("old 0"), "1.jsonl": b"broken"}
    assert preprocess("org/set", tmp_path / "o", *BYTES) == 2
    hub.commits["b" * 40] = {"0.jsonl": jsonl("new 0"), "1.jsonl": jsonl("new 1")}
    assert preprocess("org/set", tmp_path / "o", *BYTES) == 0
    assert texts(tmp_path / "o") == ["new 0", "new 1"]


def test_a_longer_run_reads_on_in_the_same_revision(hub, tmp_path):
    hub.commits["a" * 40] = {"0.jsonl": jsonl("a", "b")}
    assert tokens(cached("org/set", tmp_path, token_limit=1)) == [97, 256]
    hub.commits["b" * 40] = {"0.jsonl": jsonl("x", "y")}
    assert tokens(cached("org/set", tmp_path, token_limit=3)) == [97, 256, 98, 256]
    with pytest.raises(UserError, match="no test split"):
        cached("org/set", tmp_path, split="test")


def test_a_cached_data_set_needs_no_network(hub):
    hub.commits["a" * 40] = {"train.jsonl": jsonl("a" * 99), "validation.jsonl": jsonl("v" * 99)}
    values = {"train_data": ["org/set"], "seq_length": 4, "data_cache_path": "tokens"}
    config = build(TrainConfig, values)
    first = open_datasets(config, ByteTokenizer(), tokens_needed=50)
    hub.requests.clear()
    again = open_datasets(config, ByteTokenizer(), tokens_needed=50)
    assert hub.requests == [] and again.train.state(0) == first.train.state(0)
    assert set(again.valid[0].stream.batch(range(1)).tokens.ravel()) == {ord("v")}
