"""megatron-lite train-tokenizer: a SentencePiece model from the user's text."""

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
from megatron_lite.tokenizer.sentencepiece_model import SentencePieceModel, is_model
from megatron_lite.tokenizer.sentencepiece_training import sample_lines, train

_LARGEST_MODEL = 1 << 28  # bytes; a larger file at --output is not read to see what it is


@dataclass(frozen=True)
class TrainTokenizerConfig:
    """Make a SentencePiece tokenizer like Llama 2's, which gives any text back unchanged."""

    input: tuple[str, ...] = option(REQUIRED, "Anything that preprocess reads.", repeatable=True)
    output: str = option("tokenizer.model", "The model file to write.")
    vocab_size: int = option(32000, "Tokens, with 256 bytes and 3 controls.", minimum=260)
    model_type: Literal["bpe", "unigram"] = option("bpe", "How text is cut into tokens.")
    sample_lines: int = option(1_000_000, "Most lines to learn from, drawn at random.", minimum=1)
    seed: int = option(1234, "Seed of that draw.")
    workers: int | None = option(None, "Threads. Default: all cores.", minimum=1)
    overwrite: bool = option(False, "Replace the output if it exists.")
    reading: ReadingConfig = field(default_factory=ReadingConfig)


def run(argv: Sequence[str]) -> None:
    config = parse_config(TrainTokenizerConfig, argv, "train-tokenizer")
    output = Path(config.output).expanduser()
    if output.is_dir() or config.output.endswith("/"):
        output /= "tokenizer.model"
    if output.suffix in (".json", ".txt"):  # Every reader would take it for such a file.
        raise UserError(
            f"--output {output}: a SentencePiece model is binary, and not a {output.suffix} file. "
            f"Name it {output.with_suffix('.model')}. `convert --to hf` writes a tokenizer.json "
            "with the trained model."
        )
    check_output(
        output,
        flag="--output",
        inputs=local_files(find_sources(config.input, quiet=True)),
        kind="a SentencePiece model",
        is_ours=lambda path: path.stat().st_size < _LARGEST_MODEL and is_model(path.read_bytes()),
        overwrite=config.overwrite,
    )
    reader = RecordReader(config.reading)
    texts = documents(reader.read(config.input), config.reading.json_keys, reader)
    lines = sample_lines((text for _, text in texts), config.sample_lines, config.seed)
    if not lines:
        raise UserError(f"--input has no text: {describe_skips(reader.counts)}.")
    model = train(lines, config.vocab_size, config.model_type, config.workers or usable_cores())
    with atomic_file(output) as file:
        file.write(model)
    tokenizer = SentencePieceModel(model, output.name, adds_bos=True)
    some = lines[:: len(lines) // 1000 + 1]
    ratio = sum(len(line.encode()) for line in some) / sum(map(len, tokenizer.encode_batch(some)))
    print(f"{output}: {tokenizer.vocab_size:,} tokens, {ratio:.2f} bytes of text a token")
    print(f"learned from {counted(len(lines), 'line')}; {describe_skips(reader.counts)}")
