"""Ask transformers what a Hugging Face id or folder means, without importing torch here.

Reading tokenizer.json alone is not enough: AutoTokenizer replaces parts of it according to the
model's type. It also imports torch, so it runs in a child process that cannot see torch.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from megatron_lite.runtime.errors import UserError, suggest_path
from megatron_lite.tokenizer.base import Tokenizer
from megatron_lite.tokenizer.huggingface import JsonTokenizer, from_hf

_CHILD = (
    "import sys; sys.path[0] = sys.argv.pop(1); sys.modules['torch'] = None; "
    "from megatron_lite.tokenizer.auto import save_if_json; save_if_json(*sys.argv[1:])"
)
_REFUSAL = "refusal.txt"


def load_here(location: str, *, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(location, trust_remote_code=trust_remote_code)
    except Exception as error:  # Each damaged file fails in its own way, some as bare Exception.
        if "trust_remote_code" in str(error):
            raise UserError(
                f"The tokenizer {location} comes with code of its own. If you trust it, pass "
                "--tokenizer-model with that location and --trust-remote-code."
            ) from None
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        if not Path(location).exists():  # A mistyped path looks like a hub id.
            raise UserError(
                f"The tokenizer {location} is no file or folder here.{suggest_path(Path(location))}"
                f" Nor can it be had from the Hugging Face hub ({reason}). Check the name; for a "
                "private or gated repository run `hf auth login`."
            ) from None
        raise UserError(f"Cannot load the tokenizer {location}: {reason}") from None
    # Given a model's config and no tokenizer files, transformers makes an empty one silently.
    if len(set(loaded.get_vocab()) - set(loaded.get_added_vocab())) <= 1:
        raise UserError(f"{location} holds no tokenizer files. Name one with --tokenizer-model.")
    return loaded


def save_if_json(location: str, folder: str) -> None:
    """The child's work. If it leaves nothing in the folder, the parent has to try for itself."""
    try:
        tokenizer = from_hf(load_here(location, trust_remote_code=False), location)
    except UserError as error:
        Path(folder, _REFUSAL).write_text(str(error), encoding="utf-8")
    else:
        if isinstance(tokenizer, JsonTokenizer):
            tokenizer.save(Path(folder))


def load_auto(location: str, *, trust_remote_code: bool) -> Tokenizer:
    from megatron_lite.tokenizer.loading import is_saved_tokenizer, open_saved_tokenizer

    # A repository's own code may need torch.
    if not trust_remote_code and "torch" not in sys.modules and "transformers" not in sys.modules:
        with tempfile.TemporaryDirectory() as name:
            folder, home = Path(name), str(Path(__file__).parents[2])
            command = [sys.executable, "-c", _CHILD, home, location, name]
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
            if (folder / _REFUSAL).exists():
                raise UserError((folder / _REFUSAL).read_text(encoding="utf-8"))
            if is_saved_tokenizer(folder):
                return open_saved_tokenizer(folder)
    return from_hf(load_here(location, trust_remote_code=trust_remote_code), location)
