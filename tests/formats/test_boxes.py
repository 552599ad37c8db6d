"""Any box of a tensor can be drawn, or read from a checkpoint that was cut in any other way."""

import itertools
import json
import math
import random

import numpy as np
import pytest
import torch

from megatron_lite.formats.checkpoint.format import DamagedCheckpoint, Manifest
from megatron_lite.formats.checkpoint.index import MODULUS, Run, checksum
from megatron_lite.formats.checkpoint.store import Checkpoint, write_checkpoint
from megatron_lite.formats.checkpoint.writer import CheckpointDraft, Part
from megatron_lite.formats.source import Progress, with_rows_for_new_tokens
from megatron_lite.model.decoder_spec import WORD_EMBEDDING
from megatron_lite.model.initial_weights import initial_weight
from megatron_lite.model.spec import TensorSpec
from megatron_lite.runtime import progress
from megatron_lite.runtime.boxes import full_box, size_of, slices
from megatron_lite.runtime.errors import RunFailure
from megatron_lite.runtime.seeds import random_bits
from tests.formats.models import RandomModel


def any_box(choose, shape):
    return tuple(range(*sorted(choose.sample(range(length + 1), 2))) for length in shape)


def any_cut(choose, shape):
    """Into pieces along one dimension, and each piece into runs."""

    def stretches(length):
        inner = choose.sample(range(1, length), min(length - 1, choose.randrange(4)))
        return itertools.pairwise([0, *sorted(inner), length])

    pieces = [full_box(shape)]
    if shape:
        [box], d = pieces, choose.randrange(len(shape))
        pieces = [(*box[:d], range(*side), *box[d + 1 :]) for side in stretches(shape[d])]
    return [Run(piece, *ends) for piece in pieces for ends in stretches(size_of(piece))]


def written(folder, tensor, runs):
    with CheckpointDraft.begin(folder, 1) as draft:
        for number, run in enumerate(runs):
            values = tensor[slices(run.piece)].reshape(-1)[run.start : run.stop]
            part = Part(number, {"w": run}, {"w": list(tensor.shape)}, {}, {})
            draft.write_part(part, [(None, {"w": values})])
        return Checkpoint(draft.commit(Manifest({}, Progress(1)), len(runs)))


@pytest.mark.parametrize("seed", range(16))
def test_one_cut_is_read_and_checked_as_another(tmp_path, seed):
    choose = random.Random(seed)
    shape = [choose.randint(1, 7) for _ in range(seed % 4)]
    tensor = torch.randn(shape).to(choose.choice([torch.float32, torch.bfloat16]))
    saved = written(tmp_path, tensor, any_cut(choose, shape))
    assert saved.weight("w").equal(tensor)
    for _ in range(2):  # replicas
        for run in any_cut(choose, shape):
            found = torch.cat([saved.read("w", box).flatten() for _, box in run.boxes()])
            assert found.equal(tensor[slices(run.piece)].flatten()[run.start : run.stop])
        assert saved.tensors.matches(saved.tensors.tally())
    box = any_box(choose, shape)
    assert saved.read("w", box).equal(tensor[slices(box)])


def test_the_checksum_sees_each_flipped_bit_and_each_swap():
    tensor, box = torch.randn(3, 4), full_box((3, 4))
    sums = [checksum(tensor, box, (3, 4))]
    for place, bit in itertools.product(range(12), range(32)):
        changed = tensor.clone()
        changed.numpy().view(np.uint32).reshape(-1)[place] ^= 1 << bit
        sums.append(checksum(changed, box, (3, 4)))
    for first, second in itertools.combinations(range(12), 2):
        changed = tensor.clone()
        changed.view(-1)[[first, second]] = tensor.view(-1)[[second, first]]
        sums.append(checksum(changed, box, (3, 4)))
    assert len({1024 * total % MODULUS for total in sums}) == len(sums)  # on 1,024 replicas too


def test_a_run_on_each_of_many_ranks_is_one_entry_and_one_file_to_open(tmp_path):
    tensor = torch.randn(50, 6)
    runs = [Run(full_box((50, 6)), start, start + 5) for start in range(0, 300, 5)]
    saved = written(tmp_path, tensor, runs)
    assert len(json.loads((saved.path / "index.json").read_text())["w"]["series"]) == 1
    for path in (saved.path / "weights").iterdir():
        if path.name != "part_00012.safetensors":
            path.unlink()
    assert saved.read("w", (range(10, 11), range(5))).equal(tensor[10:11, :5])
    with pytest.raises(DamagedCheckpoint, match="part_00000"):
        saved.weight("w")


def test_parts_that_leave_out_an_element_are_never_published(tmp_path):
    with pytest.raises(RunFailure, match="do not hold w"):
        written(tmp_path, torch.randn(4), [Run((range(4),), 0, 3)])
    assert not list(tmp_path.iterdir())


def test_new_tokens_start_at_the_mean_of_the_old_rows(tmp_path):
    saved = Checkpoint(write_checkpoint(RandomModel(), tmp_path, None))
    old = saved.weight(WORD_EMBEDDING)
    grown = torch.cat([old, old.mean(dim=0).expand(3, -1)])
    for first, last in [
        (0, len(old) - 1),
        (len(old) - 1, len(old) + 1),
        (len(old) + 1, len(grown)),
    ]:
        box = (range(first, last), range(old.shape[1]))
        assert with_rows_for_new_tokens(saved, WORD_EMBEDDING, box).equal(grown[first:last])
    assert saved.tensors.matches(saved.tensors.tally())


def test_a_drawn_box_is_that_box_of_the_drawn_tensor():
    choose = random.Random(0)
    for shape in [(1,), (37,), (9, 13), (5, 3, 6), (70, 2001)] * 4:
        spec, box = TensorSpec(shape, initial_std=0.5), any_box(choose, shape)
        expected = initial_weight(spec, 3, "w")[slices(box)]
        assert initial_weight(spec, 3, "w", box).equal(expected)


def test_drawn_weights_are_independent_and_normal():
    assert random_bits(1234567, np.arange(2)).tolist() == [6457827717110365317, 3203168211198807973]
    values = initial_weight(TensorSpec((500, 500), initial_std=1.0), 1, "w")
    shares = torch.special.ndtr(values.flatten().sort().values)
    assert (shares - torch.linspace(0, 1, 500**2)).abs().max() < 1.63 / 500  # Kolmogorov, at 1%
    # Marchenko and Pastur: any pattern among rows or columns would raise this.
    assert torch.linalg.matrix_norm(values, 2) == pytest.approx(2 * math.sqrt(500), rel=0.03)


def test_only_a_long_phase_logs_its_progress(monkeypatch):
    monkeypatch.setattr(progress.logger, "info", lambda *line: lines.append(line[1:3]))
    for interval, expected in [(15, []), (0, [("Reading", 10), ("Reading", 40)])]:
        lines = []
        monkeypatch.setattr(progress, "INTERVAL_SECONDS", interval)
        assert list(progress.with_progress([1, 3, 6], "Reading", int)) == [1, 3, 6]
        assert lines == expected
