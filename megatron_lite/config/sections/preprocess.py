"""The flags of `megatron-lite preprocess`."""

from dataclasses import dataclass, field

from megatron_lite.config.options import REQUIRED, option
from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.config.sections.flavor import FlavorConfig
from megatron_lite.config.sections.tokenizer import TokenizerConfig

SHUFFLE_SEED = 1234


@dataclass(frozen=True)
class MegatronPreprocessFlags:
    """Megatron's flags that are accepted with a notice, or refused."""

    split_sentences: bool = option(False, "Refused: it makes data for BERT-style models.")
    dataset_impl: str = option("mmap", "Only mmap is written.")
    keep_newlines: bool = option(False, "No effect: newlines are always kept.")
    lang: str | None = option(None, "No effect: it is the language of --split-sentences.")
    seq_length: int | None = option(None, "No effect: documents are stored whole.")
    partitions: int | None = option(None, "No effect: only --shuffle changes the order.")
    keep_sequential_samples: bool = option(False, "No effect: only --shuffle changes the order.")
    chunk_size: int | None = option(None, "No effect: work is handed out by size.")


@dataclass(frozen=True)
class PreprocessConfig:
    """Turn raw text into Megatron's indexed files."""

    input: tuple[str, ...] = option(
        REQUIRED, "Files, globs, folders or Hugging Face data set ids.", repeatable=True
    )
    output_prefix: str = option(REQUIRED, "Writes PREFIX_<key>_document.bin and .idx.")
    append_eod: bool = option(False, "End each document with the EOD token.")
    add_bos: bool | None = option(
        None, "Start each document with BOS, or --no-add-bos. Left out, the tokenizer decides."
    )
    id_key: str | None = option(None, "Key or column that names a row. It goes into .provenance.")
    shuffle: bool = option(False, "Shuffle the documents across all inputs.")
    seed: int | None = option(None, f"Seed of --shuffle. Default: {SHUFFLE_SEED}.", minimum=0)
    deduplicate: bool = option(False, "Of documents with the same tokens, keep only the first.")
    workers: int | None = option(None, "Threads that tokenize. Default: all cores.", minimum=1)
    overwrite: bool = option(False, "Replace output that other input or settings made.")
    log_interval: int | None = option(
        None, "Documents between progress lines. Default: a bar, or a line a minute.", minimum=1
    )
    vocab_size: int = option(0, "NullTokenizer's number of ids.", minimum=0)
    reading: ReadingConfig = field(default_factory=ReadingConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    flavor: FlavorConfig = field(default_factory=FlavorConfig)
    megatron: MegatronPreprocessFlags = field(default_factory=MegatronPreprocessFlags)
