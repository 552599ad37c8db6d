"""Fill-in-the-middle: undoing it must give the text back, and its draws must have their rates."""

import json
import re
from collections import Counter
from random import Random

import numpy as np
import pytest

from megatron_lite.config.sections.data import FimConfig
from megatron_lite.data.batch import IGNORED
from megatron_lite.data.blend.fim import FillInTheMiddle
from megatron_lite.data.indexed.file import IndexedWriter
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import ByteTokenizer
from megatron_lite.tokenizer.added_tokens import add_tokens
from megatron_lite.tokenizer.sentencepiece_model import SentencePieceModel
from tests.data.numbered import open_flags, saved
from tests.tokenizer.samples import PARAGRAPHS, our_model

MARKS = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>", "<file>"]
BYTES = add_tokens(ByteTokenizer(), MARKS)
EOD, PREFIX, MIDDLE, SUFFIX, PAD, FILE = range(256, 262)
TEXT = list(b"def add(a, b): return a + b")


def applied(ids, count, tokenizer=BYTES, **flags):
    ids = np.array(ids)
    fim = FillInTheMiddle(FimConfig(**flags), tokenizer)
    return [fim.apply(ids, ids == tokenizer.eod_id, n)[0].tolist() for n in range(count)]


def undone(ids, marks=(PREFIX, MIDDLE, SUFFIX)):
    """Both forms read <prefix> A <suffix> C <middle> B, as SPM's A is empty."""
    if marks[0] not in ids:
        return ids
    start, middle, suffix = map(ids.index, marks)
    return ids[:start] + ids[start + 1 : suffix] + ids[middle + 1 :] + ids[suffix + 1 : middle]


def test_the_markers_can_have_other_names():
    names = {f"fim_{part}_token": f"<{part}>" for part in ("prefix", "middle", "suffix")}
    tokenizer = add_tokens(ByteTokenizer(), [*MARKS, *names.values()])
    renamed = {PREFIX: FILE + 1, MIDDLE: FILE + 2, SUFFIX: FILE + 3}
    usual = applied([*TEXT, EOD], 5, fim_rate=1)
    assert all(renamed.keys() <= {*row} for row in usual)
    expected = [[renamed.get(token, token) for token in row] for row in usual]
    assert applied([*TEXT, EOD], 5, tokenizer, fim_rate=1, **names) == expected


def test_documents_are_chosen_and_cut_at_the_stated_rates():
    text = list(range(33, 123))
    rows = applied([*text, EOD], 2000, fim_rate=0.7, fim_spm_rate=0.2)
    assert all(row[-1] == EOD and undone(row[:-1]) == text for row in rows)
    chosen = [row for row in rows if row[0] == PREFIX]
    assert len(chosen) / len(rows) == pytest.approx(0.7, abs=0.03)
    psm = [row for row in chosen if row[1] != SUFFIX]
    assert len(psm) / len(chosen) == pytest.approx(0.8, abs=0.04)
    # Two uniform cuts give three parts of equal mean length.
    assert np.mean([row.index(SUFFIX) - 1 for row in psm]) == pytest.approx(30, abs=2)
    assert np.mean([row.index(MIDDLE) - row.index(SUFFIX) - 1 for row in chosen]) == pytest.approx(
        30, abs=2
    )


def test_fragments_are_drawn_only_in_a_chosen_document_and_a_prefix_spares_one():
    flags = {"fim_split_sample": "<file>", "fim_fragment_rate": 0.5, "fim_no_prefix": "repo"}
    fragments = [list(b"repo: sums"), TEXT, [], TEXT]
    ids = [token for fragment in fragments for token in [*fragment, FILE]][:-1]
    counts = Counter()
    for row in applied(ids, 1000, fim_rate=0.6, **flags):
        found = [list(map(ord, part)) for part in "".join(map(chr, row)).split(chr(FILE))]
        assert [*map(undone, found)] == fragments
        assert found[0] == fragments[0]
        counts[row.count(PREFIX)] += 1 / 1000
    assert [counts[n] for n in range(3)] == pytest.approx([0.55, 0.3, 0.15], abs=0.04)
    assert all(PREFIX in row for row in applied(TEXT, 20, fim_rate=1, **flags))  # no separator


def test_half_a_character_at_the_edge_of_a_sample_is_kept():
    ids = list("\u65e5\u672c\u8a9e".encode())[1:]
    assert all(undone(row) == ids != row for row in applied(ids, 20, fim_rate=1))


