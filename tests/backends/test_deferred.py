"""A transformers model under ZeRO-3 is built without its weights, which are read by slice."""

import pytest
import torch

from megatron_lite.backends.transformers.deferred import read_box
from megatron_lite.backends.transformers.loading import ModelRecord, load_deferred
from megatron_lite.backends.transformers.model import TransformersModel
from megatron_lite.formats.tensor_files.stored import StoredTensor
from megatron_lite.runtime.boxes import slices
from tests.backends.tiny_transformers import ARCHITECTURES, load, save_tiny


@pytest.fixture
def elements_read(monkeypatch):
    counts, read = [], StoredTensor.read

    def counting(stored, box=None):
        values = read(stored, box)
        counts.append(values.numel())
        return values

    monkeypatch.setattr(StoredTensor, "read", counting)
    return counts


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_slice_is_what_transformers_loads_and_no_more_is_read(
    tmp_path, architecture, elements_read
):
    loaded = TransformersModel(load(save_tiny(tmp_path, architecture)), torch.float32)
    network = load_deferred(ModelRecord(str(tmp_path)), False, torch.float32)
    model = TransformersModel(network, torch.float32)
    assert not elements_read and all(parameter.is_meta for parameter in network.parameters())
    for found_by_probing in ("chunks_loss", "packs", "_top_k", "specs"):
        assert getattr(model, found_by_probing) == getattr(loaded, found_by_probing)
    torch.testing.assert_close(dict(model.named_buffers()), dict(loaded.named_buffers()))
    for name, expected in loaded.starting_weights.items():
        box = tuple(range(length // 3, length - length // 4) for length in expected.shape)
        elements_read.clear()
        assert read_box(model.starting_weights[name], box).equal(expected[slices(box)]), name
        assert sum(elements_read) == expected[slices(box)].numel(), name


def test_a_pickled_model_with_a_stored_mask_and_a_repeated_embedding(tmp_path):
    expected = load(save_tiny(tmp_path, "gpt2"))
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "generation_config.json").unlink()
    mask = {"transformer.h.0.attn.bias": torch.ones(4, 4, dtype=torch.bool)}
    torch.save(expected.state_dict() | mask, tmp_path / "pytorch_model.bin")
    network = load_deferred(ModelRecord(str(tmp_path), rows=300), False, "auto")
    assert network.lm_head.weight is network.transformer.wte.weight
    assert network.generation_config.eos_token_id == expected.config.eos_token_id
    old = expected.lm_head.weight
    assert network.lm_head.weight.equal(torch.cat([old, old.mean(0).expand(300 - len(old), -1)]))
