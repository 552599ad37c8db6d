from unittest.mock import patch

import pytest

from megatron_lite import BLOCKS, CALLBACKS, LOSS_TERMS
from tests.support import write_corpus


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("extensions") / "corpus")


@pytest.fixture(autouse=True)
def _registering_for_one_test():
    with patch.dict(BLOCKS), patch.dict(CALLBACKS), patch.dict(LOSS_TERMS):
        yield