@pytest.mark.parametrize("as_json", [False, True])
def test_sentencepiece_is_cut_within_words_and_gains_no_space(as_json):
    tokenizer = SentencePieceModel(our_model(), "ours", adds_bos=True)
    tokenizer = add_tokens(tokenizer, MARKS) if as_json else tokenizer.with_symbols(MARKS, "ours")
    marks = [tokenizer.pieces().index(mark) for mark in MARKS[:3]]
    flags, bos, retokenized = {"fim_rate": 1, "fim_eod_token": "</s>"}, tokenizer.bos_id, 0
    for text in PARAGRAPHS[:10]:
        ids = tokenizer.encode(text)[len(text) % 2 :]  # A sample may start within a word.
        for row in applied([bos, *ids], 5, tokenizer, **flags):
            assert row[:2] == [bos, marks[0]]
            assert tokenizer.decode(undone(row[1:], marks)) == tokenizer.decode(ids)
            retokenized += undone(row[1:], marks) != ids
        with_control = [*ids, bos, *ids]
        assert undone(applied(with_control, 1, tokenizer, **flags)[0], marks) == with_control
    assert retokenized > 25


@pytest.fixture
def flags(tmp_path):
    random = Random(0)
    with IndexedWriter(tmp_path / "a", "<u2") as writer:
        for number in range(300):
            writer.add_document([*f"{number}:{'x' * random.randrange(30)}".encode(), EOD])
    return {"data_path": str(tmp_path / "a"), "seq_length": 64, "split": "9,1", "fim_data": True}


def test_a_sample_depends_on_the_seed_and_its_number_alone(flags):
    sets = open_flags(BYTES, **flags)
    whole, epoch = sets.train.batch(range(200)), sets.train.samples_per_epoch
    resumed = open_flags(BYTES, **flags).train.resume(saved(sets.train, 50), 50)
    for number in (199, 3, 77):
        assert (resumed.batch(range(number, number + 1)).tokens == whole.tokens[number]).all()
    assert (whole.labels[:, :-1] == whole.tokens[:, 1:]).all()
    twice = {row.tobytes() for row in whole.tokens[: 2 * epoch]}
    assert len(twice) > 1.9 * epoch  # The second epoch draws anew.
    valid = [
        open_flags(BYTES, **flags, seed=seed).valid[0].stream.batch(range(5)).tokens
        for seed in (1, 2)
    ]
    assert (valid[0] == valid[1]).all()
    assert PREFIX in valid[0]


def test_masks_and_exclusions_hold_under_fim(flags, tmp_path):
    records = [{"file": flags["data_path"], "document": n} for n in range(0, 300, 2)]
    (tmp_path / "out").write_text(json.dumps(records))
    flags |= {"exclude_documents": str(tmp_path / "out"), "reset_attention_mask": True}
    batch, numbers = open_flags(BYTES, **flags).train.batch(range(150)), []
    for tokens, documents, length in zip(batch.tokens, batch.documents, batch.lengths, strict=True):
        assert (np.diff(documents) == (tokens[:-1] == EOD)).all()
        for whole in "".join(map(chr, tokens[:length])).split(chr(EOD))[1:-1]:
            numbers += re.findall(rb"^(\d+):x*$", bytes(undone([*map(ord, whole)])))
    assert len(numbers) > 20
    assert {int(number) % 2 for number in numbers} == {1}
    assert ((batch.tokens == PAD) == (batch.labels == IGNORED)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fim_data": False, "fim_rate": 0.3}, "--fim-rate does nothing without --fim-data"),
        ({"fim_split_sample": "<file>"}, "--fim-split-sample and --fim-fragment-rate need each"),
        ({"fim_pad_token": "<pad>"}, "--fim-pad-token <pad> is no token of .* --add-tokens"),
        ({"fim_eod_token": "</s>"}, r"Its documents end with <\|endoftext\|>"),
        ({"fim_middle_token": "<fim_prefix>"}, "must all differ"),
        ({"fim_rate": 50}, "--fim-rate must be at most 1"),
        ({"tokenizer": None}, "--fim-data needs a tokenizer"),
    ],
)
def test_flags_that_cannot_act_are_refused(flags, changes, message):
    with pytest.raises(UserError, match=message):
        open_flags(**{"tokenizer": BYTES} | flags | changes)


@pytest.mark.parametrize("changes", [{"fim_data": True}, {"exclude_documents": "out.jsonl"}])
def test_fine_tuning_refuses_both_flags(tmp_path, changes):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "1+1=", "response": "2"}\n')
    with pytest.raises(UserError, match=r"Leave out --(fim-data|exclude-documents): --train-data"):
        open_flags(BYTES, train_data=str(tmp_path / "rows.jsonl"), **changes)
