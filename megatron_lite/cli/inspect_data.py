"""What `inspect` says of an indexed file or a list."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_lite.data.blend.dataset_config import DatasetConfig
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.data.indexed.sidecar import Sidecar, auto_tokenizer_fingerprint, check_tokenizer
from megatron_lite.runtime.errors import Problems, UserError, counted, printable
from megatron_lite.runtime.table import format_table
from megatron_lite.tokenizer import ByteTokenizer, Tokenizer
from megatron_lite.tokenizer.stored import tokenizer_for_data

Report = dict[str, Any]


@dataclass(frozen=True)
class Excerpts:
    """Which documents to show, and how."""

    numbers: range
    max_tokens: int
    tokenizer: Tokenizer | None

    def for_data(self, made: Sidecar | None) -> "Excerpts":
        """With the reading of the tokenizer's folder that made the data."""
        fingerprint = auto_tokenizer_fingerprint(made)
        tokenizer = self.tokenizer and tokenizer_for_data(self.tokenizer, fingerprint)
        return dataclasses.replace(self, tokenizer=tokenizer)

    def of(self, file: IndexedFile) -> list[Report]:
        tokenizer = self.tokenizer or builtin_tokenizer(file)
        excerpts = []
        for number in range(self.numbers.start, min(self.numbers.stop, file.document_count)):
            start, stop = file.document_start(number), file.document_start(number + 1)
            ids = file.tokens(start, stop)[: self.max_tokens or None].tolist()
            place = {"file": str(file.prefix), "document": number, "offset": start}
            if origin := file.origin(number):
                place |= origin._asdict()
            text = tokenizer.decode(ids) if tokenizer else None
            excerpts.append(place | {"tokens": stop - start, "ids": ids, "text": text})
        return excerpts


def builtin_tokenizer(file: IndexedFile) -> Tokenizer | None:
    """The one tokenizer that needs no file, if it made this data."""
    tokenizer = ByteTokenizer()
    made = file.sidecar
    return tokenizer if made and made.tokenizer_fingerprint == tokenizer.fingerprint else None


def describe_file(prefix: Path, excerpts: Excerpts) -> Report:
    with IndexedFile(prefix) as file:
        file.index.check()
        excerpts = excerpts.for_data(file.sidecar)
        if excerpts.tokenizer:
            file.check_tokenizer(excerpts.tokenizer)
        if excerpts.numbers.start >= max(1, file.document_count):
            raise UserError(f"--first-document must be below {file.document_count:,} for {prefix}.")
        report: Report = {
            "file": str(prefix),
            "documents": file.document_count,
            "sequences": file.sequence_count,
            "tokens": file.token_count,
            "dtype": file.dtype.name,
        }
        if file.sequence_count:
            report["sequence_length"] = {
                "min": int(file.lengths.min()),
                "median": int(np.median(file.lengths)),
                "mean": round(file.token_count / file.sequence_count, 1),
                "max": int(file.lengths.max()),
            }
        if file.sidecar:
            made = dataclasses.asdict(file.sidecar)
            internal = ("recipe", "by_auto_tokenizer")
            report |= {name: value for name, value in made.items() if name not in internal}
        return report | {"excerpts": excerpts.of(file)}


def describe_list(dataset: DatasetConfig, excerpts: Excerpts) -> Report:
    corpora: dict[str, Report] = {
        corpus: {"share": share, "files": 0, "documents": 0, "tokens": 0}
        for corpus, share in dataset.corpus_shares.items()
    }
    problems = Problems()
    shown = []
    sidecars: dict[Path, Sidecar | None] = {}
    for source in dataset.sources:
        with problems.collect(), IndexedFile(source.prefix) as file:
            file.index.check()
            if not sidecars:
                excerpts = excerpts.for_data(file.sidecar)
            sidecars[source.prefix] = file.sidecar
            totals = corpora[source.corpus]
            if not totals["files"]:
                shown += [{"corpus": source.corpus} | excerpt for excerpt in excerpts.of(file)]
            totals["files"] += 1
            totals["documents"] += file.document_count
            totals["tokens"] += file.token_count
    if excerpts.tokenizer:
        with problems.collect():
            check_tokenizer(sidecars, excerpts.tokenizer)
    problems.raise_if_any()
    sums = {
        name: sum(totals[name] for totals in corpora.values())
        for name in ("files", "documents", "tokens")
    }
    return sums | {"corpora": corpora, "excerpts": shown}


def format_data(report: Report) -> str:
    blocks = [format_fields({k: v for k, v in report.items() if k not in ("corpora", "excerpts")})]
    if "corpora" in report:
        rows = [
            (name, f"{totals['share']:.2%}", totals["files"], totals["documents"], totals["tokens"])
            for name, totals in report["corpora"].items()
        ]
        blocks.append(format_table(("corpus", "share", "files", "documents", "tokens"), rows))
    for excerpt in report["excerpts"]:
        where = f"{excerpt['corpus']}: {excerpt['file']}, " if "corpus" in excerpt else ""
        title = f"--- {where}document {excerpt['document']}, {counted(excerpt['tokens'], 'token')}"
        if "source" in excerpt:
            title += f", from {excerpt['source']}, row {excerpt['row']}"
            title += "" if excerpt["id"] is None else f", id {excerpt['id']}"
        body = " ".join(map(str, excerpt["ids"])) if excerpt["text"] is None else excerpt["text"]
        cut = " [...]" if len(excerpt["ids"]) < excerpt["tokens"] else ""
        blocks.append(f"{title}\n{body}{cut}")
    if any(excerpt["text"] is None for excerpt in report["excerpts"]):
        blocks.append("For text in place of ids, pass --tokenizer-model.")
    return for_terminal("\n\n".join(blocks))


def format_fields(fields: Mapping[str, Any]) -> str:
    width = max(map(len, fields), default=0)
    return "\n".join(f"{name:{width}}  {_format_value(value)}" for name, value in fields.items())


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_format_value(item)}" for name, item in value.items())
    return f"{value:,}" if type(value) is int else "none" if value is None else str(value)


def for_terminal(text: str) -> str:
    """Control characters in the data would otherwise drive the terminal."""
    return printable(text, keep="\n\t")


def print_examples(examples: Sequence[dict[str, Any]]) -> None:
    """Print them with the trained stretches in green, or in brackets where there is no colour."""
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    coloured = console.color_system is not None and not console.no_color
    opening, closing = ("", "") if coloured else ("[[", "]]")
    legend = "green" if coloured else "[[in brackets]]"
    for number, example in enumerate(examples, start=1):
        console.print(Text(f"--- example {number} (trained: {legend})", "bold"))
        # An escape character in the data would otherwise drive the terminal.
        text, shown, done = example["text"].replace("\x1b", "\u241b"), Text(), 0
        for start, stop in example["spans"]:
            shown.append(text[done:start], "dim")
            shown.append(opening + text[start:stop] + closing, "bold green")
            done = stop
        console.print(shown.append(text[done:], "dim"))
