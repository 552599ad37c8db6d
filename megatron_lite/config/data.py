"""Where the data is and how samples are cut from it."""

from dataclasses import dataclass

from megatron_lite.config.options import option


@dataclass(frozen=True)
class DataConfig:
    """Data."""

    data_file_list: str | None = option(None, "File of '<weight> <prefix> <corpus>' lines.")
    data_path: tuple[str, ...] = option((), "One prefix, or 'weight prefix [corpus]' repeated.")
    train_data: tuple[str, ...] = option((), "Raw files, tokenized on first use.")
    valid_data: tuple[str, ...] = option((), "Raw validation files.")
    split: str = option("969,30,1", "Shares of each file for training, validation and test.")
    data_cache_path: str | None = option(None, "Where tokenized --train-data is kept.")
