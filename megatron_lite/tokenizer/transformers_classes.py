"""Loading with one of transformers' tokenizer classes, and wording its failures."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_lite.runtime.errors import UserError, suggest_path
from megatron_lite.runtime.hub import optional_file, refuse_if_gated
from megatron_lite.tokenizer.base import refuse_lfs_pointer


class NeedsTrust(UserError):
    def __init__(self, location: str) -> None:
        super().__init__(
            f"The tokenizer {location} comes with code of its own. If you trust it, pass "
            "--trust-remote-code."
        )


@contextmanager
def _explained(location: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each damaged file fails in its own way, some as bare Exception.
        if isinstance(error, OSError) and error.errno:  # such as a full disk
            raise
        if "trust_remote_code" in str(error):
            raise NeedsTrust(location) from None
        refuse_if_gated(location, error)
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        if not Path(location).exists():  # A mistyped path looks like a hub id.
            raise UserError(
                f"The tokenizer {location} is no file or folder here.{suggest_path(Path(location))}"
                f" Nor can it be had from the Hugging Face hub ({reason}). Check the name; for a "
                "private repository run `hf auth login`."
            ) from None
        raise UserError(f"Cannot load the tokenizer {location}: {reason}") from None


def find_file(location: str, name: str) -> Path | None:
    with _explained(location):
        found = Path(location, name) if Path(location).exists() else optional_file(location, name)
    if not found or not found.is_file():
        return None
    with found.open("rb") as file:
        refuse_lfs_pointer(file.read(64), found)
    return found


def load_auto(location: str, *, trust_remote_code: bool = False) -> Any:
    """With the class that the model's type calls for, which has its own rules for text."""
    from transformers import AutoTokenizer

    with _explained(location):
        loaded = AutoTokenizer.from_pretrained(location, trust_remote_code=trust_remote_code)
    # Given a model's config and no tokenizer files, transformers makes an empty one silently.
    if len(set(loaded.get_vocab()) - set(loaded.get_added_vocab())) <= 1:
        raise UserError(f"{location} holds no tokenizer files. Name one with --tokenizer-model.")
    return loaded


def load_generic(location: str) -> Any:
    """With the class that brings no rules and no tokens of its own."""
    from transformers import PreTrainedTokenizerFast

    with _explained(location):
        return PreTrainedTokenizerFast.from_pretrained(location)


def is_remote_code(loaded: Any) -> bool:
    return not type(loaded).__module__.startswith("transformers.")
