"""PREFIX.meta.json: what Megatron's files do not record about how they were made."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from megatron_lite.runtime.errors import Problems, UserError
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.stored import differing_former, was_read_by_auto_tokenizer

SUFFIX = ".meta.json"
VERSION = 2


@dataclass(frozen=True)
class Sidecar:
    tokenizer_fingerprint: str
    tokenizer_name: str
    vocab_size: int
    bos_id: int | None  # the id that opens each document, if one does
    eod_id: int | None  # the id that closes each document, if one does
    recipe: str | None = None  # a digest of the inputs and settings, so a rerun knows its own work
    by_auto_tokenizer: bool = False  # Version 1 took a folder's ids from it, not from the file.
    rules_fingerprint: str | None = None  # Version 1 has none.

    @classmethod
    def of(cls, tokenizer: Tokenizer, *, add_bos: bool, append_eod: bool) -> Self:
        bos_id = tokenizer.bos_id if add_bos else None
        eod_id = tokenizer.eod_id if append_eod else None
        made = cls(tokenizer.fingerprint, tokenizer.name, tokenizer.vocab_size, bos_id, eod_id)
        return dataclasses.replace(made, rules_fingerprint=tokenizer.rules_fingerprint)

    def as_json(self, token_count: int) -> str:
        values = {"version": VERSION, **dataclasses.asdict(self), "tokens": token_count}
        return json.dumps(values, indent=2) + "\n"

    @classmethod
    def read(cls, path: Path, token_count: int) -> Self | None:
        try:
            values = json.loads(path.read_bytes())
            if values["version"] > VERSION:
                raise UserError(f"{path} was written by a newer megatron_lite. Upgrade to read it.")
            if values["tokens"] != token_count:
                raise UserError(
                    f"{path} describes {values['tokens']:,} tokens, but the data beside it has "
                    f"{token_count:,}. If another tool rewrote the data, delete this file."
                )
            if values["version"] == 1:
                values["by_auto_tokenizer"] = was_read_by_auto_tokenizer(values["tokenizer_name"])
                values["rules_fingerprint"] = None
            return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls)})
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(
                f"{path} is damaged ({error!r}). Restore it, or delete it to go without the "
                "check of the tokenizer."
            ) from None


def auto_tokenizer_fingerprint(made: Sidecar | None) -> str | None:
    """What `tokenizer_for_data` needs to know of a file."""
    return made.tokenizer_fingerprint if made and made.by_auto_tokenizer else None


def check_tokenizer(sidecars: Mapping[Path, Sidecar | None], tokenizer: Tokenizer) -> None:
    """One message for each other tokenizer, however many of these prefixes it made."""
    foreign: dict[str, dict[Path, Sidecar]] = {}
    for prefix, made in sidecars.items():
        if made and made.tokenizer_fingerprint != tokenizer.fingerprint:
            foreign.setdefault(made.tokenizer_fingerprint, {})[prefix] = made
    problems = Problems()
    for fingerprint, files in foreign.items():
        made = next(iter(files.values()))
        problems.add(
            f"{_subject(list(files))} made with another tokenizer: {made.tokenizer_name} "
            f"({made.vocab_size:,} tokens, fingerprint {fingerprint}), not "
            f"{tokenizer.name} ({tokenizer.vocab_size:,} tokens, {tokenizer.fingerprint}). "
            "Name that one with --tokenizer-type and --tokenizer-model, or preprocess again."
        )
    problems.raise_if_any()


def check_rules(sidecars: Mapping[Path, Sidecar | None], tokenizer: Tokenizer) -> None:
    """For files that pass `check_tokenizer`: refuse those of another reading of its folder."""
    known = {prefix: made for prefix, made in sidecars.items() if made}
    has_old = any(made.by_auto_tokenizer for made in known.values())
    old_differ = has_old and differing_former(tokenizer, tokenizer.fingerprint)
    if odd := [
        prefix
        for prefix, made in known.items()
        if made.rules_fingerprint not in (None, tokenizer.rules_fingerprint)
        or (made.by_auto_tokenizer and old_differ)
    ]:
        raise UserError(
            f"{_subject(odd)} made with other rules for {tokenizer.name} than the rest of the run: "
            "AutoTokenizer's, which version 0.1 used, give other ids than the tokenizer's own "
            "file. Preprocess the older text again, or make all files for a stored run with "
            "--tokenizer-model ITS_CHECKPOINT/tokenizer."
        )


def _subject(prefixes: Sequence[Path]) -> str:
    if len(prefixes) == 1:
        return f"{prefixes[0]} was"
    return f"{len(prefixes):,} files, such as {prefixes[0]}, were"
