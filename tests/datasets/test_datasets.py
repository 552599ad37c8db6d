"""Raw --train-data and --valid-data."""

import json
from pathlib import Path

import pytest

from megatron_lite import UserError
from megatron_lite.config.options import build
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.batch import IGNORED
from megatron_lite.datasets import open_datasets
from megatron_lite.tokenizer import ByteTokenizer
from tests.data.numbered import write_numbered

TOKENIZER = ByteTokenizer()
# With its EOD a row is four tokens, and one more token ends the sample: a sample is a row.
ROWS = [f"{number:03}" for number in range(101)]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_rows(name, texts, key="text"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps({key: text}) + "\n" for text in texts))
    return name


def open_raw(*train_data, tokens_needed=None, encoder_decoder=False, **values):
    values |= {"seq_length": 4, "global_batch_size": 4, "data_cache_path": "cache"}
    config = build(TrainConfig, {"train_data": train_data} | values)
    return open_datasets(
        config, TOKENIZER, tokens_needed=tokens_needed, encoder_decoder=encoder_decoder
    )


def rows_of(stream):
    batch = stream.batch(range(stream.samples_per_epoch))
    assert (batch.labels[:, 0] != IGNORED).all()
    return sorted(TOKENIZER.decode(row[:3].tolist()) for row in batch.tokens)


def test_a_share_is_held_out_and_the_cache_is_used_again():
    write_rows("rows.jsonl", ROWS[:100])
    sets = open_raw("rows.jsonl", split="90,10")
    assert (rows_of(sets.train), rows_of(sets.valid[0].stream)) == (ROWS[:89], ROWS[90:99])
    cached = sorted(Path("cache").rglob("*.bin"))
    Path("rows.jsonl").rename("moved.jsonl")
    assert open_raw("moved.jsonl", split="90,10").train.state(0) == sets.train.state(0)
    assert len(cached) == 1 and sorted(Path("cache").rglob("*.bin")) == cached


def test_valid_data_is_never_trained_on_even_if_a_glob_takes_it_in():
    write_rows("shards/a.jsonl", ROWS[:50])
    write_rows("shards/b.jsonl", ROWS[50:])
    sets = open_raw("shards/*.jsonl", valid_data=["shards/b.jsonl"])
    assert (rows_of(sets.train), rows_of(sets.valid[0].stream), sets.test) == (
        ROWS[:49],
        ROWS[50:100],
        (),
    )
    with pytest.raises(UserError, match="names all of --train-data"):
        open_raw("shards/b.jsonl", valid_data=["shards"])


def test_training_rows_are_left_out_of_validation(caplog):
    write_rows("a.jsonl", ROWS[:60])
    sets = open_raw("a.jsonl", valid_data=[write_rows("b.jsonl", ROWS[50:])])
    assert rows_of(sets.valid[0].stream) == ROWS[60:100]
    assert "Not scoring 10 of 51 validation rows" in caplog.text
    with pytest.raises(UserError, match="Every validation row"):
        open_raw("a.jsonl", valid_data=[write_rows("c.jsonl", ROWS[5:20])])


def test_a_data_sets_own_split_is_used_unless_split_is_given():
    write_rows("set/train.jsonl", ROWS[:50])
    write_rows("set/validation.jsonl", ROWS[50:])
    sets = open_raw("set")
    assert (rows_of(sets.train), rows_of(sets.valid[0].stream)) == (ROWS[:49], ROWS[50:100])
    assert rows_of(open_raw("set", split="80,20").valid[0].stream) == ROWS[40:49]


def test_reading_flags_reach_the_tokenizing():
    path = Path(write_rows("rows.jsonl", ROWS, key="body"))
    with pytest.raises(UserError, match="--json-keys"):
        open_raw("rows.jsonl")
    path.write_text(path.read_text() + "{broken\n")
    with pytest.raises(UserError, match="line 102"):
        open_raw("rows.jsonl", json_keys=["body"])
    sets = open_raw("rows.jsonl", json_keys=["body"], on_bad_line="skip", split="1")
    assert rows_of(sets.train) == ROWS[:100]
    with pytest.raises(UserError, match="--max-record-mb"):
        open_raw(write_rows("long.jsonl", ["x" * 50_000]), max_record_mb=0.01)
    with pytest.raises(UserError, match="--json-keys is for --train-data"):
        open_raw(data_path=["a"], json_keys=["body"])


def test_a_text_file_is_split_at_the_separator():
    Path("rows.txt").write_text("".join(f"{row}==\n" for row in ROWS))
    sets = open_raw("rows.txt", document_separator="==", split="1")
    assert rows_of(sets.train) == ROWS[:100]


def test_a_glob_validates_on_its_validation_files_and_never_trains_on_them():
    write_rows("set/a.jsonl", ROWS[:30])
    write_rows("set/test.jsonl", ROWS[30:50])
    write_rows("set/valid.jsonl", ROWS[50:])
    for sets in (open_raw("set/*.jsonl"), open_raw("set", valid_data=["set"])):
        assert (rows_of(sets.train), rows_of(sets.valid[0].stream)) == (ROWS[:29], ROWS[50:100])


def test_examples_go_to_fine_tuning_and_text_is_refused_to_an_encoder_decoder():
    pairs = [{"prompt": text[1], "response": text[2]} for text in ROWS]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    values = {"train_data": ["pairs.jsonl"], "seq_length": 64, "data_cache_path": "cache"}
    sets = open_datasets(build(TrainConfig, values), TOKENIZER, tokens_needed=None)
    assert sets.train.batch(range(1)).examples >= 1
    with pytest.raises(UserError, match="encoder-decoder"):
        open_raw(write_rows("rows.jsonl", ROWS), encoder_decoder=True)


@pytest.mark.slow
def test_a_stream_gives_only_what_the_run_needs():
    import datasets

    datasets.Dataset.from_dict({"text": [f"{n:099}" for n in range(50_000)]}).save_to_disk("set")
    samples = open_raw("set", tokens_needed=20_000, split="1,1").train.samples_per_epoch
    assert 20_000 <= samples * 4 < 1_000_000


@pytest.mark.parametrize(
    ("source", "flag"),
    [("web", "--data-path"), ("web.bin", "--data-path"), ("mix.txt", "--data-file-list")],
)
def test_indexed_data_is_not_taken_for_text(source, flag):
    write_numbered("web", 0, [100])
    Path("mix.txt").write_text("# weight prefix corpus\n0 old old\n1 web web\n")
    with pytest.raises(UserError, match=f"pass it as {flag}"):
        open_raw(source)
