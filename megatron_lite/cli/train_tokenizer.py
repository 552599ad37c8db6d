"""megatron-lite train-tokenizer: a SentencePiece model or a byte-level BPE from the user's text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from megatron_lite.config.options import REQUIRED, option
from megatron_lite.config.parsing.flags import parse_config
from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.corpus.records import RecordReader
from megatron_lite.corpus.sources import find_sources, local_files
from megatron_lite.corpus.texts import documents
from megatron_lite.preprocess.job import describe_skips, usable_cores
from megatron_lite.runtime.atomic import atomic_file
from megatron_lite.runtime.errors import UserError, counted
from megatron_lite.runtime.output_guard import check_output
from megatron_lite.tokenizer import Tokenizer, byte_bpe_training, sentencepiece_training
from megatron_lite.tokenizer.base import JSON_FILE, SETTINGS_FILE
from megatron_lite.tokenizer.huggingface import JsonTokenizer
from megatron_lite.tokenizer.line_sample import sample_lines
from megatron_lite.tokenizer.sentencepiece_model import MODEL_FILE, SentencePieceModel, is_model
from megatron_lite.tokenizer.simple import END_OF_TEXT

_LARGEST_MODEL = 1 << 28  # bytes; a larger file at --output is not read to see what it is


@dataclass(frozen=True)
class TrainTokenizerConfig:
    """Make a SentencePiece tokenizer like Llama 2's, or a byte-level BPE like Qwen2's."""

    input: tuple[str, ...] = option(REQUIRED, "Anything that preprocess reads.", repeatable=True)
    output: str | None = option(
        None, "The file to write. Default: tokenizer.model, or for byte-bpe tokenizer.json."
    )
    vocab_size: int = option(32000, "Tokens, with 256 bytes and the special ones.", minimum=260)
    model_type: Literal["bpe", "unigram", "byte-bpe"] = option(
        "bpe", "SentencePiece's BPE or unigram model, or a byte-level BPE."
    )
    chat_tokens: bool = option(False, "For byte-bpe: reserve <|im_start|> and <|im_end|>.")
    special_tokens: tuple[str, ...] = option(
        (), "For byte-bpe: special tokens to reserve besides <|endoftext|>.", repeatable=True
    )
    sample_lines: int = option(1_000_000, "Most lines to learn from, drawn at random.", minimum=1)
    seed: int = option(1234, "Seed of that draw.")
    workers: int | None = option(None, "Threads. Default: all cores.", minimum=1)
    overwrite: bool = option(False, "Replace the output if it exists.")
    reading: ReadingConfig = field(default_factory=ReadingConfig)

    @property
    def is_byte_level(self) -> bool:
        return self.model_type == "byte-bpe"

    @property
    def reserved_tokens(self) -> list[str]:
        chat = byte_bpe_training.CHAT_TOKENS if self.chat_tokens else ()
        return list(dict.fromkeys([END_OF_TEXT, *chat, *self.special_tokens]))


def run(argv: Sequence[str]) -> None:
    config = parse_config(TrainTokenizerConfig, argv, "train-tokenizer")
    if config.is_byte_level:
        byte_bpe_training.check_vocabulary(config.vocab_size, config.reserved_tokens)
    elif config.chat_tokens or config.special_tokens:
        given = "--chat-tokens" if config.chat_tokens else "--special-tokens"
        raise UserError(f"{given} needs --model-type byte-bpe. Pass that, or drop the flag.")
    output = _checked_output(config)
    reader = RecordReader(config.reading)
    texts = (
        text for _, text in documents(reader.read(config.input), config.reading.json_keys, reader)
    )
    lines = sample_lines(texts, config.sample_lines, config.seed, keep_breaks=config.is_byte_level)
    if not lines:
        raise UserError(f"--input has no text: {describe_skips(reader.counts)}.")
    model, tokenizer = _train(config, lines, output.name)
    with atomic_file(output) as file:
        file.write(model)
    some = lines[:: len(lines) // 1000 + 1]
    ratio = sum(len(line.encode()) for line in some) / sum(map(len, tokenizer.encode_batch(some)))
    print(f"{output}: {tokenizer.vocab_size:,} tokens, {ratio:.2f} bytes of text a token")
    print(f"learned from {counted(len(lines), 'line')}; {describe_skips(reader.counts)}")


def _train(config: TrainTokenizerConfig, lines: list[str], name: str) -> tuple[bytes, Tokenizer]:
    size, threads = config.vocab_size, config.workers or usable_cores()
    if config.is_byte_level:
        definition = byte_bpe_training.train(lines, size, config.reserved_tokens, threads)
        return definition.encode(), JsonTokenizer(definition, {"eos_token": END_OF_TEXT}, name)
    model = sentencepiece_training.train(lines, size, config.model_type, threads)
    return model, SentencePieceModel(model, name, adds_bos=True)


def _checked_output(config: TrainTokenizerConfig) -> Path:
    """Every reader tells the two kinds apart by the file's suffix."""
    name = JSON_FILE if config.is_byte_level else MODEL_FILE
    output = Path(config.output or name).expanduser()
    if config.output and (output.is_dir() or config.output.endswith("/")):
        output /= name
    suffix = output.suffix.lower()
    if config.is_byte_level and suffix != ".json":
        raise UserError(
            f"--output {output}: a byte-level BPE is a JSON file. "
            f"Name it {output.with_suffix('.json')}."
        )
    if not config.is_byte_level and suffix in (".json", ".txt"):
        raise UserError(
            f"--output {output}: a SentencePiece model is binary, and not a {suffix} file. "
            f"Name it {output.with_suffix('.model')}. For a {JSON_FILE}, pass "
            "--model-type byte-bpe."
        )
    if output.name == JSON_FILE and output.with_name(SETTINGS_FILE).exists():
        raise UserError(
            f"{output} would be read together with the {SETTINGS_FILE} of another tokenizer, "
            "which is in the same folder. Choose another --output."
        )
    is_ours = byte_bpe_training.is_model if config.is_byte_level else is_model
    check_output(
        output,
        flag="--output",
        inputs=local_files(find_sources(config.input, quiet=True)),
        kind="a byte-level BPE" if config.is_byte_level else "a SentencePiece model",
        is_ours=lambda path: path.stat().st_size < _LARGEST_MODEL and is_ours(path.read_bytes()),
        overwrite=config.overwrite,
    )
    return output
