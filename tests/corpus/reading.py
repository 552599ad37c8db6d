"""Sample rows, and shorthands to save a file and read its texts."""

from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.corpus.records import RecordReader
from megatron_lite.corpus.texts import documents

TEXTS = ["one", "tw\u00f6\nlines \U0001f642", "a\u2028b\x85c"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def texts_of(*sources, split="train", **settings):
    reader = RecordReader(ReadingConfig(**settings))
    rows = reader.read([str(source) for source in sources], split)
    return [text for _, text in documents(rows, ["text"], reader)]


def saved(folder, name, content):
    (folder / name).write_bytes(content)
    return folder / name
