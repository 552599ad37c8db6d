"""--mock-data: NVIDIA's made-up corpus, as an indexed file in the cache."""

from fractions import Fraction
from pathlib import Path

import numpy as np

from megatron_lite.data.blend.dataset_config import DatasetConfig, DataSource
from megatron_lite.data.indexed.file import IndexedWriter
from megatron_lite.preprocess.cache import cache_entry
from megatron_lite.tokenizer import Tokenizer

# The first of NVIDIA's 100,000, which differ only in length. All of them would take 800 MB.
_DOCUMENTS = 3000
_LONGEST = 4095


def mock_dataset(tokenizer: Tokenizer, cache_dir: str | None) -> DatasetConfig:
    """Each document counts 1, 2, 3, ... and ends with EOD."""

    def build(folder: Path) -> None:
        counting = np.arange(1, _LONGEST) % tokenizer.vocab_size
        lengths = np.random.default_rng(0).integers(1, _LONGEST + 1, _DOCUMENTS, np.int32)
        with IndexedWriter(folder / "mock", np.int32) as writer:
            for length in lengths:
                writer.add_document(np.append(counting[: length - 1], tokenizer.eod_id))

    key = ["mock data", _DOCUMENTS, tokenizer.vocab_size, tokenizer.eod_id]
    prefix = cache_entry(cache_dir, key, build).absolute() / "mock"
    return DatasetConfig((DataSource(Fraction(1), prefix, "mock"),))
