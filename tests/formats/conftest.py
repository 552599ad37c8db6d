import shutil

import pytest

from tests.formats.models import hf_model
from tests.formats.stand_in_hub import hub

__all__ = ["hub"]


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    hf_model(folder, shard="40KB")
    return folder


@pytest.fixture
def llama(saved_llama, tmp_path):
    """A tiny sharded Llama that the test may change."""
    return shutil.copytree(saved_llama, tmp_path / "llama")


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return hf_model(tmp_path_factory.mktemp("gpt2"), "gpt2", n_layer=4)
