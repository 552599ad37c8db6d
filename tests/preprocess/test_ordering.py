import hashlib
import random
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from megatron_lite.preprocess import ordering, parts, workers
from megatron_lite.preprocess.documents import ENTRY, Documents
from tests.preprocess.test_preprocess import files
from tests.preprocess.test_provenance import described, lines, preprocess


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Three files, with repeats within and across them, one very common and one very long."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    chance, rows = random.Random(0), []
    for name in ("in/a.jsonl", "in/b.jsonl", "in/c.jsonl"):
        texts = [str(chance.randrange(400)) * chance.randint(1, 2) for _ in range(150)]
        texts += ["common"] * 60 + ["long" * 600] * 2
        chance.shuffle(texts)
        some = [(text, name, row, f"{name}#{row}") for row, text in enumerate(texts, 1)]
        Path(name).write_text(lines(*({"text": each[0], "id": each[3]} for each in some)))
        rows += some
    return rows


def firsts(rows):
    kept = {}
    for row in rows:
        kept.setdefault(row[0], row)
    return list(kept.values())


def as_if_large(monkeypatch):
    monkeypatch.setattr(parts, "SMALLEST_PART_BYTES", 1)
    monkeypatch.setattr(workers, "BATCH_LETTERS", 500)
    monkeypatch.setattr(ordering, "SORTED_BYTES", 2000)
    monkeypatch.setattr(ordering, "MOST_BUCKETS", 3)


def run(name, flags):
    assert preprocess(f"--input in --id-key id --output-prefix {name} {flags}") == 0
    return described(f"{name}_text_document")


@pytest.mark.parametrize("flags", ["--shuffle", "--deduplicate", "--shuffle --deduplicate"])
def test_the_result_is_the_same_in_memory_and_on_disk(flags, corpus, monkeypatch, capsys):
    found = run("small", f"{flags} --workers 1")
    expected = firsts(corpus) if "--deduplicate" in flags else corpus
    if "--deduplicate" in flags:
        assert f"dropped {len(corpus) - len(expected)} repeated" in capsys.readouterr().out
    if "--shuffle" in flags:
        assert sorted(found) == sorted(expected)
        places = [expected.index(row) for row in found]
        assert abs(np.corrcoef(places, range(len(places)))[0, 1]) < 0.2
        assert abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.2
        other = run("other", f"{flags} --seed 0")
        assert other != found and sorted(other) == sorted(found)
    else:
        assert found == expected
    as_if_large(monkeypatch)
    run("large", f"{flags} --workers 3")
    assert files(Path("large")) == files(Path("small"))
    assert not list(Path().glob(".*"))


def test_documents_whose_hashes_collide_are_all_kept(corpus, monkeypatch):
    def few_hashes(tokens, **settings):
        return hashlib.blake2b(bytes([len(tokens) % 3]), **settings)

    as_if_large(monkeypatch)
    monkeypatch.setattr(ordering, "hashlib", SimpleNamespace(blake2b=few_hashes))
    assert run("o", "--deduplicate") == firsts(corpus)


def test_keys_stay_aligned_under_shuffle_and_one_may_be_empty(corpus):
    Path("rows.jsonl").write_text(lines(*({"q": f"q{n}", "a": n, "z": ""} for n in range(50))))
    assert preprocess("--input rows.jsonl --output-prefix o --json-keys q a z --shuffle") == 0
    answers = [each[0] for each in described("o_a_document")]
    assert [each[0] for each in described("o_q_document")] == [f"q{each}" for each in answers]
    assert answers != [str(n) for n in range(50)] and described("o_z_document") == []


@pytest.mark.parametrize("flags", ["--shuffle", "--deduplicate", "--id-key text"])
def test_finished_output_is_not_taken_for_that_of_other_flags(flags, corpus, capsys):
    assert preprocess("--input in --output-prefix o") == 0
    assert preprocess(f"--input in --output-prefix o {flags}") == 2
    assert "pass --overwrite" in capsys.readouterr().err


def test_a_full_disk_during_the_sort_keeps_the_old_output_and_the_shards(
    corpus, monkeypatch, capsys
):
    def fill_the_disk(*arguments):
        raise OSError(28, "No space left on device")

    as_if_large(monkeypatch)
    run("o", "")
    with monkeypatch.context() as patch:
        patch.setattr(ordering._Bucket, "add", fill_the_disk)
        assert preprocess("--input in --id-key id --output-prefix o --shuffle --overwrite") != 0
    assert described("o_text_document") == corpus
    assert sorted(run("o", "--shuffle --overwrite")) == sorted(corpus)
    assert "3 of 3 shards done" in capsys.readouterr().err


@pytest.mark.parametrize("distinct", [1, 4000])
def test_memory_does_not_grow_with_the_documents(distinct, tmp_path, monkeypatch):
    monkeypatch.setattr(ordering, "SORTED_BYTES", 200_000)
    monkeypatch.setattr(ordering, "MOST_BUCKETS", 8)

    def batches():  # 16 MB
        for start in range(0, 4000, 10):
            entries = np.zeros(10, ENTRY)
            entries["length"] = 2000
            tokens = np.repeat(np.arange(start, start + 10, dtype="<u2") % distinct, 2000)
            yield Documents(entries, tokens, np.zeros(0, np.uint8))

    tracemalloc.start()
    try:
        kept = ordering.Ordering(deduplicate=True).apply(
            batches(), 4000, 16_200_000, np.dtype("<u2"), tmp_path
        )
        values = [value for batch in kept for value in batch.tokens[::2000].tolist()]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert values == list(range(distinct)) and peak < 3_000_000
