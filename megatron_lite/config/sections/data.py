"""Where the data is and how samples are cut from it."""

from dataclasses import dataclass, field
from typing import Literal

from megatron_lite.config.options import option
from megatron_lite.runtime.errors import UserError

DEFAULT_SPLIT = "969,30,1"
TRAINING_SOURCES = (
    "data_file_list",
    "data_path",
    "data_args_path",
    "train_data_path",
    "train_data",
    "mock_data",
)


@dataclass(frozen=True)
class ReadingConfig:
    """Reading raw data."""

    json_keys: tuple[str, ...] = option(("text",), "Keys or columns that hold the text.")
    document_separator: str | None = option(
        None,
        "Marker between documents in plain text files, or none. Default: the tokenizer's end "
        "token.",
    )
    on_bad_line: Literal["stop", "skip"] = option("stop", "What a line that cannot be read does.")
    max_record_mb: float = option(64.0, "Largest single record, in MB.", minimum=0.001)

    def separator(self, end_token: str | None = None) -> str | None:
        """The marker between a text file's documents, if there is one."""
        given = self.document_separator
        if given is None:
            return end_token
        if not given.strip() or "\n" in given or "\r" in given:
            raise UserError(
                f"--document-separator {given!r} must be visible text within one line, or none."
            )
        return None if given.lower() == "none" else given.strip()


@dataclass(frozen=True)
class FimConfig:
    """Fill-in-the-middle."""

    fim_data: bool = option(False, "Move the middle of some documents to their end.")
    fim_rate: float = option(0.5, "Share of the documents to rearrange.", minimum=0, maximum=1)
    fim_spm_rate: float = option(
        0.5, "Share of those with the suffix first (SPM), not the prefix.", minimum=0, maximum=1
    )
    fim_split_sample: str | None = option(
        None, "Token between a document's fragments, each of which is rearranged on its own."
    )
    fim_fragment_rate: float | None = option(
        None, "Share of a chosen document's fragments to rearrange.", minimum=0, maximum=1
    )
    fim_no_prefix: str | None = option(None, "Leave alone what starts with this text.")
    fim_prefix_token: str = option("<fim_prefix>", "Token before the prefix.")
    fim_middle_token: str = option("<fim_middle>", "Token before the middle.")
    fim_suffix_token: str = option("<fim_suffix>", "Token before the suffix.")
    fim_pad_token: str = option("<fim_pad>", "Token that fills a sample which came out short.")
    fim_eod_token: str = option("<|endoftext|>", "Token that ends a document.")


@dataclass(frozen=True)
class DataConfig:
    """Data."""

    data_file_list: str | None = option(None, "File of '<weight> <prefix> <corpus>' lines.")
    data_path: tuple[str, ...] = option((), "One prefix, or 'weight prefix [corpus]' repeated.")
    data_args_path: str | None = option(None, "File that holds the words of --data-path.")
    train_data_path: tuple[str, ...] = option((), "Like --data-path, but none of it is held out.")
    valid_data_path: tuple[str, ...] = option((), "Like --data-path: files for validation.")
    test_data_path: tuple[str, ...] = option((), "Like --data-path: files for the final test.")
    mock_data: bool = option(False, "Train on made-up documents that count upwards, to try a job.")
    split: str = option(DEFAULT_SPLIT, "Shares of each file for training, validation and test.")
    accept_changed_data: bool = option(
        False, "Resume although data has changed. Its epoch restarts, so text may repeat."
    )
    exclude_documents: str | None = option(
        None,
        "Output of `seen --json`. The run trains on none of its documents from here on.",
        only_once=True,
    )

    train_data: tuple[str, ...] = option(
        (), "Raw files, globs, folders or a data set id, tokenized on first use."
    )
    valid_data: tuple[str, ...] = option((), "Like --train-data, for validation.")
    reading: ReadingConfig = field(default_factory=ReadingConfig)
    data_cache_path: str | None = option(None, "Where tokenized --train-data and --mock-data go.")

    eod_mask_loss: bool = option(False, "Do not train on the first token of a document.")
    reset_position_ids: bool = option(False, "Count positions from 0 again in each document.")
    reset_attention_mask: bool = option(False, "Let no token attend to an earlier document.")
    fim: FimConfig = field(default_factory=FimConfig)
