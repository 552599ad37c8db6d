"""--train-data and --valid-data: raw text, tokenized into the cache on first use."""

import math
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from megatron_lite.config.train import TrainConfig
from megatron_lite.data.dataset_config import DatasetConfig, DataSource
from megatron_lite.data.split import Split
from megatron_lite.tokenizer import Tokenizer


def training_set(
    config: TrainConfig, tokenizer: Tokenizer, split: Split, tokens_needed: int | None
) -> DatasetConfig:
    limit = None
    if tokens_needed is not None:
        limit = math.ceil((tokens_needed + config.batch.seq_length) / split.train * 1.05)
    return _tokenize(config, config.data.train_data, tokenizer, "train", limit)


def validation_set(config: TrainConfig, tokenizer: Tokenizer) -> DatasetConfig | None:
    if not config.data.valid_data:
        return None
    return _tokenize(config, config.data.valid_data, tokenizer, "train", None)


def _tokenize(
    config: TrainConfig, sources: Sequence[str], tokenizer: Tokenizer, split: str, limit: int | None
) -> DatasetConfig:
    from megatron_lite.preprocess.cache import tokenize_cached

    data = config.data
    prefix = tokenize_cached(
        sources,
        tokenizer,
        Path(data.data_cache_path).expanduser() if data.data_cache_path else None,
        json_keys=data.json_keys,
        on_bad_line=data.on_bad_line,
        split=split,
        token_limit=limit,
    )
    return DatasetConfig((DataSource(Fraction(1), prefix.absolute(), "text"),))
