"""The order across changes of sequence length, by brute force on numbered tokens."""

import random
from collections import Counter

import pytest

from megatron_lite.data.blend.resume import read_state
from megatron_lite.runtime.errors import UserError
from tests.data.numbered import FILE_STRIDE, open_flags, saved, write_numbered

BLOCK = 24


def stage(files, length, state, consumed, block=BLOCK, **flags):
    words = [word for prefix, weight in files.items() for word in (str(weight), str(prefix))]
    stream = open_flags(data_path=words, seq_length=length, split="1", eval_iters=0, **flags).train
    return stream.in_stage(block, starts=True, has_other_text=False).resume(state, consumed)


@pytest.mark.parametrize("seed", range(25))
def test_no_token_repeats_within_an_epoch_and_the_inverse_agrees(tmp_path, seed):
    draw = random.Random(seed)
    sizes = [draw.randint(BLOCK + 1, 500) for _ in range(3)]
    prefixes = [write_numbered(tmp_path / f"f{n}", n, [size]) for n, size in enumerate(sizes)]
    state, rows = None, []
    read = [set() for _ in sizes]  # in each file's current epoch
    lengths = [[] for _ in sizes]  # that the file was read at in that epoch
    for _ in range(6):
        length = draw.choice([2, 3, 4, 8, 12, 24])
        files = {prefix: draw.randint(1, 3) for prefix in draw.sample(prefixes, draw.randint(1, 3))}
        stream = stage(files, length, state, len(rows))
        samples = range(len(rows), len(rows) + draw.randint(1, 40))
        middle = draw.choice(samples) + 1  # A resume inside the stage changes nothing.
        again = stage(files, length, saved(stream, middle), middle)
        batch = stream.batch(samples)
        assert (again.batch(samples).tokens == batch.tokens).all()
        for tokens, labels in zip(batch.tokens.tolist(), batch.labels.tolist(), strict=True):
            file = tokens[0] // FILE_STRIDE
            assert labels == list(range(tokens[0] + 1, tokens[0] + 1 + length))
            if lengths[file][-1:] != [length]:
                lengths[file].append(length)
            if read[file].intersection(labels):
                # Each change of length, and the file's end, leave out less than one sample.
                assert sizes[file] - 1 - len(read[file]) <= sum(n - 1 for n in lengths[file]) + max(
                    lengths[file]
                )
                read[file], lengths[file] = set(), [length]
            read[file].update(labels)
            rows.append({*tokens, *labels})
        state = saved(stream, len(rows))

    order = read_state(state)
    for key, part in order.parts.items():
        base, consumed = prefixes.index(part.prefix) * FILE_STRIDE, draw.randint(1, len(rows))
        for start in range(0, len(part.tokens), 7):
            wanted = set(range(base + start, base + start + 7))
            expected = [number for number, row in enumerate(rows[:consumed]) if row & wanted]
            assert (
                order.samples_with(key, range(start, start + 7), order.counts(consumed)) == expected
            )
    assert [order.length_of(number) + 1 for number in range(len(rows))] == list(map(len, rows))


def test_an_epoch_of_three_lengths_reads_every_token_once(tmp_path):
    files = {write_numbered(tmp_path / "a", 0, [10 * BLOCK + 9]): 1}
    state, consumed, labels = None, 0, Counter()
    for length, count in ((4, 18), (24, 4), (2, 40)):
        stream = stage(files, length, state, consumed)
        labels.update(stream.batch(range(consumed, consumed + count)).labels.ravel().tolist())
        consumed += count
        state = saved(stream, consumed)
    assert labels == Counter(range(1, 10 * BLOCK + 9))


def test_an_unplanned_length_needs_other_files_or_consent(tmp_path):
    old, new = (write_numbered(tmp_path / name, n, [401]) for n, name in enumerate("ab"))
    state = saved(stage({old: 1}, 4, None, 0, block=4), 10)
    with pytest.raises(UserError, match="a was shuffled in blocks of 4 tokens"):
        stage({old: 1}, 8, state, 10, block=8)
    assert len(set(stage({new: 1}, 8, state, 10, block=8).batch(range(10, 60)).labels.flat)) == 400
    accepted = stage({old: 1}, 8, state, 10, block=8, accept_changed_data=True)
    resumed = stage({old: 1}, 8, saved(accepted, 20), 20, block=8)
    assert len(set(resumed.batch(range(10, 60)).labels.flat)) == 400
