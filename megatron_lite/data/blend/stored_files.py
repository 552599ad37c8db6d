"""Whether the files that a checkpoint names still hold what the run read."""

from collections.abc import Iterable

from megatron_lite.data.blend.parts import FilePart
from megatron_lite.data.blend.token_files import probe
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.data.indexed.prefixes import absent_halves
from megatron_lite.runtime.errors import UserError, listed

WHERE_NOW = "If the data has moved, name it with --data-file-list or --data-path."


def why_lost(part: FilePart) -> str | None:
    """None if its offsets and document numbers still hold, as they do after an append."""
    if absent_halves(part.prefix):
        return f"{part.prefix} is missing"
    with IndexedFile(part.prefix) as file:
        now = (file.token_count, file.sequence_count)
        tokens, sequences = part.file_size if part.file_size[0] else now
        if tokens <= now[0] and probe(file.tokens, tokens, sequences) == part.content:
            return None
    return f"{part.prefix} has changed since the run trained on it"


def refuse_lost(parts: Iterable[FilePart]) -> None:
    if reasons := [reason for part in dict.fromkeys(parts) if (reason := why_lost(part))]:
        raise UserError(f"{listed(reasons)}. {WHERE_NOW}")
