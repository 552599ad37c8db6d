"""The run folder's note of its excluded documents.

Checkpoints hold them too, but a launch may die before it saves one, and a rollback goes back to a
checkpoint from before the exclusion. The stages of a recipe share one note.
"""

import json
from pathlib import Path

from megatron_lite.data.blend.exclusions import Exclusions
from megatron_lite.data.blend.stream import Blend
from megatron_lite.datasets import Datasets
from megatron_lite.formats.recipe_file import recipe_of
from megatron_lite.runtime.atomic import write_json
from megatron_lite.runtime.errors import UserError

EXCLUSIONS_FILE = "excluded_documents.json"
_VERSION = 1


def _note_in(folder: Path) -> Path:
    return (recipe_of(folder) or folder) / EXCLUSIONS_FILE


def keep_exclusions(folder: Path, data: Datasets) -> None:
    if isinstance(data.train, Blend) and (state := data.train.exclusions.state):
        write_json(_note_in(folder), {"format_version": _VERSION, **state})


def kept_exclusions(save: str | None) -> Exclusions:
    path = _note_in(Path(save or ""))
    if not save or not path.exists():
        return Exclusions()
    try:
        kept = json.loads(path.read_bytes())
        if kept["format_version"] == _VERSION:
            return Exclusions.from_state(kept)
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise UserError(
        f"{path} is not a list of excluded documents that this version of `train` wrote. Move "
        "it out of the --save folder, and pass any --exclude-documents again."
    )
